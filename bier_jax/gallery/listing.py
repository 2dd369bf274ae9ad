"""What the paths given to `bier index` hold now, and which stored images are gone from them."""

import collections
import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Sequence

from bier_jax.data.layouts.arguments import is_table, read_with_origins
from bier_jax.data.layouts.walk import has_images
from bier_jax.data.locate import is_litter
from bier_jax.data.records import file_stamp
from bier_jax.errors import UserError
from bier_jax.gallery.store import Image, Store, upwards

_KEPT = "The gallery was left as it is."
_MOST_IN_AN_EMPTIED_FOLDER = 100


class Listing:
    """The `images` in some files, folders and manifests, with no id and no content yet."""

    def __init__(self, paths: Sequence[str], store: Store, stored: list[Image]) -> None:
        if not paths:
            raise UserError("No images were given. Name image files, folders or a CSV manifest.")
        # The first to name an image describes it, so manifests go before folders.
        given = {store.spelt(path): path for path in sorted(paths, key=lambda at: not is_table(at))}
        for place, path in given.items():
            if not os.path.exists(place):
                raise UserError(f"{path} does not exist. Is its disk mounted? {_KEPT}")
            is_folder = os.path.isdir(place) and not is_litter(os.path.basename(place))
            if is_folder and not has_images(place):
                raise UserError(f"There are no images in {path}. Is its disk mounted? {_KEPT}")
        self._given, known_sources = set(given), {image.source for image in stored}
        self._holds_given = functools.cache(lambda at: not self._given.isdisjoint(upwards(at)))
        self._names_in = functools.cache(_names_in)

        # A part of a known folder is read with the rest of it, which decides its labels.
        def widened(place: str) -> str:
            above = (at for at in upwards(place) if at in known_sources)
            return place if is_table(place) else next(above, place)

        records, origins = read_with_origins(list(dict.fromkeys(map(widened, given))))
        self._manifests = set(filter(is_table, set(origins)))
        columns = [""] * len(records) if records.columns is None else records.columns.tolist()
        listed = zip(records.paths.tolist(), records.labels.tolist(), origins, strict=True)
        images = [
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
        self.images = _labelled_as_before(images, stored)

    def described(self, now: Image, before: Image) -> Image:
        """A manifest says more of an image than its folder does, until it is struck from it."""
        is_vouched = before.columns and before.source not in self._manifests
        if is_vouched and not now.columns and os.path.exists(before.source):
            return now._replace(label=before.label, columns=before.columns, source=before.source)
        return now

    def lost(self, unlisted: Iterable[Image]) -> list[Image]:
        """Those that are gone from a given folder, or struck from a given manifest."""
        struck, gone = [], collections.defaultdict(list)
        for image in unlisted:
            if image.source in self._manifests:
                struck.append(image)
            elif self._covers(image.path) and self.is_missing(image.path):
                above = upwards(os.path.dirname(image.path))
                gone[next(filter(os.path.lexists, above))].append(image)
        for folder, images in gone.items():
            _check_mounted(folder, images)
        return [*struck, *itertools.chain.from_iterable(gone.values())]

    def rewritten(self, unlisted: Image) -> Image | None:
        """A manifest's box as it is now, if its file lies in a given folder and has changed."""
        if unlisted.box and unlisted.source not in self._manifests and self._covers(unlisted.path):
            stamp = file_stamp(unlisted.path)
            if stamp != unlisted.stamp and not self.is_missing(unlisted.path):
                return unlisted._replace(id=None, stamp=stamp)
        return None

    def is_missing(self, path: str) -> bool:
        """By the folder's names, since a disk may still find a file under its former case."""
        folder, name = os.path.split(path)
        return not self._names_in(folder)(name)

    def _covers(self, path: str) -> bool:
        return path in self._given or self._holds_given(os.path.dirname(path))


def _labelled_as_before(images: list[Image], stored: list[Image]) -> list[Image]:
    """Read without its neighbours, `brand/mug` is only `mug`, and a lone file has no label."""

    def folder_of(image: Image) -> str:
        return image.path.rpartition(os.sep)[0]

    known = {folder_of(image): image.label for image in stored if not image.columns}
    starts: dict[str, str] = {}
    for image in images:
        before = "" if image.columns else known.get(folder_of(image), "")
        if before.endswith(f"/{image.label}") or not (image.label or image.source):
            starts[image.source or folder_of(image)] = before.removesuffix(image.label)

    def restored(image: Image) -> Image:
        start = starts.get(image.source or folder_of(image))
        is_stray = image.source and not image.label
        return image._replace(label=start + image.label) if start and not is_stray else image

    return list(map(restored, images)) if starts else images


def _check_mounted(folder: str, gone: list[Image]) -> None:
    """A class may be emptied by hand. More than that at once looks like a disk that is away."""
    if not os.path.exists(folder):
        raise UserError(f"The link {folder} leads nowhere. Is its disk mounted? {_KEPT}")
    is_small = len(gone) <= _MOST_IN_AN_EMPTIED_FOLDER
    is_class = is_small and len({os.path.dirname(image.path) for image in gone}) == 1
    is_suspect = os.path.isdir(folder) and (os.path.islink(folder) or not is_class)
    if is_suspect and all(map(is_litter, os.listdir(folder))):
        raise UserError(
            f"{folder} is empty, and had {len(gone):,} images. Is its disk mounted? "
            f"To drop them, delete the folder. {_KEPT}"
        )


def _names_in(folder: str) -> Callable[[str], bool]:
    """A folder that cannot be read may hold anything."""
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return set(os.listdir(folder)).__contains__
    except OSError:
        return lambda name: True
    return lambda name: False
