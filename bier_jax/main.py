"""`bier COMMAND ...`, or `python -m bier_jax.main COMMAND ...`. The default command is `train`."""

import argparse
import contextlib
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from bier_jax import __version__
from bier_jax.commands import (
    cache,
    cluster,
    compare,
    embed,
    evaluate,
    export,
    output,
    prepare,
    report,
    search,
    train,
)
from bier_jax.commands.parser import OncePerKey, Parser
from bier_jax.errors import Status, UserError, causes, may_pass
from bier_jax.training.stopping import STOP_SIGNALS

COMMANDS = (train, evaluate, embed, search, export, report, compare, prepare, cache)
_CHANGE = "--config."
_OUT_OF_MEMORY = (
    "The device is out of memory. Free it of other jobs; in training, lower train.batch_size, "
    "or set model.remat=true or data.store=disk."
)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="bier", description="Image embeddings for retrieval.")
    parser.add_argument("--version", action="version", version=__version__)
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        command = choices.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=module.run, parser=command)
        module.add_arguments(command)
        command.add_argument(
            _CHANGE,
            dest="changes",
            action=OncePerKey,
            const=_CHANGE,
            default=[],
            help=argparse.SUPPRESS,
        )
    if argv and argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version"):
        argv = ["train", *argv]
    args = parser.parse_args([_as_option(word) for word in argv])
    if args.changes and "config" not in args:
        args.parser.error(f"unrecognized arguments: {_CHANGE}{args.changes[0]}")
    args.changes = dict(change.partition("=")[::2] for change in args.changes)
    return args


def _as_option(word: str) -> str:
    """Makes every `--config.KEY=VALUE` the one option `--config.` with the value `KEY=VALUE`."""
    is_change = word.startswith(_CHANGE) and "=" in word
    return f"{_CHANGE}={word.removeprefix(_CHANGE)}" if is_change else word


def execute(argv: Sequence[str]) -> int:
    """Runs one command and returns its exit status."""
    try:
        args = parse(argv)
        with contextlib.redirect_stdout(output.StandardOutput()):
            args.run(args)
            sys.stdout.flush()
    except output.ReaderLeft:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt as stop:
        output.tell(f"{str(stop) or 'Stopped.'} Give the same command to go on.")
        return Status.STOPPED
    except Exception as error:
        return _explain(error)
    return Status.DONE


def _explain(error: Exception) -> Status:
    notes = getattr(error, "__notes__", ())
    message = "\n".join([f"error: {str(error) or type(error).__name__}", *notes])
    if may_pass(error):
        output.tell(f"{message}\nThis may pass: give the same command again.")
        return Status.UNAVAILABLE
    if isinstance(error, UserError | OSError):
        output.tell(message)
        return Status.MISTAKE
    if any("RESOURCE_EXHAUSTED" in str(cause) for cause in causes(error)):
        output.tell(f"error: {_OUT_OF_MEMORY}")
        return Status.MISTAKE
    output.tell("".join(traceback.format_exception(error)))
    return Status.CRASH


def main() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    logging.getLogger().addHandler(output.LogHandler())
    logging.getLogger("bier_jax").setLevel(logging.INFO)
    logging.captureWarnings(True)
    cluster.leave(execute(sys.argv[1:]))


if __name__ == "__main__":
    main()
