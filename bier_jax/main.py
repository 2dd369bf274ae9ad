"""`bier COMMAND ...`, or `python -m bier_jax.main COMMAND ...`. The default command is `train`."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence

from bier_jax import __version__
from bier_jax.commands import (
    cache,
    compare,
    embed,
    evaluate,
    export,
    prepare,
    report,
    search,
    train,
)
from bier_jax.errors import UserError

COMMANDS = (train, evaluate, embed, search, export, report, compare, prepare, cache)
MISTAKE, STOPPED = 2, 75
_OUT_OF_MEMORY = (
    "The device is out of memory. Free it of other jobs; in training, lower train.batch_size, "
    "or set model.remat=true or data.store=disk."
)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bier", description="Image embeddings for retrieval.")
    parser.add_argument("--version", action="version", version=__version__)
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        command = choices.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=module.run, parser=command)
        module.add_arguments(command)
    if argv and argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version"):
        argv = ["train", *argv]
    changes = [word for word in argv if word.startswith("--config.")]
    args = parser.parse_args([word for word in argv if word not in changes or "=" not in word])
    if changes and "config" not in args:
        args.parser.error(f"unrecognized arguments: {' '.join(changes)}")
    args.changes = dict(word.removeprefix("--config.").split("=", 1) for word in changes)
    return args


def execute(argv: Sequence[str]) -> int:
    """Runs one command and returns its exit status."""
    args = parse(argv)
    try:
        args.run(args)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return MISTAKE
    except (RuntimeError, ValueError) as error:  # JAX raises either when a device is full.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        print(f"error: {_OUT_OF_MEMORY}", file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt as stop:
        print(f"{str(stop) or 'Stopped.'} Give the same command to go on.", file=sys.stderr)
        return STOPPED
    return 0


def main() -> None:
    log = logging.getLogger("bier_jax")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    status = execute(sys.argv[1:])
    if status:
        # A normal exit would wait for a compilation in progress, or for the other hosts.
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    main()
