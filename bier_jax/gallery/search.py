"""The nearest stored vectors of each query."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bier_jax.files import PathLike
from bier_jax.metrics.embeddings import Embeddings, load_embeddings
from bier_jax.metrics.neighbours import nearest
from bier_jax.metrics.scoring import check_same_model, first_learners


def open_gallery(gallery: Embeddings | PathLike, model_ids: Sequence[str]) -> Embeddings:
    """The gallery, cut to the model's learners. It must have been made under one of the ids."""
    found = gallery if isinstance(gallery, Embeddings) else load_embeddings(gallery)
    whole, _, learners = model_ids[0].partition("+")
    if learners and found.model_id == whole:
        found = first_learners(found, int(learners))
    if found.model_id not in model_ids:
        check_same_model(model_ids[0], found.model_id)
    return found


def matches(queries: np.ndarray, gallery: Embeddings, k: int) -> list[list[dict[str, Any]]]:
    """Each query's neighbours. A gallery without paths is named by row number."""

    def match(row: int, score: float) -> dict[str, Any]:
        return {"path": str(row if gallery.paths is None else gallery.paths[row]), "score": score}

    scores, rows = nearest(queries, gallery.vectors, k)
    return [list(map(match, *found)) for found in zip(rows.tolist(), scores.tolist(), strict=True)]
