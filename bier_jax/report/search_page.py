"""Search results as one self-contained page of pictures."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from bier_jax.data.records import make_records
from bier_jax.files import PathLike
from bier_jax.privacy import image_name
from bier_jax.report.templates import write_page
from bier_jax.report.thumbnails import thumbnails


def write_search_page(
    out: PathLike, results: Sequence[Mapping[str, Any]], *, reranked: bool = False
) -> epath.Path:
    """Each result is a line of `bier search --json`, or of `bier identify --json`."""
    strips = [[{**result, "path": result["query"]}, *result["matches"]] for result in results]
    places = list({_place(photo) for strip in strips for photo in strip})
    boxes = [box or (math.nan,) * 4 for _, box in places]
    records = make_records([path for path, _ in places], boxes=boxes)
    pictures = {places[at]: found for at, found in thumbnails(records, range(len(places))).items()}

    def shown(photo: Mapping[str, Any]) -> dict[str, Any]:
        path, box = place = _place(photo)
        name = image_name(path)
        text = "/".join(name.split("/")[-2:])
        if box:
            text += f" [{', '.join(f'{side:g}' for side in box)}]"
        return {**photo, "name": name, "text": text, "picture": pictures.get(place)}

    return write_page(
        out,
        "search.html",
        strips=[list(map(shown, strip)) for strip in strips],
        missing=len(places) - len(pictures),
        reranked=reranked,
    )


def _place(photo: Mapping[str, Any]) -> tuple[str, tuple[float, ...]]:
    return str(photo["path"]), tuple(photo.get("box", ()))
