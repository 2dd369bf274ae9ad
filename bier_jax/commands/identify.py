"""Say which of a gallery's labels each image has, or that it is unknown."""

import functools
from argparse import ArgumentParser, Namespace

from bier_jax.commands import options, output


def add_arguments(parser: ArgumentParser) -> None:
    options.add_queries(parser)
    parser.add_argument(
        "--false-accept",
        type=share,
        default=0.01,
        metavar="RATE",
        help="the share of unknown images that may get a label (default: 0.01)",
    )


def share(text: str) -> float:
    number = text.strip().replace(",", ".")
    return float(number[:-1]) / 100 if number.endswith("%") else float(number)


def run(args: Namespace) -> None:
    from bier_jax import api

    gallery = options.gallery_of(args)
    ask = functools.partial(gallery.identify_vectors, false_accept=args.false_accept, k=args.k)
    output.print_matches(api.answer(gallery.embedder, args.images, ask, page=args.html), args.json)
