"""The peer must not lose a comparison because its best settings lie outside the search."""

import math

import pytest

from benchmarks.peer_search import best_trial

START = {"loss": "proxy_anchor", "loss_options": {}, "dropout": 0.0, "steps": 400, "stages": []}
START |= {"learning_rate": 2e-4, "head_learning_rate": 1e-3}


def search(frozen, score):
    def run_all(runs):
        return [{"settings": run, "validation": {"map@r": score(run)}} for run in runs]

    return best_trial(START, frozen, run_all, [3, 2])["settings"]


def distance(settings, peak):
    return sum(abs(math.log(settings[key] / value)) for key, value in peak.items())


@pytest.mark.parametrize(
    ("frozen", "peak"),
    [
        (False, {"head_learning_rate": 2e-4 / 27, "learning_rate": 1.6e-3}),
        (False, {"head_learning_rate": 9e-3, "learning_rate": 2.5e-5}),
        (True, {"head_learning_rate": 2.7e-2, "steps": 10_800}),
    ],
)
def test_the_search_follows_a_gain_past_its_first_values(frozen, peak):
    found = search(frozen, lambda run: -distance(run, peak))
    assert {key: found[key] for key in peak} == pytest.approx(peak)


@pytest.mark.parametrize(("frozen", "steps"), [(False, 400), (True, 32_400)])
def test_only_a_frozen_backbones_run_grows_and_not_for_ever(frozen, steps):
    assert search(frozen, lambda run: run["steps"])["steps"] == steps


@pytest.mark.parametrize(("gain", "kept"), [(1, [3, 2]), (-1, [])])
def test_the_peer_pools_our_earlier_stages_only_if_they_help_it(gain, kept):
    assert search(False, lambda run: gain * len(run["stages"]))["stages"] == kept


def test_a_rate_of_zero_ends_its_search():
    def run_all(runs):
        return [{"settings": run, "validation": {"map@r": 0}} for run in runs]

    found = best_trial(START | {"learning_rate": 0.0}, False, run_all)
    assert found["settings"]["learning_rate"] == 0


def test_a_loss_that_needs_a_lower_head_rate_can_win():
    def score(run):
        if run["loss"] == "supervised_contrastive":
            return 1 - distance(run, {"head_learning_rate": 2e-4})
        return 0.5

    assert search(False, score)["loss"] == "supervised_contrastive"
