import shlex

import pytest


def submit(shell, plan, *arguments):
    (shell.home / "plan").write_text("\n".join(plan.split()))
    return shell.run("slurm.sh", *arguments)


def lines(shell, name):
    return set((shell.home / name).read_text().splitlines())


def test_asks_for_one_process_per_gpu_and_a_signal(shell):
    options = "--nodes=2 --gpus-per-node=a100:4 --cpus-per-task=6 --save-seconds=90"
    submit(shell, "0", *options.split(), "--sbatch=--comment=my run", "--", "--config=mine.py")
    assert lines(shell, "sbatch_options") >= {
        "--nodes=2",
        "--gpus-per-node=a100:4",
        "--ntasks-per-node=4",
        "--signal=TERM@90",
        "--requeue",
        "--open-mode=append",
        "--comment=my run",
    }
    assert lines(shell, "srun_options") >= {"--cpus-per-task=6", "--kill-on-bad-exit=0"}


def test_arguments_arrive_unchanged(shell, awkward_arguments):
    assert submit(shell, "0", "--", *awkward_arguments).returncode == 0
    received = (shell.home / "arguments").read_text().split("\0")[:-1]
    assert received == ["-m", "bier_jax.main", "train", *awkward_arguments, "--distributed"]


@pytest.mark.parametrize(
    ("plan", "starts", "status"),
    [("0", 1, 0), ("75 75 0", 3, 0), ("2 0", 1, 2), ("75 1 0", 2, 1), ("75 75 75 0", 3, 75)],
)
def test_requeues_only_after_a_checkpointed_stop(shell, plan, starts, status):
    result = submit(shell, plan, "--max-requeues=2", "--", "--config=mine.py")
    assert (result.stdout.count("training on"), result.returncode) == (starts, status)


@pytest.mark.parametrize(
    ("plan", "starts", "status"), [("69 69 0", 3, 0), ("69 69 69 0", 3, 69), ("69 143 0", 3, 0)]
)
def test_a_network_fault_is_retried_a_few_times(shell, plan, starts, status):
    result = submit(shell, plan, "--max-restarts=2", "--", "--config=mine.py")
    assert (result.stdout.count("training on"), result.returncode) == (starts, status)


def test_dry_run_prints_the_command_and_submits_nothing(shell, awkward_arguments):
    shell.environment["PYTHON"] = "/my venv/python"
    words = shlex.split(shell.run("slurm.sh", "--dry-run", "--", *awkward_arguments).stdout)
    assert words[0] == "sbatch"
    assert words[words.index("/my venv/python") + 4 : -1] == awkward_arguments
    assert not (shell.home / "sbatch_options").exists()
