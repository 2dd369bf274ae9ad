"""Options that several commands share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bier_jax.embedder import Embedder
    from bier_jax.gallery.model_choice import ModelChoice
    from bier_jax.gallery.snapshot import Gallery


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config", required=True, metavar="FILE[:RECIPE]", help="such as configs/folder.py"
    )
    parser.epilog = "Any setting can be changed with --config.KEY=VALUE: --config.train.steps=100."


def config_of(args: Namespace) -> Any:
    from bier_jax.config_file import load_config

    config = load_config(args.config, args.changes)  # Its mistakes need not wait for JAX.
    from bier_jax import mesh

    mesh.prepare_process()
    return config


def workdir_of(args: Namespace, prefix: str = "") -> str | Path:
    return args.workdir or Path("runs", prefix + Path(args.config.replace(".py:", "-")).stem)


def add_model(parser: ArgumentParser, alternatives: Any = None, *, required: bool = True) -> None:
    (alternatives or parser).add_argument(
        "--model",
        required=required and alternatives is None,
        metavar="DIR",
        help="a run folder, a model/ folder, or a backbone such as facebook/dinov2-small"
        + "; a .db gallery remembers its own" * (not required),
    )
    parser.add_argument("--learners", type=int, metavar="N", help="keep only the first N learners")
    parser.add_argument(
        "--precision",
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="auto is bfloat16 on an accelerator that has it, and otherwise float32",
    )
    parser.add_argument(
        "--register", metavar="FILE", help="the config file that registers the model's backbone"
    )


def model_of(args: Namespace) -> "ModelChoice":
    from bier_jax.gallery.model_choice import ModelChoice

    def load(source: str, learners: int | None) -> "Embedder":
        from bier_jax import api, mesh

        mesh.prepare_process()
        if args.register:
            from bier_jax.config_file import run_config_file

            run_config_file(args.register)
        return api.load(source, learners=learners, precision=args.precision)

    return ModelChoice(load, args.model, args.learners)


def embedder_of(args: Namespace) -> "Embedder":
    return model_of(args).load(args.model, args.learners)


def add_gallery(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--gallery",
        required=True,
        metavar="FILE",
        help="a .db from `bier index`, or with --model an .npz from `bier embed`",
    )
    add_model(parser, required=False)


def gallery_of(args: Namespace) -> "Gallery":
    from bier_jax import api

    return api.open_gallery(args.gallery, model_of(args))


def add_queries(parser: ArgumentParser) -> None:
    add_gallery(parser)
    parser.add_argument("--k", type=int, default=5, help="how many neighbours (default: 5)")
    add_json(parser)
    parser.add_argument("--html", metavar="FILE.html", help="also write a page of pictures")
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="images, folders or manifests")


def add_rerank(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--rerank", action="store_true", help="expand each query with its nearest neighbours"
    )


def add_json(parser: Any) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
