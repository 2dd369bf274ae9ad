"""Time for each image, and peak memory, as a folder of generated images grows.

    python benchmarks/data_scale.py --images 20000 200000

Each size is listed, checked, split and streamed once over in a process of its own, with an empty
cache. The images were just written, so they come from the operating system's file cache.
"""

import argparse
import io
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from bier_jax.data.batches import thread_count
from bier_jax.data.decode import Geometry
from bier_jax.data.sources import read_dataset
from bier_jax.data.splits import make_splits
from bier_jax.data.store import open_store

T = TypeVar("T")

IMAGES_PER_CLASS = 10
BATCH = 128


def generate(root: Path, count: int, side: int) -> None:
    rng = np.random.default_rng(0)
    for index in range(count):
        folder = root / f"{index // IMAGES_PER_CLASS:06d}"
        folder.mkdir(parents=True, exist_ok=True)
        blobs = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8))
        encoded = io.BytesIO()
        blobs.resize((side, side), Image.Resampling.BILINEAR).save(encoded, "JPEG")
        (folder / f"{index}.jpg").write_bytes(encoded.getvalue())


def measure(root: Path, size: int, mode: str) -> dict[str, float]:
    """Microseconds for each image in each stage, and the process's peak memory."""
    import grain  # noqa: F401  (so that the import is not timed as streaming)

    seconds = {}

    def timed(stage: str, work: Callable[[], T]) -> T:
        start = time.perf_counter()
        result = work()
        seconds[stage] = time.perf_counter() - start
        return result

    dataset = timed("list", lambda: read_dataset("folder", str(root)))
    records, geometry = dataset.records, Geometry(size)
    timed("open", lambda: open_store(records, geometry, mode=mode, device_bytes=0))
    store = timed("reopen", lambda: open_store(records, geometry, mode=mode, device_bytes=0))
    timed("split", lambda: make_splits(dataset, store.survey, validation_share=0.2, seed=0))
    order = np.random.default_rng(0).permutation(len(records))
    steps = -(-len(order) // BATCH)
    batches = store.stream(lambda step: order[step * BATCH : (step + 1) * BATCH], 0, steps)
    streamed = timed("stream", lambda: sum(map(len, batches)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    row = {f"{stage} µs": 1e6 * value / streamed for stage, value in seconds.items()}
    return row | {"peak MB": peak / (2**20 if sys.platform == "darwin" else 2**10)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--images", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--side", type=int, default=96, help="side of the generated JPEG files")
    parser.add_argument("--size", type=int, default=96, help="side after decoding")
    parser.add_argument("--mode", choices=["stream", "disk", "device"], default="stream")
    options = parser.parse_args()
    print(f"{options.mode} store, {options.side} to {options.size} px, {thread_count()} threads\n")
    for position, count in enumerate(options.images):
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch, "images")
            os.environ["BIER_CACHE"] = str(Path(scratch, "cache"))
            generate(root, count, options.side)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                row = process.submit(measure, root, options.size, options.mode).result()
        if position == 0:
            print("| images |", " | ".join(row), "|\n" + "|---" * (len(row) + 1) + "|")
        cells = " | ".join(f"{value:,.0f}" for value in row.values())
        print(f"| {count:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
