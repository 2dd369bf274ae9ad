"""`bier index`: brings a gallery into line with its folders, and embeds only what it must."""

import collections
import dataclasses
import hashlib
import itertools
import json
import logging
import math
import os
import uuid
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from bier_jax.data.batches import chunks, decode_rows, map_ahead, thread_count
from bier_jax.data.decode import Geometry, broken_image
from bier_jax.data.records import Records, make_records
from bier_jax.errors import UserError
from bier_jax.files import PathLike, is_remote
from bier_jax.gallery.listing import Listing
from bier_jax.gallery.model_choice import ModelChoice, settings_of
from bier_jax.gallery.progress import embed_into
from bier_jax.gallery.store import Image, Store, is_store, opened

log = logging.getLogger(__name__)

COUNTS = ("added", "changed", "removed", "unchanged", "broken")


@dataclasses.dataclass
class _Plan:
    """What an update will do. It is whole before the file is touched."""

    put: list[Image] = dataclasses.field(default_factory=list)  # Their vectors are there.
    drop: list[Image] = dataclasses.field(default_factory=list)
    embed: list[tuple[Image, str]] = dataclasses.field(default_factory=list)  # With its count.
    # They go last, so that an update that is killed still finds what a manifest said of them.
    replaced: list[Image] = dataclasses.field(default_factory=list)
    counts: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(COUNTS, 0))

    def keep(self, before: Image, now: Image) -> None:
        """The same picture, perhaps under another name."""
        if now[1:] != before[1:]:
            self.put.append(now._replace(id=before.id))
        is_same = now.label == before.label and now.columns == before.columns
        self.counts["unchanged" if is_same else "changed"] += 1

    def skip(self, fault: object) -> None:
        log.warning("Skipped: %s", fault)
        self.counts["broken"] += 1


def update(gallery: PathLike, paths: Sequence[str], model: ModelChoice) -> dict[str, int]:
    """Makes or updates a gallery, and returns how many images each of `COUNTS` applies to."""
    if is_remote(gallery) or not is_store(gallery):
        raise UserError(f"Cannot index into {gallery}. Give the name of a local .db file.")
    with opened(gallery, writes=True) as store:
        stored = store.images()
        plan = _plan(store, stored, Listing(paths, store, stored))
        _skip_leading_broken(plan)
        if not (stored or plan.put or plan.embed):
            raise UserError("None of the images can be read.")
        settings = None if plan.embed else model.settings_if_unchanged(store)
        if settings is None:
            embedder = model.open(gallery, store)
            embedder.check_takes_images()
            settings = settings_of(store, embedder)
        with store.transaction():
            has_moved, name = len(store.homes) > 1, store.settings.get("name", uuid.uuid4().hex)
            store.configure(settings | {"folder": store.folder, "name": name})
            if has_moved:  # What stayed behind needs other paths from here.
                store.drop(stored)
                store.put(stored)
            store.drop(plan.drop)
            store.put(plan.put)
        if plan.embed:
            images = [image for image, _ in plan.embed]
            broken = embed_into(
                store,
                embedder,
                _records(images),
                contents=[image.content for image in images],
                also=lambda indices: store.put(images[at] for at in indices),
            )
            for at, (_, count) in enumerate(plan.embed):
                plan.counts["broken" if at in broken else count] += 1
        if plan.drop or plan.replaced or plan.embed:
            with store.transaction():
                store.drop(plan.replaced)
                store.drop_unused_vectors()
    return plan.counts


def _plan(store: Store, stored: list[Image], listing: Listing) -> _Plan:
    plan, unlisted = _Plan(), {(image.path, image.box): image for image in stored}
    doubtful: list[tuple[Image | None, Image]] = []
    for image in listing.images:
        before = unlisted.pop((image.path, image.box), None)
        image = listing.described(image, before) if before else image
        if before and before.stamp == image.stamp:
            plan.keep(before, image._replace(content=before.content))
        else:
            doubtful.append((before, image))
    for image in filter(None, map(listing.rewritten, list(unlisted.values()))):
        doubtful.append((unlisted.pop((image.path, image.box)), image))

    spare = collections.defaultdict(list)
    for image in unlisted.values():
        spare[image.content].append(image)

    def former_self(image: Image) -> Image | None:
        for old in spare.get(image.content, ()):
            if listing.is_missing(old.path) or _is_one_file(old.path, image.path):
                spare[image.content].remove(old)
                return unlisted.pop((old.path, old.box))
        return None

    contents = _contents([image for _, image in doubtful])
    for (before, image), content in zip(doubtful, contents, strict=True):
        if isinstance(content, OSError):  # It may pass, so what the gallery has of it stays.
            plan.skip(broken_image(image.path, content))
            continue
        image = image._replace(content=content)
        if same := (before.content == content and before) if before else former_self(image):
            plan.keep(same, listing.described(image, same))
            continue
        plan.replaced += [before] if before else []
        count = "changed" if before else "added"
        if store.has_vector(content):
            plan.put.append(image)
            plan.counts[count] += 1
        else:
            plan.embed.append((image, count))

    moved = _moved_sources(stored, list(unlisted.values()))
    plan.drop = [at for at in unlisted.values() if at.source in moved]
    plan.drop += listing.lost(at for at in unlisted.values() if at.source not in moved)
    plan.counts["removed"] = len(plan.drop)
    return plan


def _is_one_file(first: str, second: str) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _moved_sources(stored: list[Image], unmatched: list[Image]) -> set[str]:
    """The folders and manifests that are no more, and most of whose images were found elsewhere."""
    whole, left = (collections.Counter(at.source for at in side) for side in (stored, unmatched))
    return {at for at in left if at and 2 * left[at] < whole[at] and not os.path.lexists(at)}


def _contents(images: list[Image]) -> list[bytes | OSError]:
    """A digest of each image's file and box."""

    def content(image: Image) -> bytes | OSError:
        try:
            with open(image.path, "rb", buffering=0) as file:
                digest = hashlib.sha256(file.read())
        except OSError as error:
            return error
        digest.update(image.box.encode())
        return digest.digest()[:16]

    parts = chunks(np.arange(len(images)), 64)
    done = map_ahead(lambda part: [content(images[at]) for at in part], parts, ahead=thread_count())
    flat = itertools.chain.from_iterable(done)
    return list(tqdm(flat, "Reading", len(images), unit="image", disable=None, delay=1))


def _skip_leading_broken(plan: _Plan) -> None:
    """Broken files come up at every update, and alone are no reason to load the model."""
    for at, (image, _) in enumerate(plan.embed):
        if not (broken := decode_rows(_records([image]), Geometry(1), np.arange(1)).broken):
            del plan.embed[:at]
            return
        plan.skip(broken[0])
    plan.embed.clear()


def _records(images: list[Image]) -> Records:
    boxes = [json.loads(image.box) if image.box else [math.nan] * 4 for image in images]
    return make_records([image.path for image in images], boxes=boxes)
