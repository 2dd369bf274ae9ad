"""The BIER loss on a Flax model of your own, in a training loop of your own, with a memory."""

import flax.linen as nn
import jax
import numpy as np
import optax

from bier_jax import BalancedSampler, core, retrieval_metrics

groups = core.derive_group_sizes(32, learners=3)
model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(sum(groups), use_bias=False)])
optimizer = optax.adam(1e-2)


def data(classes, seed):
    """Stands in for your data: classes of 4, told apart by 8 of 24 inputs."""
    random = np.random.default_rng(seed)
    labels = np.arange(4 * classes) // 4
    signal = random.normal(size=(classes, 8))[labels]
    return np.hstack([signal, random.normal(0, 3, (len(labels), 16))]), labels


@jax.jit
def step(params, moments, memory, batch):
    inputs, labels, ids = batch

    def loss(params):
        outputs = model.apply(params, inputs)
        value = core.boosted_loss(
            outputs,
            labels,
            group_sizes=groups,
            loss=core.multi_similarity(),
            references=memory,  # Leave out this and `ids` for pairs within the batch alone.
            ids=ids,
        )
        return value, core.remember(memory, outputs, labels, ids=ids)

    gradients, memory = jax.grad(loss, has_aux=True)(params)
    updates, moments = optimizer.update(gradients, moments)
    return optax.apply_updates(params, updates), moments, memory


inputs, labels = data(classes=500, seed=0)
sampler = BalancedSampler(labels, batch_size=64, per_class=4)
params = model.init(jax.random.key(0), inputs[:1])
moments, memory = optimizer.init(params), core.empty_memory(128, sum(groups))
for ids in map(sampler, range(200)):
    params, moments, memory = step(params, moments, memory, (inputs[ids], labels[ids], ids))

inputs, labels = data(classes=16, seed=1)
vectors = core.ensemble_embedding(model.apply(params, inputs), group_sizes=groups)
results = retrieval_metrics(vectors, labels)
print(results["recall@1"])
