"""The errors that users can mend."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


class UserError(Exception):
    """A mistake in the input. The message names the cause and the mend, in a line or two."""


class Diverged(UserError):
    """Training reached values that are not finite."""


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


def check_format_version(found: int, supported: int, path: object) -> None:
    """Refuses a stored file that a later release wrote."""
    if found > supported:
        raise UserError(
            f"{path} has format version {found}, and this release reads up to {supported}. "
            "Upgrade bier_jax."
        )
