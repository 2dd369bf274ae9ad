"""Find the nearest images in a gallery."""

import json
from argparse import ArgumentParser, Namespace

from bier_jax.commands import options, output


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--gallery", required=True, metavar="FILE.npz", help="from `bier embed`")
    parser.add_argument("--k", type=int, default=5, help="how many neighbours (default: 5)")
    options.add_json(parser)
    parser.add_argument("--html", metavar="FILE.html", help="also write a page of pictures")
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="images or folders")


def run(args: Namespace) -> None:
    from bier_jax import api

    results = api.search(options.embedder_of(args), args.gallery, args.images, args.k, args.html)
    for result in results:
        if args.json:
            output.say(json.dumps(result))
            continue
        output.say(output.plain(result["query"]))
        for rank, match in enumerate(result["matches"], start=1):
            output.say(f"{rank:4}  {match['score']:7.4f}  {output.plain(match['path'])}")
