"""Two real hosts go through the command line, with a small job in the place of training."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from tests import tiny

HOST = """
import functools, os, pathlib, signal, sys, time
from bier_jax import api, main
from bier_jax.commands import cluster

job, me = os.environ["JOB"], int(sys.argv[-1][-1])
cluster.CLEAN_UP_SECONDS, cluster.LATE_HOST_SECONDS = 0.5, 300


def train(config, workdir):
    import numpy as np
    from jaxlib import _jax
    from bier_jax import mesh

    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    mesh.on_any_host(False)
    if job == "checkpoint":
        local, rows = mesh.Devices.local(), np.arange(4) + me
        assert local.to_host(local.join_rows(local.own_rows(rows))).tolist() == rows.tolist()
        save_and_restore(workdir, mesh.Devices.first())
        if me == 1:
            raise ConnectionResetError("on purpose")
    print("ready", flush=True)
    if job == "signal" and me == 0:
        time.sleep(600)
    mesh.on_any_host(False)


def save_and_restore(workdir, devices):
    import numpy as np
    from etils import epath
    from bier_jax import files
    from bier_jax.runs.checkpoint import Checkpoints

    arrays = devices.place({"x": np.arange(8.0)}, {"x": devices.by_row})
    checkpoints = Checkpoints(epath.Path(workdir))
    for step in (1, 2):
        checkpoints.save(step, arrays, {})
    checkpoints.close()
    read, faults = files.read_json, [TimeoutError(), ValueError("cut short")] * me

    def failing(path):
        if faults:
            raise faults.pop(0)
        return read(path)

    files.read_json = failing
    step, found, _ = checkpoints.restore(arrays)
    assert (step, devices.to_host(found)["x"].tolist()) == (1, list(range(8)))


def start_distributed(*place):
    print("joining", flush=True)
    join(*place)


from bier_jax import mesh

api.train, join, mesh.start_distributed = train, mesh.start_distributed, start_distributed
main.main()
"""


@pytest.fixture
def start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    started = []

    def host(number, job):
        place = [f"--coordinator=127.0.0.1:{port}", "--processes=2", f"--process-id={number}"]
        process = subprocess.Popen(
            [sys.executable, "-c", HOST, *tiny.flags(tmp_path, tmp_path), *place],
            env={**os.environ, "JOB": job},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield host
    for process in started:
        process.kill()


def test_a_signal_to_a_host_that_waits_for_a_late_one_stops_both(start):
    first = start(0, "signal")
    assert first.stdout.readline() == "joining\n"
    first.send_signal(signal.SIGTERM)
    for host in (start(1, "signal"), first):
        tiny.finish(host, 75)


def test_a_signal_to_a_host_in_a_collective_stops_the_busy_one_too(start):
    hosts = [start(number, "signal") for number in range(2)]
    for host in hosts:
        assert "ready\n" in iter(host.stdout.readline, "")
    hosts[1].send_signal(signal.SIGTERM)
    for host in hosts:
        tiny.finish(host, 75)


def test_hosts_agree_on_a_checkpoint_and_on_the_status_of_a_lost_connection(start, tmp_path):
    hosts = [start(number, "checkpoint") for number in range(2)]
    logs = [tiny.finish(host, 69) for host in hosts]
    assert "on purpose" in logs[1]
    assert all("Continuing from the checkpoint of step 1" in log for log in logs)
    assert len(list(tmp_path.glob("damaged-2-*"))) == 1
