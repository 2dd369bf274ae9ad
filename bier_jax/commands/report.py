"""Write a run's HTML report."""

from argparse import ArgumentParser, Namespace

from bier_jax.commands import output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the run folder")


def run(args: Namespace) -> None:
    from bier_jax import api

    output.say(api.report(args.folder))
