"""Times bier_jax beside pytorch-metric-learning on the same work, and prints the ratios.

    python -m benchmarks.speed --peer-python=PATH [--rows=NAME,...] [--cars=DIR] [--photos=DIR]

The sides take turns, so that each ratio comes from neighbouring runs. The peer's environment is
`benchmarks/peer/requirements.txt`. Where the peer has several ways, its fastest counts.
"""

import argparse
import concurrent.futures
import contextlib
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.rows import ROWS
from benchmarks.sides import Worker


def measure(row, args):
    """For each side, its first call (with any compilation) and then its timed calls."""
    sides = {"ours": row.ours, **row.others}
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(contextlib.closing(Worker(*job, args.peer_python)))
            for name, job in sides.items()
        }
        with concurrent.futures.ThreadPoolExecutor(len(sides) if args.warm_together else 1) as pool:
            first = dict(zip(workers, pool.map(Worker.__call__, workers.values()), strict=True))
        rounds = [
            {n: work() for n, work in workers.items()} for _ in range(args.repeats * row.repeats)
        ]
    return first, rounds or [first]


def describe(row, first, rounds):
    def median(name):
        return statistics.median(times[name]["seconds"] for times in rounds)

    def shown(name):
        seconds = median(name) / row.units
        return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"

    for name in [min(row.others, key=median)] if row.fastest_only else row.others:
        ratios = sorted(times[name]["seconds"] / times["ours"]["seconds"] for times in rounds)
        spread = f" ({ratios[0]:.2f}-{ratios[-1]:.2f})" if len(ratios) > 1 else ""
        firsts = " / ".join(f"{first[side]['seconds']:.1f}" for side in ("ours", name))
        peaks = " / ".join(f"{rounds[-1][side]['peak_gb']:.1f}" for side in ("ours", name))
        cells = (
            row.name,
            name,
            shown("ours"),
            shown(name),
            f"{statistics.median(ratios):.2f}{spread}",
        )
        scores = [rounds[-1][side].get("map@r") for side in ("ours", name)]
        scored = "" if None in scores else " / ".join(f"{100 * score:.1f}" for score in scores)
        yield f"| {' | '.join(cells)} | {firsts} | {peaks} | {scored} |"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--rows", default="scoring,losses,cpu_step", help=", ".join(ROWS))
    parser.add_argument("--cars", help="Cars-196, for the rows `head` and `whole_run`")
    parser.add_argument("--photos", help="a folder of JPEG photos, for the row `embed`")
    parser.add_argument("--steps", type=int, default=5000, help="the length of `whole_run`")
    parser.add_argument("--precision", default="auto", help="ours, in the row `embed`")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check the set-up")
    parser.add_argument("--warm-together", action="store_true", help="compile the sides at once")
    parser.add_argument("--out", help="a JSON lines file for every single timing")
    args = parser.parse_args()
    print("| work | against | ours | theirs | ratio (range) | first call, s | peak GB | MAP@R |")
    print("|---" * 8 + "|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for group in args.rows.split(","):
            for row in ROWS[group](args, Path(scratch)):
                first, rounds = measure(row, args)
                print(*describe(row, first, rounds), sep="\n", flush=True)
                if args.out:
                    with open(args.out, "a") as out:
                        print(
                            json.dumps({"row": row.name, "first": first, "rounds": rounds}),
                            file=out,
                        )


if __name__ == "__main__":
    main()
