"""Options that several commands share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bier_jax.embedder import Embedder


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


def add_model(parser: ArgumentParser, alternatives: Any = None) -> None:
    (alternatives or parser).add_argument(
        "--model",
        required=alternatives is None,
        metavar="DIR",
        help="a run folder, a model/ folder, or a backbone such as facebook/dinov2-small",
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


def embedder_of(args: Namespace) -> "Embedder":
    from bier_jax import api, mesh

    mesh.prepare_process()
    if args.register:
        from bier_jax.config_file import run_config_file

        run_config_file(args.register)
    return api.load(args.model, learners=args.learners, precision=args.precision)


def add_json(parser: Any) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
