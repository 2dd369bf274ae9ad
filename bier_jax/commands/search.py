"""Find the nearest images in a gallery."""

from argparse import ArgumentParser, Namespace
from typing import Any

from bier_jax.commands import options, output
from bier_jax.errors import assignments


def add_arguments(parser: ArgumentParser) -> None:
    options.add_queries(parser)
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="COLUMN=VALUE",
        help="only matches with this label, or this value in a manifest's column",
    )
    parser.add_argument("--per-label", type=int, metavar="N", help="at most N matches of a label")
    options.add_rerank(parser)


def run(args: Namespace) -> None:
    from bier_jax import api

    where = assignments(args.where, "--where=", example="label=mug")
    gallery = options.gallery_of(args)

    def ask(vectors: Any) -> list[dict[str, Any]]:
        wanted = {"where": where, "per_label": args.per_label, "rerank": args.rerank}
        return [{"matches": found} for found in gallery.search_vectors(vectors, args.k, **wanted)]

    results = api.answer(gallery.embedder, args.images, ask, page=args.html, reranked=args.rerank)
    output.print_matches(results, args.json)
