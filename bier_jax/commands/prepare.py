"""Write a config's data as a TFDS ArrayRecord data set."""

from argparse import ArgumentParser, Namespace

from bier_jax.commands import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder")


def run(args: Namespace) -> None:
    from bier_jax import api

    api.prepare(options.config_of(args), args.out)
    print(f"Train on it with --config.data.root={args.out}")
