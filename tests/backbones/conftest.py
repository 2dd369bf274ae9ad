import pytest

from bier_jax.backbones.description import registered


@pytest.fixture(autouse=True)
def _forget_registered_backbones():
    before = dict(registered)
    yield
    registered.clear()
    registered.update(before)
