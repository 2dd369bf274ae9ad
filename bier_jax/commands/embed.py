"""Write the vectors of images to a file."""

from argparse import ArgumentParser, Namespace

from bier_jax.commands import options, output


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--out", required=True, metavar="FILE.npz")
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="images, folders, a manifest or an .npz"
    )


def run(args: Namespace) -> None:
    from bier_jax import api

    done = api.embed(options.embedder_of(args), args.paths, args.out)
    output.say(
        f"{args.out}: {done['images']:,} vectors of width {done['width']}; "
        f"{done['broken']} broken image(s) skipped."
    )
