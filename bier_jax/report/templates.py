"""Fills the package's templates. Everything put into them is escaped."""

import base64
from typing import Any

import jinja2
from etils import epath

from bier_jax.files import PathLike, atomic

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("bier_jax.report", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {"percent": "{:.1%}".format, "thousands": "{:,}".format}


def write_page(path: PathLike, template: str, **values: Any) -> epath.Path:
    page = _ENVIRONMENT.get_template(template).render(values)
    with atomic(path) as partial:
        # File names need not be valid UTF-8.
        partial.write_bytes(page.encode("utf-8", "backslashreplace"))
    return epath.Path(path)


def data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
