"""Memory and communication of the training step on many devices, read from compiled programs.

    python -m benchmarks.scaling

Nothing runs: the devices are simulated, and the step is only compiled, in float32 and with the
plain convolutions that a TPU gets.
"""

import collections
import math
import re
from unittest import mock

import jax
import numpy as np

from benchmarks.jobs import step_program
from bier_jax.training.sources import Batch

CASES = [
    (8, 1024, {}),
    (8, 8192, {"model.remat": True}),
    (64, 8192, {}),
    (256, 8192, {}),
    (256, 8192, {"train.shard_parameters": True}),
]
COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def communicated(program):
    """For each kind of collective, the bytes of its results on one device."""
    totals = collections.Counter()
    for shapes, kind in COLLECTIVE.findall(program):
        for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shapes):
            totals[kind] += (
                int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
            )
    return totals


def compile_step(devices, batch_size, changes):
    trainer, initial_state, constants = step_program(
        {"train.batch_size": batch_size, **changes}, devices
    )
    state = jax.eval_shape(initial_state)
    pixels = jax.ShapeDtypeStruct((batch_size, 256, 256, 3), np.uint8)
    batch = Batch(pixels, None, jax.ShapeDtypeStruct((batch_size,), np.int32))
    with mock.patch("jax.default_backend", return_value="tpu"):
        traced = trainer.jit(state, batch).trace(state, constants, batch)
    return traced.lower().compile()


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(case[0] for case in CASES))
    print("| devices | batch | option | arguments, GB | scratch, GB | TFLOP | communicated, MB |")
    print("|---" * 7 + "|")
    for devices, batch_size, changes in CASES:
        compiled = compile_step(devices, batch_size, changes)
        memory = compiled.memory_analysis()
        traffic = ", ".join(
            f"{kind} {size / 1e6:.0f}" for kind, size in communicated(compiled.as_text()).items()
        )
        print(
            f"| {devices} | {batch_size:,} | {' '.join(f'`{key}`' for key in changes)} "
            f"| {memory.argument_size_in_bytes / 1e9:.2f} | {memory.temp_size_in_bytes / 1e9:.1f} "
            f"| {compiled.cost_analysis()['flops'] / 1e12:.2f} | {traffic} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
