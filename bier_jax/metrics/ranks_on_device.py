"""Ranks on this host's first accelerator, from one compiled program for all blocks of queries."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from bier_jax import mesh
from bier_jax.metrics.task import Task

_SCORES_IN_MEMORY = 1 << 27
_MAX_CLASS_SIZE_FOR_COUNTING = 256


def ranks_on_device(
    task: Task, queries: np.ndarray, record: Callable[[np.ndarray, np.ndarray], None]
) -> None:
    size = len(task.gallery)
    put = functools.partial(jax.device_put, device=jax.local_devices()[0])
    gallery = put(task.gallery)
    vectors = gallery if task.leave_one_out else put(task.queries)
    has_copies = (task.originals != np.arange(size)).any()
    originals = put(task.originals.astype(np.int32)) if has_copies else None
    class_size = int(np.diff(task.class_spans, axis=0).max())
    block_rows = min(len(queries), max(8, _SCORES_IN_MEMORY // size // 8 * 8))
    options = mesh.compiler_options(brief=True)
    count_beaten = jax.jit(_count_beaten, static_argnums=4, compiler_options=options)

    for start in range(0, len(queries), block_rows):
        block = queries[start : start + block_rows]
        padded = np.resize(block, block_rows)
        rows = put(
            np.vstack(
                [padded, task.class_spans[:, padded], task.kin_spans[:, padded]], dtype=np.int32
            )
        )
        counts = count_beaten(vectors, gallery, originals, rows, class_size)
        beaten = np.sort(np.asarray(counts)[: len(block)], axis=1)
        record(block, beaten + np.arange(1, class_size + 1))


def _count_beaten(
    vectors: jax.Array,
    gallery: jax.Array,
    originals: jax.Array | None,
    rows: jax.Array,
    class_size: int,
) -> jax.Array:
    """How many vectors of other classes reach each match's score; the gallery's size as padding.

    `rows` is (5, B): the queries' rows in `vectors`, then the spans of their classes and kin.
    """
    queries = rows[0]
    starts, stops, kin_starts, kin_stops = rows[1:, :, None]
    size = len(gallery)
    scores = jnp.einsum("qd,nd->qn", vectors[queries], gallery, precision=jax.lax.Precision.HIGHEST)
    if originals is not None:
        scores = scores[:, originals]
    members = starts + jnp.arange(class_size)
    thresholds = jnp.take_along_axis(scores, members, axis=1, mode="clip")
    columns = jnp.arange(size)
    rivals = jnp.where((columns < starts) | (columns >= stops), scores, -jnp.inf)
    if class_size <= _MAX_CLASS_SIZE_FOR_COUNTING:
        beaten = jnp.sum(rivals[:, None, :] >= thresholds[:, :, None], axis=2, dtype=jnp.int32)
    else:
        beaten = size - jax.vmap(jnp.searchsorted)(jnp.sort(rivals, stable=False), thresholds)
    is_match = (members < stops) & ((members < kin_starts) | (members >= kin_stops))
    return jnp.where(is_match, beaten, size)
