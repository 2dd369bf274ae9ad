"""Results as text for a terminal."""

import contextlib
import json
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any


def plain(text: str) -> str:
    """A name with its control characters escaped, so that a terminal shows it as text."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def tell(text: str) -> None:
    """Writes to standard error. Every log line and message goes through here."""
    with contextlib.suppress(OSError):  # With nobody to tell, the exit status must still be right.
        sys.stderr.write("".join(f"{plain(line)}\n" for line in text.rstrip("\n").split("\n")))
        sys.stderr.flush()


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            tell(self.format(record))
        except Exception:  # As in every handler, a library's bad log call must not end the work.
            self.handleError(record)


class ReaderLeft(BaseException):
    """The reader of standard output, such as `head`, has all that it wants."""


class StandardOutput:
    """Standard output, with a broken pipe that can be told from any other."""

    def __init__(self) -> None:
        self._stream = sys.stdout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except BrokenPipeError:
            raise ReaderLeft from None

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            raise ReaderLeft from None


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def print_results(results: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(results))
        return
    titles = {
        "untrained": "untrained",
        "validation": "validation",
        "untrained_validation": "validation, untrained",
    }
    columns = dict(results.get("protocols") or {"test" if "steps" in results else "score": results})
    columns |= {title: results[key] for key, title in titles.items() if key in results}
    keys = [key for key in results if key.startswith("recall@")]
    keys += [key for key in ("map@r", "r_precision", "map", "nmi") if key in results]
    rows = [[key, *(f"{column[key]:.2%}" for column in columns.values())] for key in keys]
    print(table([["", *columns], *rows]))
    print(
        f"{results['queries']:,.0f} queries; "
        f"{results['queries_without_match']:,.0f} more had no match to find."
    )
    if results.get("learner_correlation") is not None:
        each = ", ".join(f"{recall:.2%}" for recall in results["learner_recall@1"])
        print(
            f"Learners' Recall@1: {each}. Their correlation: {results['learner_correlation']:.3f}."
        )
    if trained := results.get("data", {}).get("trained_on_images"):
        scored = results["data"]["scored_images"]
        print(f"The model was trained on {trained:,} of the {scored:,} scored images.")
    if "protocol" in results.get("data", {}):
        print(f"Protocol: {results['data']['protocol']}; split {results['data']['split']}.")
