"""Tunes the peer on validation classes, one setting at a time."""

from itertools import takewhile

MOST_STEPS = 32_400  # Longer runs go on gaining, but by tenths of a point for each tripling.
LOSSES = (
    *("multi_similarity", "mined_multi_similarity", "supervised_contrastive"),
    *("proxy_anchor", "normalized_softmax", "contrastive"),
)
CONSTANTS = {
    "multi_similarity": [{"base": 0.2}, {"base": 0.8}, {"beta": 20}],
    "supervised_contrastive": [{"temperature": 0.05}, {"temperature": 0.2}],
    "proxy_anchor": [{"alpha": 16}, {"alpha": 8}],
    "normalized_softmax": [{"temperature": 0.1}, {"temperature": 0.2}],
}


def _outwards(best, key, factors):
    """Scales a setting by each factor, then by the winning one for as long as that gains."""
    while factors and best[key]:
        tried = {best[key] * factor: factor for factor in factors}
        yield [{key: value} for value in tried]
        factors = [tried[best[key]]] if best[key] in tried else []


def _searches(best, frozen, stages):
    """Lists of changes to try in turn. `best` holds the winners so far."""
    # Each loss gets two head rates, since a poor rate would decide between the losses.
    rates = (3e-4, 3e-3) if frozen else (best["learning_rate"], best["head_learning_rate"])
    losses = LOSSES if frozen else LOSSES[:4]
    yield [{"loss": loss, "head_learning_rate": rate} for loss in losses for rate in rates]
    constants = CONSTANTS.get(best["loss"].removeprefix("mined_"), [])
    yield [{"loss_options": options} for options in constants]
    if frozen:
        yield [{"dropout": dropout} for dropout in (0.0, 0.1, 0.3, 0.6)]
    elif stages:  # They change the scale of the head's inputs, so they get three rates.
        rate = best["head_learning_rate"]
        yield [{"stages": stages, "head_learning_rate": rate * factor} for factor in (1, 1 / 3, 3)]
    yield from _outwards(best, "head_learning_rate", (1 / 3, 3))
    if frozen:
        yield from takewhile(lambda _: best["steps"] < MOST_STEPS, _outwards(best, "steps", (3,)))
    else:  # Both sides fine-tune for the same number of steps.
        yield from _outwards(best, "learning_rate", (1 / 2, 2))


def best_trial(settings, frozen, run_all, stages=()):
    """The trial with the best validation MAP@R.

    `run_all` maps a list of settings to trials. `stages` are the earlier ones that we pool.
    """
    best, trials = dict(settings), []
    for search in _searches(best, frozen, stages):
        trials += run_all([best | change for change in search])
        winner = max(trials, key=lambda trial: trial["validation"]["map@r"])
        best.update(winner["settings"])
    return winner
