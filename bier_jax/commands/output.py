"""Results as text for a terminal."""

import contextlib
import json
import logging
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_SHOWN = ("path", "score", "id", "box")  # In their own way, or not at all.


def plain(text: str) -> str:
    """A name with its control characters escaped, so that a terminal shows it as text."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(text: str) -> None:
    """Prints a result. Every command's standard output goes through here."""
    try:
        print(text, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def tell(*lines: str) -> None:
    """Writes to standard error. Every log line and message goes through here."""
    with contextlib.suppress(OSError):  # With nobody to tell, the exit status must still be right.
        sys.stderr.write("".join(f"{plain(line)}\n" for line in lines))
        sys.stderr.flush()


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
            # Our own records are one line, so a break in one comes from a file's name.
            tell(*[text] if record.name.startswith("bier_jax") else text.rstrip().split("\n"))
        except Exception:  # As in every handler, a library's bad log call must not end the work.
            self.handleError(record)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def print_matches(results: Sequence[Mapping[str, Any]], as_json: bool) -> None:
    for result in results:
        if as_json:
            say(json.dumps(result))
            continue
        title = _named(result["query"], result.get("box"))
        if "confidence" in result:
            # Rounding up could show an unknown at the very confidence that earns a label.
            confidence = math.floor(1e4 * result["confidence"]) / 1e4
            title += f": {result['label'] or 'unknown'} (confidence {confidence:.4f})"
        say(plain(title) + "\n      no match" * (not result["matches"]))
        for rank, match in enumerate(result["matches"], start=1):
            others = (f"{key}={cell}" for key, cell in match.items() if cell and key not in _SHOWN)
            words = "  ".join([_named(match["path"], match.get("box")), *others])
            say(f"{rank:4}  {match['score']:7.4f}  {plain(words)}")


def _named(path: str, box: Sequence[float] | None) -> str:
    return f"{path} [{', '.join(f'{side:g}' for side in box)}]" if box else path


def print_results(results: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        say(json.dumps(results))
        return
    if "queries" in results:
        _print_figures(results)
    for sentence in results.get("verdict", ()):
        say(plain(sentence))


def _print_figures(results: Mapping[str, Any]) -> None:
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
    for key in results:
        if key.startswith("identified@"):
            shares = (column.get(key) for column in columns.values())
            rows.append([key, *("-" if share is None else f"{share:.2%}" for share in shares)])
    say(table([["reranked" if results.get("reranked") else "", *columns], *rows]))
    say(
        f"{results['queries']:,.0f} queries; "
        f"{results['queries_without_match']:,.0f} more had no match to find."
    )
    if results.get("learner_correlation") is not None:
        each = ", ".join(f"{recall:.2%}" for recall in results["learner_recall@1"])
        say(f"Learners' Recall@1: {each}. Their correlation: {results['learner_correlation']:.3f}.")
    if trained := results.get("data", {}).get("trained_on_images"):
        scored = results["data"]["scored_images"]
        say(f"The model was trained on {trained:,} of the {scored:,} scored images.")
    if "protocol" in results.get("data", {}):
        say(f"Protocol: {results['data']['protocol']}; split {results['data']['split']}.")
