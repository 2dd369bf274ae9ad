"""Make or update a gallery, embedding only the images that are new or changed."""

import json
from argparse import ArgumentParser, Namespace

from bier_jax.commands import options, output


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser, required=False)
    parser.add_argument("--gallery", required=True, metavar="FILE.db")
    options.add_json(parser)
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, folders or manifests")


def run(args: Namespace) -> None:
    from bier_jax import api

    counts = api.index(args.paths, args.gallery, options.model_of(args))
    told = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
    output.say(json.dumps(counts) if args.json else output.plain(f"{args.gallery}: {told}."))
