"""Picks the queries and pairs that the report shows, with a bounded amount of work."""

import dataclasses

import numpy as np

from bier_jax.metrics.inputs import normalised
from bier_jax.metrics.neighbours import nearest
from bier_jax.metrics.retrieval import score_queries
from bier_jax.metrics.task import Task

NEIGHBOURS = 6
_EXAMPLES = 8
_SAMPLED_PAIRS = 10_000
# Enough to rank every query of Cars-196 at width 512, which takes about a second on a CPU.
_MAX_RANKED_PAIRS = 70_000_000
_USUAL_WIDTH = 512


@dataclasses.dataclass(frozen=True)
class Neighbour:
    row: int
    rank: int
    score: float
    is_match: bool


@dataclasses.dataclass(frozen=True)
class Example:
    """A query and its first results. If none is a match, the first match takes the last place.

    Rows are those of the arrays that the task was made from.
    """

    row: int
    neighbours: list[Neighbour]


@dataclasses.dataclass(frozen=True)
class Examples:
    typical: list[Example]
    worst: list[Example]
    ranked_queries: int


def choose_examples(task: Task) -> Examples:
    """Random queries, and those whose first match ranks lowest, one to a class."""
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(task.matches))
    size, width = task.gallery.shape
    affordable = _MAX_RANKED_PAIRS * _USUAL_WIDTH // (size * max(width, _USUAL_WIDTH))
    ranked = np.sort(shuffled[: max(affordable, _EXAMPLES)])
    first_rank = np.zeros(len(task.queries), int)
    first_rank[ranked] = score_queries(task, ranked).first_rank

    failures = np.argsort(-first_rank, kind="stable")[: np.count_nonzero(first_rank > 1)]
    _, worst_of_class = np.unique(task.query_classes[failures], return_index=True)
    typical, worst = shuffled[:_EXAMPLES], failures[np.sort(worst_of_class)[:_EXAMPLES]]
    chosen = np.concatenate([typical, worst])
    most_kin = int(np.diff(task.kin_spans[:, chosen], axis=0).max())
    scores, rows = nearest(task.queries[chosen], task.gallery, 2 * NEIGHBOURS + most_kin)
    examples = [
        _example(task, query, first_rank[query], dict(zip(found, cosines, strict=True)))
        for query, found, cosines in zip(chosen, rows.tolist(), scores.tolist(), strict=True)
    ]
    return Examples(examples[: len(typical)], examples[len(typical) :], len(ranked))


def sample_pair_scores(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """The cosine similarities of random queries with a match, and with another class."""
    rng = np.random.default_rng(0)
    queries = rng.choice(np.flatnonzero(task.matches), _SAMPLED_PAIRS)
    starts, stops = task.class_spans[:, queries]
    kin_starts, kin_stops = task.kin_spans[:, queries]
    matches = starts + rng.integers(task.matches[queries])
    matches += (matches >= kin_starts) * (kin_stops - kin_starts)
    rival_counts = len(task.gallery) - (stops - starts)
    rivals = (stops + rng.integers(np.maximum(rival_counts, 1))) % len(task.gallery)

    unit_queries = normalised(task.queries, "embeddings", rows=queries)
    positive, negative = (
        np.vecdot(unit_queries, normalised(task.gallery, "embeddings", rows=rows))
        for rows in (matches, rivals)
    )
    return positive, negative[rival_counts > 0]


def _example(task: Task, query: int, first_rank: int, found: dict[int, float]) -> Example:
    def neighbour(row: int, rank: int, score: float) -> Neighbour:
        is_match = task.gallery_classes[row] == task.query_classes[query]
        return Neighbour(int(task.gallery_rows[row]), int(rank), score, bool(is_match))

    start, stop = task.class_spans[:, query]
    kin = range(*task.kin_spans[:, query])
    found = {row: score for row, score in found.items() if row not in kin}
    matches = [row for row in range(start, stop) if row not in kin]
    score, best = nearest(task.queries[[query]], task.gallery[matches], 1)
    first_match = neighbour(matches[best.item()], first_rank, score.item())
    # The first match keeps the rank that the metrics gave it, so ties fall as in the score.
    ahead = [row for row in found if not start <= row < stop][: min(first_rank, NEIGHBOURS) - 1]
    behind = [row for row in found if row not in (matches[best.item()], *ahead)]
    neighbours = [neighbour(row, rank, found[row]) for rank, row in enumerate(ahead, 1)]
    neighbours.append(first_match)
    for rank, row in zip(range(first_rank + 1, NEIGHBOURS + 1), behind, strict=False):
        neighbours.append(neighbour(row, rank, found[row]))
    return Example(int(task.query_rows[query]), neighbours)
