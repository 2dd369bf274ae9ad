"""Score a model on labelled images, or score an embeddings file."""

from argparse import ArgumentParser, Namespace

from bier_jax.commands import options, output


def whole_numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--embeddings", metavar="FILE.npz", help="vectors from any library")
    options.add_model(parser, source)
    parser.add_argument("--gallery", metavar="FILE.npz", help="what --embeddings are searched in")
    parser.add_argument(
        "--data", metavar="PATH", help="class folders or a manifest; by default the run's test set"
    )
    parser.add_argument("--k", type=whole_numbers, metavar="K,K", help="the K of Recall@K")
    parser.add_argument("--nmi", action="store_true", help="also cluster, and give the NMI")
    options.add_rerank(parser)
    options.add_json(parser)


def run(args: Namespace) -> None:
    from bier_jax import api

    if (args.model and args.gallery) or (args.embeddings and args.data):
        args.parser.error("--data goes with --model, and --gallery with --embeddings")
    wanted = {"nmi": args.nmi, "rerank": args.rerank, "identify": True}
    wanted |= {"ks": args.k} if args.k else {}
    if args.model:
        results = api.evaluate_model(options.embedder_of(args), args.model, args.data, **wanted)
    else:
        results = api.evaluate_embeddings(
            args.embeddings, args.gallery, learners=args.learners, **wanted
        )
    output.print_results(results, args.json)
