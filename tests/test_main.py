"""The command line's frame: options, exit statuses and what reaches the terminal."""

import os
import subprocess
import sys

import pytest
import requests

from bier_jax import UserError
from bier_jax.commands import cache
from bier_jax.config import with_changes
from bier_jax.main import execute, parse
from bier_jax.runs.variants import read_variants
from tests import tiny


def run_as_command(body, **options):
    script = (
        "import logging, warnings; from bier_jax import main, UserError\n"
        f"def run(args): {body}\n"
        "main.cache.run = run; main.main()"
    )
    command = [sys.executable, "-c", script, "cache"]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)


def answered(status):
    response = requests.Response()
    response.status_code = status
    return requests.HTTPError("refused", response=response)


class HttpError(Exception):
    """As gcsfs raises it."""

    code = 503


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("search --model=m --gallery=a.npz --gallery b.npz x", "--gallery"),
        ("evaluate --embeddings=a --embeddings=b", "--embeddings"),
        ("--config=c --processes=2 --processes=2", "--processes"),
        ("--config=c --config.seed=1 --config.seed=2", "--config.seed"),
        ("compare --config=c --seeds=3 --seeds=4", "--seeds"),
        ("compare --config=c --grid=seed=1 --grid=seed=2", "seed"),
        ("compare --config=c --grid=seed=1 --tune=seed=2", "seed"),
    ],
)
def test_a_repeated_option_is_refused(capsys, words, name):
    with pytest.raises(SystemExit, match="2"):
        parse(words.split())
    assert f"{name} is given twice" in capsys.readouterr().err


def test_options_for_different_keys_are_all_kept():
    words = "compare --config=c --config.a=x=1 --config.b= --tune=a=1 --tune=b=2 --json --json"
    args = parse(words.split())
    assert (args.changes, args.tune) == ({"a": "x=1", "b": ""}, ["a=1", "b=2"])


def test_tune_and_grid_take_lists():
    lists = ["model.pooling=[cls,avg],[cls]"]
    variants, tuning = read_variants(tiny.__file__, [], lists, lists)
    for points in (variants.values(), [{"model.pooling": v} for v in tuning["model.pooling"]]):
        poolings = [with_changes(tiny.get_config(), point).model.pooling for point in points]
        assert poolings == [("cls", "avg"), ("cls",)]
    with pytest.raises(UserError, match="brackets"):
        read_variants(tiny.__file__, [], [], ["model.pooling=[cls,avg"])
    with pytest.raises(UserError, match="twice"):
        read_variants(tiny.__file__, ["one seed=1 seed=2"], [], [])


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ConnectionResetError(104, "reset"), 69),
        (TimeoutError(), 69),
        (BrokenPipeError(32, "a socket's"), 69),
        (requests.ReadTimeout("slow"), 69),
        (answered(503), 69),
        (HttpError("busy"), 69),
        (ValueError("DEADLINE_EXCEEDED: in TensorStore"), 69),
        (answered(404), 2),
        (PermissionError(13, "denied"), 2),
        (UserError("UNAVAILABLE.jpg is missing"), 2),
        (ZeroDivisionError("a bug"), 1),
    ],
)
def test_the_status_says_whether_to_try_again(monkeypatch, capsys, error, status):
    def fail(args):
        raise error

    monkeypatch.setattr(cache, "run", fail)
    assert execute(["cache"]) == status
    message = capsys.readouterr().err
    assert str(error) in message
    assert ("Traceback" in message) == (status == 1)


@pytest.mark.parametrize("size", [1, 10**6])
def test_a_closed_standard_output_is_quiet(size):
    reader, writer = os.pipe()
    os.close(reader)
    result = run_as_command(f"print('x' * {size})", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, "")


def test_no_escape_code_reaches_standard_error():
    result = run_as_command(
        r"name = 'größe\x1b[2J.jpg'; logging.getLogger('bier_jax.data').info('%s', name); "
        "warnings.warn(name); raise UserError(name)"
    )
    assert "\x1b" not in result.stderr
    assert result.stderr.count("größe\\x1b[2J.jpg\n") == 3
