"""The real worker script runs, through `sh -c`, in two folders that stand for workers."""

import pathlib
import shlex

import pytest

POD = ["--name=pod", "--zone=zone-a", "--accelerator=v6e-16"]
TRAINER = ["--", "--config=mine.py", "--workdir=gs://bucket/run"]


class Cloud:
    def __init__(self, folder):
        self.folder = folder
        self.workers = [folder / "worker0", folder / "worker1"]
        for worker in self.workers:
            worker.mkdir(parents=True)
        self.write("calls", "")
        self.write("states", "")
        self.plan("0", "0")

    def write(self, name, words):
        (self.folder / name).write_text("".join(f"{word}\n" for word in words.split()))

    def plan(self, first_worker, second_worker):
        self.write("worker0/plan", first_worker)
        self.write("worker1/plan", second_worker)

    def starts(self):
        return [(worker / "starts").read_text().count("start") for worker in self.workers]

    def changes(self):
        calls = (self.folder / "calls").read_text().splitlines()
        prefixes = ("queued-resources create", "queued-resources delete")
        return [call.split()[1] for call in calls if call.startswith(prefixes)]


@pytest.fixture
def cloud(shell, tmp_path):
    shell.environment["CLOUD"] = str(tmp_path / "cloud")
    sleep = pathlib.Path(shell.environment["PATH"]) / "sleep"
    sleep.unlink()
    sleep.write_text("#!/bin/sh\n")
    sleep.chmod(0o755)
    return Cloud(tmp_path / "cloud")


def test_a_run_reaches_every_worker_unchanged(shell, cloud, awkward_arguments):
    (shell.home / "it's: mine.py").write_text("# my own config\n")
    trainer = ["--config", "it's: mine.py", "--workdir", "gs://b/r", *awkward_arguments]
    result = shell.run("tpu_pod.sh", "run", *POD, "--delete-when-done", "--", *trainer)
    assert result.returncode == 0, result.stderr
    assert result.stdout == "training on worker0\n"
    assert cloud.changes() == ["create", "delete"]
    for worker in cloud.workers:
        received = (worker / "arguments").read_text().split("\0")[:-1]
        assert received[5:] == ["--workdir=gs://b/r", *awkward_arguments, "--distributed"]
        assert (worker / "config_seen").read_text() == "# my own config\n"
        assert "./source[gcs] jax[tpu]" in (worker / "installed").read_text()


def test_a_preempted_pod_is_replaced_without_counting_as_a_crash(shell, cloud):
    cloud.plan("137 0", "137 0")
    cloud.write("event", "SUSPENDING SUSPENDING SUSPENDING SUSPENDED")
    result = shell.run("tpu_pod.sh", "run", *POD, "--spot", "--max-restarts=0", *TRAINER)
    assert result.returncode == 0, result.stderr
    assert cloud.changes() == ["create", "delete", "create"]
    assert cloud.starts() == [2, 2]


def test_a_pod_deleted_by_its_owner_stays_deleted(shell, cloud):
    cloud.write("event", "")
    result = shell.run("tpu_pod.sh", "run", *POD, *TRAINER)
    assert result.returncode == 1
    assert "pod was deleted" in result.stderr
    assert cloud.changes() == ["create"]


def test_dropped_connections_start_no_second_trainer(shell, cloud):
    shell.environment["SSH_REPEATS"] = "2"
    cloud.write("event", "ACTIVE")
    assert shell.run("tpu_pod.sh", "run", *POD, *TRAINER).returncode == 0
    assert cloud.starts() == [1, 1]


@pytest.mark.parametrize(
    ("first_worker", "second_worker", "starts", "status"),
    [
        pytest.param("134 0", "2 0", 1, 2, id="a mistake is not retried"),
        pytest.param("75 0 0", "75 1 0", 3, 0, id="only the crash counts"),
        pytest.param("69 0", "69 0", 2, 0, id="a network fault is retried"),
        pytest.param("1 1 0", "1 1 0", 2, 1, id="restarts run out"),
    ],
)
def test_restarts(shell, cloud, first_worker, second_worker, starts, status):
    cloud.plan(first_worker, second_worker)
    result = shell.run("tpu_pod.sh", "run", *POD, "--max-restarts=1", *TRAINER)
    assert (result.returncode, cloud.starts()) == (status, [starts, starts])
    assert "training on worker1" in result.stderr
    assert cloud.changes() == ["create"]


def test_a_busy_pod_refuses_a_second_run_and_stop_ends_the_first(shell, cloud):
    cloud.plan("wait", "wait")
    first = shell.start("tpu_pod.sh", "run", *POD, *TRAINER)
    try:
        assert first.stdout.readline() == "training on worker0\n"
        second = shell.run("tpu_pod.sh", "run", *POD, *TRAINER)
    finally:
        stop = shell.run("tpu_pod.sh", "stop", *POD)
    first.communicate(timeout=120)
    assert (first.returncode, second.returncode, stop.returncode) == (75, 2, 0)
    assert "already training" in second.stderr
    assert cloud.starts() == [1, 1]
    assert shell.run("tpu_pod.sh", "logs", *POD, "--worker=1").stdout == "training on worker1\n"


@pytest.mark.parametrize("command", [["run", *POD, *TRAINER], ["create", *POD]])
@pytest.mark.parametrize("lack", ["key in agent", "agent", ".ssh/google_compute_engine"])
def test_no_pod_is_made_without_gclouds_key_in_the_agent(shell, cloud, command, lack):
    (shell.home / "agent").write_text("256 SHA256:other a (ED25519)\n")
    (shell.home / lack).unlink(missing_ok=True)
    result = shell.run("tpu_pod.sh", *command)
    assert (result.returncode, cloud.changes()) == (2, [])
    assert ("ssh-add" if "agent" in lack else "ssh-keygen") in result.stderr


def test_a_failed_install_starts_no_trainer(shell, cloud):
    cloud.write("worker1/no_network", "")
    assert shell.run("tpu_pod.sh", "run", *POD, "--max-restarts=0", *TRAINER).returncode == 1
    assert not (cloud.workers[0] / "starts").exists()


def test_a_failed_request_shows_its_reason(shell, cloud):
    cloud.write("states", "PROVISIONING FAILED")
    result = shell.run("tpu_pod.sh", "create", *POD)
    assert result.returncode == 1
    assert "no quota" in result.stderr


def test_dry_run_prints_the_commands_and_calls_nothing(shell, cloud):
    options = ["--dry-run", "--spot", "--project=mine", "--create=--labels=a=b"]
    result = shell.run("tpu_pod.sh", "run", *POD, *options, *TRAINER)
    commands = [shlex.split(line) for line in result.stdout.splitlines()]
    assert result.returncode == 0
    assert " ".join(commands[2]) == (
        "gcloud compute tpus queued-resources create pod --node-id=pod --accelerator-type=v6e-16 "
        "--runtime-version=v2-alpha-tpuv6e --spot --labels=a=b --zone=zone-a --project=mine --quiet"
    )
    assert [command[4] for command in commands[3:]] == ["scp"] + 5 * ["ssh"]
    assert (cloud.folder / "calls").read_text() == ""


def test_a_recipe_stays_with_its_config(shell):
    trainer = ["--", "--config", "mine.py:a-bier", "--workdir=gs://bucket/run"]
    result = shell.run("tpu_pod.sh", "run", *POD, "--dry-run", *trainer)
    assert "cp -- mine.py " in result.stdout
    assert "--config=../bier_config.py:a-bier " in result.stdout
