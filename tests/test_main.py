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
        ("compare --config=c --seeds=3 --seeds=4", "--seeds"),
    ],
)
def test_a_repeated_option_is_refused(capsys, words, name):
    with pytest.raises(SystemExit, match="2"):
        parse(words.split())
    assert f"{name} is given twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        "--config.seed=1 --config.seed=2",
        "--grid=seed=1 --grid=seed=2",
        "--grid=seed=1 --tune=seed=2",
    ],
)
def test_a_repeated_key_is_refused(bier, words):
    message = bier("compare", f"--config={tiny.__file__}", *words.split(), status=2)
    assert "seed is given twice" in message


def test_options_for_different_keys_are_all_kept():
    words = "compare --config=c --config.a=x=1 --config.b= --tune=a=1 --tune=b=2 --json --json"
    args = parse(words.split())
    assert (args.changes, args.tune) == ({"a": "x=1", "b": ""}, ["a=1", "b=2"])


def test_tune_and_grid_take_lists():
    lists = ["model.pooling=[cls,avg],[cls]"]
    variants, _ = read_variants(tiny.__file__, [], lists, [])
    _, tuning = read_variants(tiny.__file__, [], [], lists)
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
    result = run_as_command(f"main.output.say('x' * {size}); main.output.say('y')", stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, "")


def test_no_escape_code_or_line_break_in_a_name_reaches_standard_error():
    result = run_as_command(
        r"name = 'größe\x1b[2J.jpg'; warnings.warn(name); name = 'a\n' + name; "
        "logging.getLogger('bier_jax.data').info('%s', name); raise UserError(name)"
    )
    assert "\x1b" not in result.stderr
    assert result.stderr.count("größe\\x1b[2J.jpg\n") == 3
    assert result.stderr.count("a\\ngröße") == 2


def test_a_letter_that_the_terminal_lacks_is_escaped():
    options = {"stdout": subprocess.PIPE, "env": os.environ | {"PYTHONIOENCODING": "ascii"}}
    assert run_as_command(r"main.output.say('cr\xe8me')", **options).stdout == "cr\\xe8me\n"


def test_a_failed_command_leaves_no_temporary_cache(tmp_path):
    (tmp_path / "file").touch()
    folders = {"BIER_CACHE": str(tmp_path / "file"), "TMPDIR": str(tmp_path)}
    body = "from bier_jax import files; raise UserError(files.cache_dir('pixels'))"
    result = run_as_command(body, env=os.environ | folders)
    assert (result.returncode, f"error: {tmp_path}/bier_jax-" in result.stderr) == (2, True)
    assert os.listdir(tmp_path) == ["file"]
