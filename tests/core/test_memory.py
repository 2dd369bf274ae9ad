import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bier_jax import core
from bier_jax.core.losses import LOSSES
from tests.core import oracle

SIZES = (4, 5)
LABELS, IDS = np.array([0, 0, 0, 1, 1, 2, 2, 3]), np.arange(8) + 20
# Rows 0 to 3 are other images, row 4 is one of the batch's, and row 5 is empty.
PAST_LABELS, PAST_IDS = np.array([3, 0, 7, 1, 0, 0]), np.array([0, 1, 2, 3, 21, -1])
ON_IMAGES = sorted(name for name in LOSSES if not LOSSES[name]().on_proxies)


def batch_and_references(seed):
    x, past = np.split(np.random.default_rng(seed).normal(size=(14, 9)), [8])
    return x, core.References(past, PAST_LABELS, PAST_IDS)


def loss_of(x, references, ids, name, rule):
    loss = LOSSES[name]()
    return core.boosted_loss(
        x, LABELS, group_sizes=SIZES, loss=loss, rule=rule, references=references, ids=ids
    )


value_and_grad = jax.jit(jax.value_and_grad(loss_of), static_argnums=(3, 4))


@pytest.mark.parametrize(
    ("name", "rule"), [*((name, "relative") for name in ON_IMAGES), ("triplet", "gradient")]
)
def test_references_count_unless_they_are_empty_or_in_the_batch(name, rule):
    x, references = batch_and_references(0)
    others = list(zip(references.vectors[:4], PAST_LABELS, strict=False))
    expected = oracle.metric_loss(x, LABELS, SIZES, name, rule, references=others)
    assert value_and_grad(x, references, IDS, name, rule)[0] == pytest.approx(expected, rel=1e-4)

    value, gradient = value_and_grad(x, core.empty_memory(6, 9), IDS, name, rule)
    assert value == pytest.approx(oracle.metric_loss(x, LABELS, SIZES, name, rule), rel=1e-4)
    chex.assert_tree_all_finite(gradient)


def test_an_image_that_is_drawn_twice_is_not_its_own_positive():
    x, _ = batch_and_references(1)
    # Each class is one image, so no triplet is left.
    assert value_and_grad(x, core.empty_memory(6, 9), LABELS, "triplet", "relative")[0] == 0


remember = jax.jit(core.remember)


@given(st.lists(st.sampled_from([2, 7]), max_size=4))
def test_the_memory_holds_the_newest_rows(batch_sizes):
    memory, seen = core.empty_memory(5, 1), [-1] * 5
    for size in batch_sizes:
        ids = len(seen) + np.arange(size)
        memory = remember(memory, ids[:, None] / 2, ids * 3, ids=ids)
        seen += ids.tolist()
    assert memory.ids.tolist() == seen[-5:]
    np.testing.assert_array_equal(memory.vectors[:, 0], np.maximum(seen[-5:], 0) / 2)
    np.testing.assert_array_equal(memory.labels, np.maximum(seen[-5:], 0) * 3)


def test_no_gradient_flows_into_the_memory():
    x, references = batch_and_references(2)
    gradient = jax.jit(jax.grad(lambda x: remember(references, x, LABELS, ids=IDS).vectors.sum()))
    assert not np.any(gradient(x))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": None}, "Pass `ids`"),
        ({"ids": IDS[:3]}, r"ids of shape \(8,\)"),
        ({"ids": -IDS}, "Each id must be .* not -20"),
        ({"references": core.References(np.ones((6, 8)), PAST_LABELS, PAST_IDS)}, r"\(6, 9\)"),
        ({"references": core.References(np.ones((6, 9)), LABELS, PAST_IDS)}, r"not .*\(8,\)"),
        ({"loss": core.proxy_anchor(), "proxies": np.ones((4, 9))}, "takes no `references`"),
        ({"loss": core.arcface(), "proxies": np.ones((4, 3, 9))}, "takes no `references`"),
    ],
)
def test_references_that_cannot_be_used_are_refused(changes, message):
    x, references = batch_and_references(3)
    arguments = {"loss": core.contrastive(), "references": references, "ids": IDS} | changes
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: core.plain_loss(x, LABELS, **arguments), x)
