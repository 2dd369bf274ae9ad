"""Show where the caches are and how large they are, or clear them."""

from argparse import ArgumentParser, Namespace

from bier_jax.commands import output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete all but downloads")


def run(args: Namespace) -> None:
    from bier_jax import files

    if args.clear:
        files.clear_caches()
    rows = [[str(at), f"{size / 1e6:,.1f} MB"] for at, size in files.cache_sizes().items()]
    output.say(output.table(rows))
