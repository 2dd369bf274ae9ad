"""Serve a gallery's page and HTTP interface."""

from argparse import ArgumentParser, Namespace

from bier_jax.commands import options, output


def add_arguments(parser: ArgumentParser) -> None:
    options.add_gallery(parser)
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="any but loopback needs a token in the variable BIER_TOKEN (default: 127.0.0.1)",
    )
    parser.add_argument("--port", type=int, default=8000, help="0 is any free one (default: 8000)")


def run(args: Namespace) -> None:
    from bier_jax import api

    api.serve(
        args.gallery, options.model_of(args), host=args.host, port=args.port, on_ready=output.say
    )
