"""`bier COMMAND ...`, or `python -m bier_jax.main COMMAND ...`. The default command is `train`."""

import argparse
import io
import logging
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
    identify,
    index,
    output,
    prepare,
    report,
    search,
    serve,
    train,
)
from bier_jax.commands.parser import Parser
from bier_jax.errors import Status, UserError, assignments, causes, may_pass
from bier_jax.training.stopping import STOP_SIGNALS

COMMANDS = (
    train,
    index,
    search,
    identify,
    serve,
    evaluate,
    embed,
    export,
    report,
    compare,
    prepare,
    cache,
)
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
    if argv and argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version"):
        argv = ["train", *argv]
    changes = [word for word in argv if word.startswith(_CHANGE) and "=" in word]
    args = parser.parse_args([word for word in argv if word not in changes])
    if changes and "config" not in args:
        args.parser.error(f"unrecognized arguments: {changes[0]}")
    args.changes = assignments((word.removeprefix(_CHANGE) for word in changes), _CHANGE)
    return args


def execute(argv: Sequence[str]) -> int:
    """Runs one command and returns its exit status."""
    try:
        args = parse(argv)
        args.run(args)
    except KeyboardInterrupt as stop:
        resumes = argv[0] in ("train", "compare", "index", "embed") or argv[0].startswith("-")
        output.tell(f"{str(stop) or 'Stopped.'}{' Give the same command to go on.' * resumes}")
        return Status.STOPPED
    except Exception as error:
        return _explain(error)
    return Status.DONE


def _explain(error: Exception) -> Status:
    notes = getattr(error, "__notes__", ())
    lines = [f"error: {str(error) or type(error).__name__}", *notes]
    if may_pass(error):
        output.tell(*lines, "This may pass: give the same command again.")
        return Status.UNAVAILABLE
    if isinstance(error, UserError | OSError):
        output.tell(*lines)
        return Status.MISTAKE
    if any("RESOURCE_EXHAUSTED" in str(cause) for cause in causes(error)):
        output.tell(f"error: {_OUT_OF_MEMORY}")
        return Status.MISTAKE
    output.tell(*"".join(traceback.format_exception(error)).rstrip().split("\n"))
    return Status.CRASH


def main() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may have letters that it lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger().addHandler(output.LogHandler())
    logging.getLogger("bier_jax").setLevel(logging.INFO)
    logging.captureWarnings(True)
    cluster.leave(execute(sys.argv[1:]))


if __name__ == "__main__":
    main()
