"""BIER's initialisation: a diversity loss minimised over `W` alone, on fixed features."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from bier_jax import core
from bier_jax.core.whitening import Start, map_features
from bier_jax.training.corpus import Part
from bier_jax.training.objective import diversity_loss

_BATCH_SIZE, _SAMPLE = 256, 20_000
# The regressors' similarity is quartic in their weights, so their penalty must be far stiffer.
_LAMBDA_W = {"activation": 1e2, "adversarial": 1e5}


def decorrelate(
    part: Part,
    start: Start,
    *,
    loss: str,
    group_sizes: Sequence[int],
    steps: int,
    sgd: bool,
    seed: int,
) -> Start:
    """The start with its kernel after `steps` of SGD with momentum, or of Adam.

    Keep `steps` small: run to convergence, the activation loss moves `W` into the features'
    weakest directions, where the learners correlate again.
    """
    lambda_w, kernel = _LAMBDA_W[loss], start.kernel
    # SGD's rate follows the penalty's curvature, which is 8 lambda_w over the number of columns.
    optimizer = optax.sgd(0.02 * kernel.shape[1] / lambda_w, 0.9) if sgd else optax.adam(1e-3)

    @jax.jit
    def run(kernel: Array, inputs: Array, key: Array) -> Array:
        regressor_key, batch_key = jax.random.split(key)
        head: dict[str, Any] = {"kernel": kernel}
        if loss == "adversarial":
            head["regressors"] = core.init_regressors(regressor_key, group_sizes=group_sizes)

        def step(number: Array, state: Any) -> Any:
            head, moments = state
            step_key = jax.random.fold_in(batch_key, number)
            batch = inputs[jax.random.randint(step_key, (_BATCH_SIZE,), 0, len(inputs))]
            slope = jax.grad(diversity_loss, argnums=1)(loss, head, batch, group_sizes, lambda_w)
            updates, moments = optimizer.update(slope, moments)
            return optax.apply_updates(head, updates), moments

        return jax.lax.fori_loop(0, steps, step, (head, optimizer.init(head)))[0]["kernel"]

    sample = np.random.default_rng(seed).permutation(len(part.rows))[:_SAMPLE]
    inputs = map_features(part.features[sample], start.mean, start.projection)
    return start._replace(kernel=np.asarray(run(kernel, inputs, jax.random.key(seed))))
