"""The errors that users can mend, those that may pass by themselves, and exit statuses."""

import difflib
import enum
import errno
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

# By name, since each network library has classes of its own and none is imported here.
_PASSING_CLASSES = {
    "ConnectionError",
    "TimeoutError",
    "gaierror",
    "IncompleteRead",
    "Timeout",
    "ChunkedEncodingError",
    "TransportError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ChecksumError",
    "RetryError",
}
_PASSING_ERRNOS = (errno.EIO, errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
_PASSING_HTTP = (408, 429, 500, 502, 503, 504)
_PASSING_CODES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED")


class Status(enum.IntEnum):
    """How a command ends. The launchers act on these."""

    DONE = 0
    CRASH = 1
    MISTAKE = 2
    UNAVAILABLE = 69
    STOPPED = 75


class UserError(Exception):
    """A mistake in the input. The message names the cause and the mend, in a line or two."""


class TooLittleData(UserError):
    """The data cannot be split into parts to train on and to score."""


class Diverged(UserError):
    """Training reached values that are not finite."""


def causes(error: BaseException) -> list[BaseException]:
    """The error, the one that it was raised from, and so on."""
    return [error, *causes(error.__cause__)] if error.__cause__ else [error]


def status_code(error: BaseException) -> str | None:
    """The code, such as `NOT_FOUND`, that begins a message from TensorStore or XLA."""
    found = re.match(r"([A-Z_]{7,}): ", str(error))
    return found[1] if found else None


def may_pass(error: BaseException) -> bool:
    """Whether the network or a store failed, so that the same command may work later."""
    return any(
        not _PASSING_CLASSES.isdisjoint(kind.__name__ for kind in type(cause).__mro__)
        or getattr(cause, "errno", None) in _PASSING_ERRNOS
        or getattr(cause, "code", None) in _PASSING_HTTP
        or getattr(getattr(cause, "response", None), "status_code", None) in _PASSING_HTTP
        or status_code(cause) in _PASSING_CODES
        for cause in causes(error)
    )


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    mend = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."
    return UserError(f"Unknown {kind} '{name}'. {mend}")


def look_up(kind: str, name: str, table: Mapping[str, T]) -> T:
    """`table[name]`, or an error that suggests the nearest name."""
    if name not in table:
        raise unknown(kind, name, table)
    return table[name]


def assignments(
    texts: Iterable[str], prefix: str, example: str = "model.learners=1"
) -> dict[str, str]:
    """`KEY=VALUE` texts by key, of which none may repeat. `prefix` begins a key in messages."""
    values: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"'{text}' should be KEY=VALUE, such as {example}.")
        if key in values:
            raise UserError(f"{prefix}{key} is given twice. Give it once.")
        values[key] = value
    return values


def check_format_version(found: int, supported: int, path: object) -> None:
    """Refuses a stored file that a later release wrote."""
    if found > supported:
        raise UserError(
            f"{path} has format version {found}, and this release reads up to {supported}. "
            "Upgrade bier_jax."
        )
