"""The peer's losses and scoring, from pytorch-metric-learning."""

import torch
from pytorch_metric_learning import distances, losses, miners

from benchmarks.peer.network import DEVICE, ON_GPU

try:
    from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN, FaissKNN
except ImportError:  # Version 2 is the newest for PyTorch before 2.14.
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
    from pytorch_metric_learning.utils.inference import CustomKNN, FaissKNN


class Mined(torch.nn.Module):
    def __init__(self, loss, miner):
        super().__init__()
        self.loss, self.miner = loss, miner

    def forward(self, vectors, labels):
        return self.loss(vectors, labels, self.miner(vectors, labels))


def make_loss(name, classes, width=512, **options):
    cosine = distances.CosineSimilarity()
    makers = {
        "multi_similarity": lambda: losses.MultiSimilarityLoss(**options),
        "mined_multi_similarity": lambda: Mined(
            losses.MultiSimilarityLoss(**options), miners.MultiSimilarityMiner()
        ),
        "contrastive": lambda: losses.ContrastiveLoss(1, 0.5, distance=cosine),
        "triplet": lambda: losses.TripletMarginLoss(0.01, distance=cosine),
        "supervised_contrastive": lambda: losses.SupConLoss(**options),
        "proxy_anchor": lambda: losses.ProxyAnchorLoss(classes, width, **options),
        "normalized_softmax": lambda: losses.NormalizedSoftmaxLoss(classes, width, **options),
    }
    return makers[name]().to(DEVICE)


def make_scorer(search="own"):
    """Recall@1, MAP@R and R-precision, by the library's own neighbour search or by FAISS."""
    own = CustomKNN(distances.CosineSimilarity(), batch_size=4096 if ON_GPU else 1024)
    calculator = AccuracyCalculator(
        include=("precision_at_1", "mean_average_precision_at_r", "r_precision"),
        k="max_bin_count",
        device=DEVICE,
        knn_func=own if search == "own" else FaissKNN(),
    )

    def score(vectors, labels):
        found = calculator.get_accuracy(torch.nn.functional.normalize(vectors), labels)
        return {
            "recall@1": found["precision_at_1"],
            "map@r": found["mean_average_precision_at_r"],
            "r_precision": found["r_precision"],
        }

    return score
