"""Keeps the user's absolute paths out of pages and exported models, which get shared."""

import os
import re
from collections.abc import Mapping
from typing import Any

_WORD_START = r"""(?<![^\s'"`(\[=,])"""
_PATH_START = r"(?:(?:~|\.\.|(?!https?:)\w+:)?/|[A-Za-z]:\\|\\\\)(?=\S)"
# A folder's name may hold spaces, so folders run to the last slash before any next path.
_FOLDERS = re.compile(_WORD_START + _PATH_START + r"""(?:(?:(?!\s['"]?/).)*[/\\])?""")


def shareable(value: Any, root: str = "") -> Any:
    """Text or JSON values, with paths from `root` on, and only the name of what lies elsewhere."""
    if isinstance(value, Mapping):
        return {shareable(key, root): shareable(item, root) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shareable(item, root) for item in value]
    if not isinstance(value, str):
        return value
    if root:
        value = re.sub(_WORD_START + re.escape(os.path.join(root, "")), "", value)
    return _FOLDERS.sub("", value)


def image_name(path: str, root: str = "") -> str:
    """The path from `root` on. Elsewhere the last folder stays, since it often names the class."""
    name = path.removeprefix(os.path.join(root, ""))
    if not re.match(_PATH_START, name):
        return name
    folder, file = os.path.split(name)
    is_home = folder == os.path.expanduser("~")
    return file if is_home else os.path.join(os.path.basename(folder), file)
