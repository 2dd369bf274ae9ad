"""Compare variants of a config: tuned alike on validation classes, over several seeds."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from bier_jax.commands import options, output


def add_arguments(parser: ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument(
        "--variant",
        metavar="'NAME KEY=VALUE ...'",
        help="a named variant; the first is the reference. By default, the file's get_variants()",
        action="append",
        default=[],
    )
    for option, meaning in (
        ("--grid", "a variant for each value"),
        ("--tune", "values that each variant tries on validation"),
    ):
        parser.add_argument(
            option,
            metavar="KEY=A,B",
            action="append",
            default=[],
            help=f"{meaning}; a list goes in brackets, as in KEY=[A,B],[A]",
        )
    parser.add_argument("--seeds", type=int, default=3, help="how many seeds (default: 3)")
    parser.add_argument(
        "--folds",
        type=int,
        default=1,
        help="how many draws of validation classes a tuning trial is averaged over (default: 1)",
    )
    parser.add_argument(
        "--validation-only", action="store_true", help="leave the test classes unscored"
    )
    parser.add_argument("--workdir", metavar="DIR", help="runs/compare-CONFIG by default")
    options.add_json(parser)


def run(args: Namespace) -> None:
    from bier_jax import api
    from bier_jax.runs.variants import read_variants

    base = options.config_of(args)
    variants, tuning = read_variants(args.config, args.variant, args.grid, args.tune)
    rows = api.compare(
        base,
        variants,
        options.workdir_of(args, "compare-"),
        tuning=tuning,
        seeds=args.seeds,
        folds=args.folds,
        score_test=not args.validation_only,
    )
    if args.json:
        output.say(json.dumps(rows))
    else:
        print_rows(rows)


def print_rows(rows: list[dict[str, Any]]) -> None:
    metrics = ("Recall@1", "MAP@R", "diff. Recall@1", "diff. MAP@R")
    header = ("variant", *metrics, "learners", "corr.", "tuned")
    output.say(output.table([header, *map(_cells, rows)]))


def _cells(row: dict[str, Any]) -> list[str]:
    def percent(estimate: dict[str, Any] | None, sign: str = "") -> str:
        if estimate is None:
            return ""
        spread = "" if estimate["interval"] is None else f" ± {100 * estimate['interval']:.2f}"
        return f"{100 * estimate['mean']:{sign}.2f}{spread}"

    correlation = row["learner_correlation"]
    return [
        row["name"],
        *(percent(row[key]) for key in ("recall@1", "map@r")),
        *(percent(row["difference"].get(key), "+") for key in ("recall@1", "map@r")),
        " ".join(f"{100 * recall:.1f}" for recall in row["learner_recall@1"]),
        "" if correlation is None else f"{correlation:.3f}",
        " ".join(f"{key.rpartition('.')[2]}={value}" for key, value in row["tuned"].items()),
    ]
