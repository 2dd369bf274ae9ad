import pathlib
import re
import shutil
import subprocess
import sysconfig

import pytest

ROOT = pathlib.Path(__file__).parents[2]
LAUNCHERS = ["local.sh", "slurm.sh", "tpu_pod.sh"]


def test_shellcheck_passes():
    shellcheck = pathlib.Path(sysconfig.get_path("scripts")) / "shellcheck"
    scripts = [*ROOT.glob("launch/*.sh"), *ROOT.glob("tests/launch/stand_ins/*")]
    result = subprocess.run([shellcheck, *scripts], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("client", ["gcloud", "sbatch", "srun", "scontrol", "uv", "ssh-add"])
def test_only_stand_ins_can_be_reached(shell, client):
    found = pathlib.Path(shutil.which(client, path=shell.environment["PATH"]))
    assert found.read_bytes() == (ROOT / "tests/launch/stand_ins" / client).read_bytes()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_help_names_every_option(shell, launcher):
    source = (ROOT / "launch" / launcher).read_text()
    options = re.findall(r"^    (--[a-z-]+)(?:=\*)?\)", source, re.MULTILINE)
    result = shell.run(launcher, "--help")
    assert result.returncode == 0
    assert "--dry-run" in options
    assert [option for option in options if f"\n  {option}" not in result.stdout] == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("local.sh", "after '--'"),
        ("local.sh --config=mine.py", "Unknown option '--config=mine.py'"),
        ("local.sh --processes=0 -- x", "--processes needs a whole number"),
        ("local.sh --cpu-devices=two -- x", "--cpu-devices needs a whole number"),
        ("local.sh --port=1 --port=2 -- x", "--port is given twice"),
        ("slurm.sh --sbatch=-a --sbatch=-b -- --workdir=a --workdir b", "--workdir is given twice"),
        ("tpu_pod.sh delete --name=a --name=b --zone=z", "--name is given twice"),
        ("slurm.sh", "after '--'"),
        ("slurm.sh --gpus-per-node=a100 -- x", "--gpus-per-node needs a whole number"),
        ("slurm.sh --sbatch=gpu -- x", "one whole option"),
        ("tpu_pod.sh", "Give a command"),
        ("tpu_pod.sh stop delete", "one command"),
        ("tpu_pod.sh delete --zone=z", "--name"),
        ("tpu_pod.sh delete --name=pod", "--zone"),
        ("tpu_pod.sh delete --name=pod --zone=z -- x", "Only 'run'"),
        ("tpu_pod.sh create --name=pod --zone=z", "--accelerator"),
        ("tpu_pod.sh create --name=pod --zone=z --accelerator=v9-8", "--runtime"),
        ("tpu_pod.sh run --name=pod --zone=z --accelerator=v4-8", "--config"),
        ("tpu_pod.sh run --name=pod --zone=z --accelerator=v4-8 -- --config", "--config"),
        ("tpu_pod.sh run --name=pod --zone=z --accelerator=v4-8 -- --config=no.py", "'no.py'"),
        ("tpu_pod.sh run --name=pod --zone=z --accelerator=v4-8 -- --config=mine.py", "--workdir"),
    ],
)
def test_a_mistake_is_refused_in_one_line(shell, command, message):
    result = shell.run(*command.split())
    assert result.returncode == 2
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
