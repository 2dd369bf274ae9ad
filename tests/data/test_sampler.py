import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bier_jax import BalancedSampler, UserError


def test_a_batch_has_the_asked_number_of_each_class():
    labels = np.repeat(np.arange(10), 9)
    sampler = BalancedSampler(labels, 16, 4, seed=0)
    for step in range(12):
        assert np.unique(labels[sampler(step)], return_counts=True)[1].tolist() == [4] * 4


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(0, 99))
def test_uneven_classes_are_all_visited_and_no_image_meets_itself(sizes, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(range(len(sizes) + 1), [2, *sizes]))
    sampler = BalancedSampler(labels, 12, 3, seed)
    batches = [sampler(step) for step in range(4 * 14)]
    assert all(len(set(batch)) == len(batch) == min(12, len(labels)) for batch in batches)
    assert set(np.concatenate(batches)) == set(range(len(labels)))


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    labels = np.repeat(np.arange(10), 9)
    used = BalancedSampler(labels, 16, 4, seed=1)
    in_order = [used(step) for step in range(20)]
    np.testing.assert_array_equal(BalancedSampler(labels, 16, 4, seed=1)(17), in_order[17])
    assert (BalancedSampler(labels, 16, 4, seed=2)(17) != in_order[17]).any()


def test_images_of_a_class_meet_new_partners():
    labels = np.repeat([0, 1], 12)
    sampler = BalancedSampler(labels, 8, 4, seed=0)
    partners = {other for step in range(90) if 0 in sampler(step) for other in sampler(step)}
    assert partners >= set(range(12))


def test_with_few_classes_the_batch_adapts_and_the_log_says_how(caplog):
    caplog.set_level("INFO")
    labels = np.repeat([0, 1, 2], 50)
    sampler = BalancedSampler(labels, 48, 4, seed=0)
    assert np.bincount(labels[sampler(0)]).tolist() == [16] * 3
    sampler.log_adaptation()
    assert "up to 16 of a class" in caplog.text
    assert BalancedSampler(labels[45:56], 48, 4, seed=0, devices=4).batch_size == 8


def test_labels_may_be_a_list_of_names():
    names = ["ash", "oak", "elm"] * 4
    by_number = BalancedSampler(np.array([0, 2, 1] * 4), 4, 2, seed=3)
    np.testing.assert_array_equal(BalancedSampler(names, 4, 2, seed=np.int32(3))(5), by_number(5))


@pytest.mark.parametrize(
    "mistake",
    [
        {"labels": np.eye(4)},
        {"labels": [0, 0, 1, np.nan]},
        {"labels": ["a", "a", "b", None]},
        {"batch_size": -4},
        {"per_class": 0},
        {"per_class": 2.5},
        {"seed": -1},
    ],
)
def test_a_wrong_argument_is_refused_by_name(mistake):
    with pytest.raises(UserError, match=f"{next(iter(mistake))} must be"):
        BalancedSampler(**{"labels": [0, 0, 1, 1], "batch_size": 4} | mistake)


def test_data_without_a_positive_pair_is_refused():
    with pytest.raises(UserError, match="two images or more"):
        BalancedSampler(np.arange(9), 4, 2, seed=0)
