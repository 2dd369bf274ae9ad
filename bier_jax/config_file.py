"""Config files: Python files with a `get_config()`."""

import importlib.resources
import inspect
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bier_jax.config import as_recipe, with_changes
from bier_jax.errors import UserError, unknown


def run_config_file(name: str) -> dict[str, Any]:
    """Runs a config file and returns its globals. `configs/NAME.py` may be a shipped one."""
    path = Path(name)
    if not path.is_file() and path.parent.name in ("configs", ""):
        shipped = Path(str(importlib.resources.files("bier_jax.configs")))
        if not (shipped / path.name).is_file():
            names = (f"configs/{file.name}" for file in shipped.glob("[!_]*.py"))
            raise unknown("config file", name, names)
        path = shipped / path.name
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"{name} is not a config file. Give a Python file with a get_config().")
    return runpy.run_path(str(path))


def split_recipe(name: str) -> tuple[str, str]:
    file, separator, recipe = name.rpartition(".py:")
    return (f"{file}.py", recipe) if separator else (name, "")


def load_config(name: str, changes: Mapping[str, Any] | None = None) -> ConfigDict:
    """The config of `FILE`, or of `FILE:RECIPE`, with `changes` applied."""
    file, recipe = split_recipe(str(name))
    get_config = run_config_file(file).get("get_config")
    if get_config is None:
        raise UserError(f"{name} defines no get_config().")
    if recipe and not inspect.signature(get_config).parameters:
        raise UserError(f"{file} has no recipes. Leave out ':{recipe}'.")
    try:
        config = get_config(recipe) if recipe else get_config()
    except (AttributeError, KeyError, TypeError) as error:  # How a locked config refuses a change.
        raise UserError(f"In {name}: {' '.join(str(error).split())}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {name} must return what default_config() gives.")
    return with_changes(as_recipe(config), changes or {})
