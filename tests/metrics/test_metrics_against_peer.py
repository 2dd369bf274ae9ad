"""Opt-in: BIER_PEER_PYTHON names a Python that has pytorch-metric-learning and FAISS.

BIER_PEER_EMBEDDINGS may name a labelled embeddings file to use in place of synthetic vectors.
"""

import json
import os
import subprocess

import numpy as np
import pytest

from bier_jax.metrics.embeddings import load_embeddings
from bier_jax.metrics.retrieval import retrieval_metrics

PEER_NAMES = {
    "recall@1": "precision_at_1",
    "map@r": "mean_average_precision_at_r",
    "r_precision": "r_precision",
    "map": "mean_average_precision",
}
PEER_PROGRAM = """
import json, sys, numpy, torch
from benchmarks.peer.models import AccuracyCalculator
data = numpy.load(sys.argv[1])
vectors = torch.nn.functional.normalize(torch.from_numpy(data["vectors"]))
calculator = AccuracyCalculator(include=sys.argv[2:], device=torch.device("cpu"))
print(json.dumps(calculator.get_accuracy(vectors, torch.from_numpy(data["labels"]))))
"""


def labelled_vectors():
    if path := os.environ.get("BIER_PEER_EMBEDDINGS"):
        file = load_embeddings(path)
        return file.vectors, np.unique(file.labels, return_inverse=True)[1]
    rng = np.random.default_rng(0)
    labels = rng.integers(400, size=2000)
    return rng.normal(size=(400, 64))[labels] + 1.5 * rng.normal(size=(2000, 64)), labels


@pytest.mark.skipif("BIER_PEER_PYTHON" not in os.environ, reason="BIER_PEER_PYTHON is not set")
def test_metrics_agree_with_pytorch_metric_learning(tmp_path):
    vectors, labels = labelled_vectors()
    np.savez(tmp_path / "input.npz", vectors=vectors.astype(np.float32), labels=labels)
    command = [os.environ["BIER_PEER_PYTHON"], "-c", PEER_PROGRAM, tmp_path / "input.npz"]
    peer = json.loads(subprocess.check_output([*command, *PEER_NAMES.values()]))
    ours = retrieval_metrics(vectors, labels)
    differences = {name: ours[name] - peer[theirs] for name, theirs in PEER_NAMES.items()}
    print("ours minus the peer's:", differences)
    assert differences == pytest.approx(dict.fromkeys(PEER_NAMES, 0), abs=1e-3)
