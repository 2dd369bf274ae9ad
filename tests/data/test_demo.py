import unicodedata

import numpy as np

from bier_jax.data.decode import Geometry, decode
from bier_jax.data.layouts import demo
from bier_jax.data.records import Role
from bier_jax.data.sources import read_dataset


def test_the_demo_has_unseen_characters_dark_on_light():
    records = read_dataset("demo", "").records
    train, test = (set(records.labels[records.has(role)]) for role in (Role.TRAIN, Role.TEST))
    assert (len(train), len(test), len(train | test)) == (200, 60, 260)
    assert len(set(records.paths)) == 260 * 24
    images = np.stack([decode(records.read(at), Geometry(32)) for at in range(0, len(records), 25)])
    assert np.median(images, axis=(1, 2, 3)).min() > 190
    assert images.min(axis=(1, 2, 3)).max() < 150


def test_every_character_is_its_own_and_in_several_fonts():
    assert len({unicodedata.normalize("NFKC", character) for character in demo.CHARACTERS}) == 260
    assert min(len(demo.fonts_with(character)) for character in demo.CHARACTERS) >= 4


def test_rendering_depends_on_the_seed_alone():
    first, again, other = (demo.render("A", np.random.default_rng(seed)) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
