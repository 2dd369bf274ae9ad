"""Write a model as ONNX or StableHLO, and check the file against the model."""

from argparse import ArgumentParser, Namespace

from bier_jax.commands import options, output


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--format", choices=("onnx", "stablehlo"), default="onnx")
    parser.add_argument("--out", required=True, metavar="FILE")


def run(args: Namespace) -> None:
    embedder = options.embedder_of(args)
    embedder.export(args.out, args.format)
    like = embedder.model.extractor.inputs(1)
    sides = ", ".join(map(str, like.shape[1:]))
    output.say(f"{args.out}: {like.dtype} (batch, {sides}) to float32 (batch, {embedder.width}).")
