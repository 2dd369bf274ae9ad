"""What the package makes of the machine: its addresses, cards, memory and cache folder."""

import os
import types

import jax
import pytest

from bier_jax import host, mesh


@pytest.mark.parametrize(
    ("coordinator", "listens_on"),
    [
        ("node0:1234", "[::]:1234"),
        ("10.0.0.7:1234", "10.0.0.7:1234"),
        ("127.0.0.1:1234", "127.0.0.1:1234"),
        ("[::1]:1234", "[::1]:1234"),
        ("localhost:1234", "localhost:1234"),
    ],
)
def test_where_the_coordinator_listens(monkeypatch, coordinator, listens_on):
    passed = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **named: passed.update(named))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    mesh.start_distributed(coordinator, 2, 0)
    assert passed["coordinator_bind_address"] == listens_on


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [("7.5", "float32"), ("8.0", "bfloat16"), ("12.0", "bfloat16"), ("gfx942", "bfloat16")],
)
def test_a_gpu_gets_a_precision_that_it_has(monkeypatch, capability, dtype):
    card = types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    assert mesh.compute_dtype("auto") == dtype


@pytest.mark.parametrize(
    ("listing", "limits"),
    [
        ("0::/", {"memory.max": 5000}),
        ("0::/a/b/c", {"a/memory.max": 9000, "a/b/memory.max": 5000, "a/b/c/memory.max": "max"}),
        ("4:memory:/docker/1\n1:cpu:/\n0::/", {"memory/memory.limit_in_bytes": 5000}),
        ("4:memory:/job/step", {"memory/job/memory.limit_in_bytes": 5000}),
    ],
)
def test_a_containers_memory_limit_is_read(tmp_path, listing, limits):
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert host.memory_bytes(tmp_path) == machine
    texts = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in {"proc/self/cgroup": listing, **texts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host.memory_bytes(tmp_path) == 5000


def test_a_process_starts_without_a_cache_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BIER_CACHE", str(tmp_path / "file"))
    settings = {"jax_compilation_cache_dir": None}
    config = types.SimpleNamespace(values=settings, update=settings.__setitem__)
    monkeypatch.setattr(mesh, "jax", types.SimpleNamespace(config=config))
    mesh.prepare_process()
    assert not str(settings["jax_compilation_cache_dir"]).startswith(str(tmp_path))
