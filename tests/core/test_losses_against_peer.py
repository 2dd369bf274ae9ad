"""Opt-in: BIER_PEER_PYTHON names a Python that has pytorch-metric-learning 2.9."""

import math
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from bier_jax import core
from bier_jax.core.losses import LOSSES
from bier_jax.core.pairs import Pairs

pytestmark = pytest.mark.skipif(
    "BIER_PEER_PYTHON" not in os.environ, reason="BIER_PEER_PYTHON is not set"
)

# The peer's Smooth-AP needs sorted classes, and as many of them as each has images.
LABELS, PAST_LABELS = np.arange(36) // 6, np.arange(72) % 8
_random = np.random.default_rng(0)
CENTRES = _random.normal(size=(8, 1, 16)) + 0.2 * _random.normal(size=(8, 3, 16))
X, PAST = (CENTRES[y, 0] + _random.normal(size=(len(y), 16)) for y in (LABELS, PAST_LABELS))
X[0] = -CENTRES[0].mean(0)  # Past the angle where ArcFace's margin changes its form.
MARGIN = math.radians(28.6)
ON_IMAGES = ["multi_similarity", "supervised_contrastive", "triplet"]


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    given, found = (tmp_path_factory.mktemp("peer") / name for name in ("in.npz", "out.npz"))
    np.savez(given, x=X, labels=LABELS, past=PAST, past_labels=PAST_LABELS, centres=CENTRES)
    program = Path(__file__).with_name("peer_losses.py")
    subprocess.run([os.environ["BIER_PEER_PYTHON"], program, given, found], check=True)
    return dict(np.load(found))


def check(peer, name, function, *inputs):
    value, gradients = jax.jit(jax.value_and_grad(lambda inputs: function(*inputs)))(inputs)
    assert value == pytest.approx(peer[f"{name}/value"], rel=1e-5)
    for number, gradient in enumerate(gradients):
        theirs = peer[f"{name}/{number}"]
        assert np.linalg.norm(gradient - theirs) < 1e-4 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("name", "loss", "proxies"),
    [
        ("arcface", core.arcface(margin=MARGIN, sub_centres=1), CENTRES[:, 0]),
        ("sub_centres", core.arcface(margin=MARGIN), CENTRES),
        ("proxy_anchor", core.proxy_anchor(), CENTRES[:, 0]),
    ],
)
def test_losses_on_proxies_agree(peer, name, loss, proxies):
    check(peer, name, lambda x, proxies: core.plain_loss(x, LABELS, proxies, loss=loss), X, proxies)


@pytest.mark.parametrize("name", ON_IMAGES)
def test_losses_on_images_agree(peer, name):
    check(peer, name, lambda x: core.plain_loss(x, LABELS, loss=LOSSES[name]()), X)


@pytest.mark.parametrize("name", ON_IMAGES)
def test_a_memory_agrees(peer, name):
    memory = core.remember(core.empty_memory(100, 16), PAST, PAST_LABELS, ids=np.arange(72))

    def loss(x):
        ids = 72 + np.arange(36)
        return core.plain_loss(x, LABELS, loss=LOSSES[name](), references=memory, ids=ids)

    assert loss(X) == pytest.approx(peer[f"{name}/memory"], rel=1e-5)
    check(peer, f"{name}/references", loss, X)


def test_smooth_ap_agrees_once_each_image_is_its_own_positive(peer):
    same = LABELS[:, None] == LABELS

    def loss(x):
        return core.smooth_ap().value(core.cosine_similarity(x), Pairs(same, ~same))

    check(peer, "smooth_ap", loss, X)
    assert core.plain_loss(X, LABELS, loss=core.smooth_ap()) > 1.1 * peer["smooth_ap/value"]
