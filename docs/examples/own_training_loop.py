"""The BIER loss on a Flax model of your own, in a training loop of your own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from bier_jax import core, retrieval_metrics

groups = core.derive_group_sizes(32, learners=3)
model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(sum(groups), use_bias=False)])
optimizer = optax.adam(1e-2)


def batch(key):
    """Stands in for your data: 16 new classes, told apart by 8 of 24 inputs."""
    class_key, noise_key = jax.random.split(key)
    labels = jnp.arange(64) // 4
    signal = jax.random.normal(class_key, (16, 8))[labels]
    return jnp.hstack([signal, 3 * jax.random.normal(noise_key, (64, 16))]), labels


@jax.jit
def step(params, moments, key):
    def loss(params, inputs, labels):
        outputs = model.apply(params, inputs)
        return core.boosted_loss(outputs, labels, group_sizes=groups, loss=core.multi_similarity())

    updates, moments = optimizer.update(jax.grad(loss)(params, *batch(key)), moments)
    return optax.apply_updates(params, updates), moments


inputs, labels = batch(jax.random.key(1000))
params = model.init(jax.random.key(0), inputs)
moments = optimizer.init(params)
for number in range(200):
    params, moments = step(params, moments, jax.random.key(number))
vectors = core.ensemble_embedding(model.apply(params, inputs), group_sizes=groups)
results = retrieval_metrics(vectors, labels)
print(results["recall@1"])
