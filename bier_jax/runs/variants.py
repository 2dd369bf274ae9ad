"""The variants of a comparison, and the settings that each one tunes."""

import itertools
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from bier_jax.config_file import run_config_file, split_recipe
from bier_jax.errors import UserError, assignments

Changes = dict[str, Any]


def combinations(choices: Mapping[str, Sequence[Any]]) -> list[Changes]:
    """Every way to take one value for each key."""
    return [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]


def read_variants(
    config_file: str, named: Sequence[str], grid: Sequence[str], tune: Sequence[str]
) -> tuple[dict[str, Changes], dict[str, list[Any]]]:
    """Variants and tuning choices from the command line, or else from the config file."""
    in_file = run_config_file(split_recipe(config_file)[0])
    variants: dict[str, Changes] = {}
    for text in named:
        name, *changes = shlex.split(text) or [""]
        if not name or "=" in name or name in variants:
            raise UserError(f"Begin --variant={text!r} with a name that no other variant has.")
        variants[name] = assignments(changes, f"In --variant={text!r}, ")
    if not named and not grid and "get_variants" in in_file:
        variants = in_file["get_variants"]()
    assignments([*grid, *tune], "The --grid or --tune key ")
    crossed = {
        " ".join([name, *(f"{key}={value}" for key, value in point.items())]).strip()
        or "config": changes | point
        for name, changes in (variants or {"": {}}).items()
        for point in combinations(_choices(grid))
    }
    return crossed, _choices(tune) or in_file.get("get_tuning", dict)()


def _choices(texts: Sequence[str]) -> dict[str, list[Any]]:
    return {key: _values(values) for key, values in assignments(texts, "").items()}


def _values(text: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    values, depth = [""], 0
    for letter in text:
        depth += (letter in "[(") - (letter in "])")
        if letter == "," and depth == 0:
            values.append("")
        else:
            values[-1] += letter
    if depth:
        raise UserError(f"The brackets in '{text}' do not match. Write lists as in [A,B],[A].")
    return values
