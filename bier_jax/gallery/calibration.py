"""How often a photo of an unknown class reaches a score, and so where to draw the line."""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from bier_jax.data.tasks import repeats
from bier_jax.errors import UserError
from bier_jax.gallery.contents import Contents
from bier_jax.gallery.search import Searcher
from bier_jax.metrics.identification import blocks_of_scores
from bier_jax.metrics.inputs import normalised

if TYPE_CHECKING:
    from bier_jax.model.model import Model

_MOST_PHOTOS = 2000
_MOST_PER_CLASS = 32
_FIRST_LOOK = 100
# A class's photos resemble the same other classes, so many say little more than a few.
_MOST_COUNTED, _CLASSES_FOR_EACH_COUNTED = 4, 6
# Wide enough for classes of near copies. Measure a change with `benchmarks/gallery_identify.py`.
_OWN_BLUR, _STRANGERS_BLUR = 1.6, 0.9
# A backbone that is tuned further scores strangers higher than the fit that measured them did.
_LIFT_AFTER_TUNING = 0.75


@dataclasses.dataclass(frozen=True, eq=False)
class Unknowns:
    """The top scores of photos whose class was not among those that they were compared with."""

    scores: np.ndarray
    classes: np.ndarray
    blur: float = _OWN_BLUR
    growth: float = 1.0  # How many times as many chances of a false match a query will have.
    lift: float = 0.0  # How many of their deviations higher a query's score will be.

    @property
    def counted(self) -> int:
        sizes = np.bincount(self.classes)
        count = int(np.count_nonzero(sizes))
        if (each := min(count // _CLASSES_FOR_EACH_COUNTED, _MOST_COUNTED)) < 2:
            return count // 2  # Two classes that are each other's nearest give one score.
        return int(np.minimum(sizes, each).sum())

    def share_reaching(self, scores: np.ndarray) -> np.ndarray:
        """Each class weighs the same.

        The next class may come nearer than any so far, so the scores are blurred, as in a kernel
        density estimate from as many samples as there are classes.
        """
        sizes, seen = np.bincount(self.classes), _stretched(self.scores)
        count = np.count_nonzero(sizes)
        width = max(self.blur * seen.std() * count**-0.2, 1e-3)
        above = special.ndtr((seen + self.lift * seen.std() - _stretched(scores)[:, None]) / width)
        share = np.minimum(above @ (1 / (count * sizes[self.classes])), 1)
        return 1 - (1 - share) ** self.growth


@dataclasses.dataclass(frozen=True, eq=False)
class Calibration:
    evidence: list[Unknowns]
    lowest_rate: float

    def false_accepts(self, scores: np.ndarray) -> np.ndarray:
        """The share of unknown photos that reach each score, by the most wary of the evidence."""
        return np.max([unknowns.share_reaching(scores) for unknowns in self.evidence], axis=0)

    def check(self, rate: float) -> None:
        if not 0 < rate < 1:
            raise UserError(f"The false-accept rate is {rate}. Give a share, such as 0.01 for 1%.")
        if rate < self.lowest_rate:
            raise UserError(
                f"This gallery is too small to promise {100 * rate:g}% false accepts. The lowest "
                f"rate that it supports is {100 * self.lowest_rate:g}%: give "
                f"--false-accept={self.lowest_rate:g}, or add classes."
            )


def calibrate(contents: Contents, searcher: Searcher, model: "Model") -> Calibration:
    if len(contents.labels.values) < 3:
        raise UserError(
            "Identifying needs a gallery with two labels or more. Put each class in a folder of "
            "its own or give a manifest, and index again."
        )
    own = _own_class_left_out(contents, searcher)
    evidence = [own]
    # Training pushes its classes apart, so among those the gallery's scores are too low.
    if model.strangers and model.trained_on is not None:
        scores, classes, (searched,), (is_tuned,) = model.strangers
        evidence = [dataclasses.replace(own, lift=_LIFT_AFTER_TUNING * is_tuned)]
        # Only learnt photos need this, and twice as many of them match less than twice as often.
        learnt = min(np.count_nonzero(contents.labels.codes), len(model.trained_on))
        own_width, growth = scores[:, len(model.group_sizes) - 1], math.sqrt(learnt / searched)
        evidence.append(Unknowns(own_width, classes, blur=_STRANGERS_BLUR, growth=growth))
    elif model.trained_on is None or len(model.trained_on):
        raise UserError(
            "This model's run did not measure how near unseen classes come to those that it "
            "learnt, so no false-accept rate can be promised. Train it again with "
            "configs/folder.py on four classes or more, or use a backbone by name."
        )
    return Calibration(evidence, _rounded_up(1 / (own.counted + 1)))


def _own_class_left_out(contents: Contents, searcher: Searcher) -> Unknowns:
    codes, vectors = contents.labels.codes, contents.embeddings.vectors
    rows = np.random.default_rng(0).permutation(np.flatnonzero(codes))
    turns = repeats(codes[rows])
    count = min(_MOST_PHOTOS, np.count_nonzero(turns < _MOST_PER_CLASS))
    rows = rows[np.argsort(turns, kind="stable")[:count]]
    queries, own = normalised(vectors, "gallery vectors", rows=rows), codes[rows]
    scores = np.full(len(rows), np.nan)
    found = searcher.search(queries, _FIRST_LOOK) if searcher.approximate else []
    for at, hits in enumerate(found):
        if len(others := hits.scores[~np.isin(codes[hits.rows], (0, own[at]))]):
            scores[at] = others[0]
    if len(left := np.flatnonzero(np.isnan(scores))):
        gallery = normalised(vectors, "gallery vectors")
        for block, cosines in blocks_of_scores(queries[left], gallery):
            cosines[(own[left[block], None] == codes) | (codes == 0)] = -1
            scores[left[block]] = cosines.max(axis=1)
    return Unknowns(scores, own)


def _stretched(cosines: np.ndarray) -> np.ndarray:
    """Fisher's transformation, under which cosines near 1 spread as much as others."""
    return np.arctanh(np.clip(cosines, -0.999, 0.999, dtype=np.float64))


def _rounded_up(rate: float) -> float:
    """To two digits, so that the rate that a message names is one that works."""
    digits = 1 - math.floor(math.log10(rate))
    return math.ceil(round(rate * 10**digits, 6)) / 10**digits
