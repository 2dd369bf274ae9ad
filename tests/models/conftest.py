import pytest

from bier_jax.models.backbones import BACKBONES


@pytest.fixture(autouse=True)
def _forget_registered_backbones():
    before = dict(BACKBONES)
    yield
    BACKBONES.clear()
    BACKBONES.update(before)
