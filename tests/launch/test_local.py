"""Real Python processes run a small `bier_jax.main` that the current folder puts first."""

import json
import os
import shlex
import signal
import sys

import pytest

SCRIPTED_TRAINER = """
import json, os, pathlib, signal, sys, time

number = int(sys.argv[-1].split("=")[1])
record = {"arguments": sys.argv[1:], "environment": dict(os.environ)}
pathlib.Path(f"process{number}.json").write_text(json.dumps(record))
action = os.environ["PLAN"].split()[number]
if action != "wait":
    sys.exit(int(action))
signal.signal(signal.SIGTERM, lambda *_: os._exit(75))
os.write(1, b"ready\\n")
time.sleep(600)
"""

JAX_TRAINER = """
import contextlib, json, os, pathlib, socket, sys
import jax
from jax.experimental import multihost_utils

address, processes, number = (argument.split("=")[1] for argument in sys.argv[-3:])
jax.distributed.initialize(
    address, int(processes), int(number),
    coordinator_bind_address=address, cluster_detection_method="deactivate",
)
gathered = multihost_utils.process_allgather(int(number)).tolist()
listening = set()
for descriptor in map(int, os.listdir("/dev/fd")):
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as opened:
        if opened.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            listening.add(opened.getsockname()[0].removeprefix("::ffff:"))
record = {"gathered": gathered, "devices": jax.device_count(), "listening": sorted(listening)}
pathlib.Path(f"process{number}.json").write_text(json.dumps(record))
"""


def use_trainer(shell, source, plan=""):
    package = shell.home / "bier_jax"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "main.py").write_text(source)
    shell.environment.update(PYTHON=sys.executable, PLAN=plan)


def records(shell):
    return [json.loads(path.read_text()) for path in sorted(shell.home.glob("process*.json"))]


def test_jax_processes_join_and_listen_on_loopback_alone(shell):
    use_trainer(shell, JAX_TRAINER)
    result = shell.run("local.sh", "--cpu-devices=3", "--", "--config=mine.py")
    assert result.returncode == 0, result.stderr
    assert records(shell) == 2 * [{"gathered": [0, 1], "devices": 6, "listening": ["127.0.0.1"]}]


def test_each_process_gets_the_arguments_its_number_and_its_gpu(shell, awkward_arguments):
    use_trainer(shell, SCRIPTED_TRAINER, "0 0 0")
    result = shell.run("local.sh", "--processes=3", "--port=5000", "--", *awkward_arguments)
    assert result.returncode == 0
    shared = ["train", *awkward_arguments, "--coordinator=127.0.0.1:5000", "--processes=3"]
    assert [
        (record["arguments"], record["environment"]["JAX_LOCAL_DEVICE_IDS"])
        for record in records(shell)
    ] == [([*shared, f"--process-id={number}"], str(number)) for number in range(3)]


@pytest.mark.parametrize(("plan", "status"), [("75 0", 75), ("wait 2", 2), ("75 9 wait", 9)])
def test_a_failure_stops_the_others_and_gives_the_status(shell, plan, status):
    use_trainer(shell, SCRIPTED_TRAINER, plan)
    result = shell.run("local.sh", f"--processes={len(plan.split())}", "--", "--config=mine.py")
    assert result.returncode == status


@pytest.mark.parametrize(
    ("send", "signal_number"),
    [(os.kill, signal.SIGTERM), (os.kill, signal.SIGHUP), (os.killpg, signal.SIGINT)],
)
def test_a_signal_reaches_every_process(shell, send, signal_number):
    use_trainer(shell, SCRIPTED_TRAINER, "wait wait")
    launcher = shell.start("local.sh", "--", "--config=mine.py")
    assert [launcher.stdout.readline() for _ in range(2)] == 2 * ["ready\n"]
    send(launcher.pid, signal_number)
    launcher.communicate(timeout=120)
    assert launcher.returncode == 75


def test_dry_run_prints_the_commands_and_starts_nothing(shell):
    use_trainer(shell, SCRIPTED_TRAINER, "0 0")
    result = shell.run("local.sh", "--dry-run", "--cpu-devices=2", "--", "--workdir=my run")
    first, second = (shlex.split(line) for line in result.stdout.splitlines())
    assert first[:4] == ["env", "JAX_PLATFORMS=cpu", "JAX_NUM_CPU_DEVICES=2", sys.executable]
    assert "--workdir=my run" in first
    assert second == [*first[:-1], "--process-id=1"]
    assert records(shell) == []


def test_a_missing_interpreter_is_named(shell):
    shell.environment["PYTHON"] = "python9"
    result = shell.run("local.sh", "--", "--config=mine.py")
    assert result.returncode == 2
    assert "Cannot find 'python9'" in result.stderr
