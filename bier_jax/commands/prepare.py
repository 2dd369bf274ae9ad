"""Write a config's data as a TFDS ArrayRecord data set, or as its backbone's features."""

from argparse import ArgumentParser, Namespace

from bier_jax.commands import options, output


def add_arguments(parser: ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="a new folder, or FILE.npz for features"
    )


def run(args: Namespace) -> None:
    from bier_jax import api

    api.prepare(options.config_of(args), args.out)
    output.say(f"Train on it with --config.data.root={args.out}")
