"""The model that a gallery remembers, or that its user names instead."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bier_jax.errors import UserError
from bier_jax.files import PathLike
from bier_jax.gallery.store import Store

if TYPE_CHECKING:
    from bier_jax.embedder import Embedder


@dataclasses.dataclass(frozen=True)
class ModelChoice:
    """Loading takes seconds, so it waits until an image must be embedded."""

    load: Callable[[str, int | None], "Embedder"]
    source: str | None = None  # None for the gallery's own.
    learners: int | None = None

    @classmethod
    def of(cls, embedder: "Embedder") -> "ModelChoice":
        return cls(lambda source, learners: embedder, embedder.source, len(embedder.group_sizes))

    def open(self, gallery: PathLike, store: Store | None = None) -> "Embedder":
        """The model, which the caller must still check against the gallery's vectors."""
        if store and store.settings:
            cut = store.settings["model_id"].partition("+")[2]
            learners = int(cut) if cut and self.learners is None else self.learners
            return self.load(self.source or _remembered(store), learners)
        if not self.source:
            raise UserError(
                f"{gallery} has no model of its own. Give --model: a run folder, or a backbone "
                "such as facebook/dinov2-small."
            )
        return self.load(self.source, self.learners)

    def settings_if_unchanged(self, store: Store) -> dict[str, Any] | None:
        """Where the gallery's model is, if that can be told without loading it."""
        known = store.settings
        if not known or self.learners not in (None, len(known["group_sizes"])):
            return None
        found = _place(store, self.source or _remembered(store))
        decisive = "model_stamp" if found["model_stamp"] else "model"
        return found if found[decisive] == known[decisive] else None


def settings_of(store: Store, embedder: "Embedder") -> dict[str, Any]:
    """What a gallery keeps of its model. Another model than its own is refused."""
    model_id = store.settings.get("model_id", embedder.model_id)
    if model_id not in embedder.model_ids:
        raise another_model(store.file, model_id, embedder)
    return _place(store, embedder.source) | {
        "model_id": model_id,
        "group_sizes": list(embedder.group_sizes),
    }


def another_model(gallery: object, made_by: str, embedder: "Embedder") -> UserError:
    return UserError(
        f"{gallery} was made by model {made_by}, but {embedder.source} is model "
        f"{embedder.model_id}, so their scores would mean nothing. Give the gallery's own model "
        "and learners with --model, or embed the images again into a new file."
    )


def _place(store: Store, source: str) -> dict[str, Any]:
    if stamp := _stamp(source):
        return {"model": store.relative(store.spelt(source)), "model_stamp": stamp}
    return {"model": source, "model_stamp": ""}


def _remembered(store: Store) -> str:
    name, stamp = store.settings["model"], store.settings["model_stamp"]
    if not stamp:
        return name
    places = [os.path.normpath(os.path.join(home, name)) for home in store.homes]
    stamps = {place: found for place in places if (found := _stamp(place))}
    if not stamps:
        raise UserError(
            f"The model of {store.file} is no longer in {places[0]}. Say where it is with "
            "--model; `bier index` remembers that."
        )
    return max(stamps, key=lambda place: stamps[place] == stamp)


def _stamp(source: str) -> str:
    """A digest of the `config.json` that holds a model's id; "" if `source` is no local folder."""
    for file in (Path(source, "model", "config.json"), Path(source, "config.json")):
        if file.is_file():
            return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    return ""
