"""Keeps tests off the user's cache and off any accelerator."""

import os
import tempfile

from hypothesis import HealthCheck, settings

_cache = tempfile.TemporaryDirectory(prefix="bier-tests-")
os.environ["BIER_CACHE"] = _cache.name
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=15,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
)
settings.load_profile("seeded")
