"""What the paths given to `bier index` hold now, and which stored images are gone from them."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence

from bier_jax.data.layouts.arguments import is_table, read_with_origins
from bier_jax.data.layouts.walk import has_images
from bier_jax.data.locate import is_litter
from bier_jax.data.records import file_stamp
from bier_jax.errors import UserError
from bier_jax.gallery.store import Image

_KEPT = "The gallery was left as it is."


class Listing:
    """The `images` in some files, folders and manifests, with no id and no content yet."""

    def __init__(self, paths: Sequence[str], known_sources: Collection[str]) -> None:
        if not paths:
            raise UserError("No images were given. Name image files, folders or a CSV manifest.")
        given = {os.path.abspath(os.path.expanduser(path)): path for path in paths}
        for place, path in given.items():
            if not os.path.exists(place):
                raise UserError(f"{path} does not exist. Is its disk mounted? {_KEPT}")
            is_folder = os.path.isdir(place) and not is_litter(os.path.basename(place))
            if is_folder and not has_images(place):
                raise UserError(f"There are no images in {path}. Is its disk mounted? {_KEPT}")
        self._given = set(given)
        self._holds_given = functools.cache(lambda at: not self._given.isdisjoint(_upwards(at)))
        self._names_in = functools.cache(_names_in)

        # A part of a known folder is read with the rest of it, which decides its labels.
        def widened(place: str) -> str:
            above = (at for at in _upwards(place) if at in known_sources)
            return place if is_table(place) else next(above, place)

        records, origins = read_with_origins(list(dict.fromkeys(map(widened, given))))
        self._manifests = set(filter(is_table, set(origins)))
        columns = [""] * len(records) if records.columns is None else records.columns.tolist()
        listed = zip(records.paths.tolist(), records.labels.tolist(), origins, strict=True)
        self.images = [
            Image(
                None,
                path,
                json.dumps(box) if (box := records.box(at)) else "",
                label=label,
                columns=columns[at],
                source="" if origin == path else origin,
                stamp=file_stamp(path),
                content=b"",
            )
            for at, (path, label, origin) in enumerate(listed)
            if origin in self._given or self._covers(path)
        ]

    def has_lost(self, unlisted: Image) -> bool:
        """Whether a stored image is gone from a given folder, or struck from a given manifest."""
        if unlisted.source in self._manifests:
            return True
        if not (self._covers(unlisted.path) and self.is_missing(unlisted.path)):
            return False
        nearest = next(filter(os.path.lexists, _upwards(os.path.dirname(unlisted.path))))
        if not os.path.exists(nearest):
            raise UserError(f"The link {nearest} leads nowhere. Is its disk mounted? {_KEPT}")
        return True

    def is_missing(self, path: str) -> bool:
        """By the folder's names, since a disk may still find a file under its former case."""
        folder, name = os.path.split(path)
        return not self._names_in(folder)(name)

    def _covers(self, path: str) -> bool:
        return path in self._given or self._holds_given(os.path.dirname(path))


def _names_in(folder: str) -> Callable[[str], bool]:
    """A folder that cannot be read may hold anything."""
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return set(os.listdir(folder)).__contains__
    except OSError:
        return lambda name: True
    return lambda name: False


def _upwards(path: str) -> Iterator[str]:
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)
