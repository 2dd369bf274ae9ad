"""Search results as one self-contained page of pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from bier_jax.data.records import make_records
from bier_jax.files import PathLike
from bier_jax.privacy import image_name
from bier_jax.report.templates import write_page
from bier_jax.report.thumbnails import thumbnails


def write_search_page(out: PathLike, results: Sequence[Mapping[str, Any]]) -> epath.Path:
    """Each result is `{"query": PATH, "matches": [{"path": PATH, "score": S}, ...]}`."""
    named = {str(result["query"]) for result in results}
    named.update(str(match["path"]) for result in results for match in result["matches"])
    paths = list(named)
    found = thumbnails(make_records(paths), range(len(paths)))
    pictures = {paths[index]: picture for index, picture in found.items()}
    missing = len(paths) - len(pictures)
    names = {path: image_name(path) for path in paths}
    return write_page(
        out, "search.html", results=results, names=names, pictures=pictures, missing=missing
    )
