import pytest

from bier_jax.backbones.backbone import BACKBONES


@pytest.fixture(autouse=True)
def _forget_registered_backbones():
    before = dict(BACKBONES)
    yield
    BACKBONES.clear()
    BACKBONES.update(before)


collect_ignore = ["peer_features.py"]  # It runs in the peer's environment.
