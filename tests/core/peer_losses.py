"""Run by the peer's Python: pytorch-metric-learning's values and gradients, in float64.

python peer_losses.py INPUT.npz OUTPUT.npz
"""

import sys

import numpy as np
import torch
from pytorch_metric_learning import distances, losses, reducers

given = {name: torch.from_numpy(array) for name, array in np.load(sys.argv[1]).items()}
x, labels = given["x"].requires_grad_(), given["labels"]
past, past_labels = given["past"], given["past_labels"]
classes, sub_centres, width = given["centres"].shape
found = {}


def record(name, value, *inputs):
    found[f"{name}/value"] = value.item()
    for number, gradient in enumerate(torch.autograd.grad(value, inputs)):
        found[f"{name}/{number}"] = gradient.numpy()


def on_proxies(name, loss, proxies, *, by_column):
    (weights,) = loss.double().parameters()
    rows = proxies.reshape(-1, width)
    weights.data = rows.T.clone() if by_column else rows.clone()
    record(name, loss(x, labels), x, weights)
    gradient = found[f"{name}/1"]
    found[f"{name}/1"] = (gradient.T if by_column else gradient).reshape(proxies.shape)


centres = given["centres"]
on_proxies("arcface", losses.ArcFaceLoss(classes, width), centres[:, 0], by_column=True)
sub_centred = losses.SubCenterArcFaceLoss(
    num_classes=classes, embedding_size=width, sub_centers=sub_centres
)
on_proxies("sub_centres", sub_centred, centres, by_column=True)
on_proxies("proxy_anchor", losses.ProxyAnchorLoss(classes, width), centres[:, 0], by_column=False)
record("smooth_ap", losses.SmoothAPLoss()(x, labels), x)

on_images = {
    "multi_similarity": losses.MultiSimilarityLoss(),
    "supervised_contrastive": losses.SupConLoss(),
    "triplet": losses.TripletMarginLoss(
        0.01, distance=distances.CosineSimilarity(), reducer=reducers.MeanReducer()
    ),
}
for name, loss in on_images.items():
    record(name, loss(x, labels), x)

    memory = losses.CrossBatchMemory(loss, width, memory_size=len(past) + len(x)).double()
    for batch in zip(past.split(len(x)), past_labels.split(len(x)), strict=True):
        memory(*batch)
    found[f"{name}/memory"] = memory(x, labels).item()

    # That memory detaches the batch's own rows too, so the gradient comes from explicit pairs.
    same = labels[:, None] == torch.cat([labels, past_labels])
    itself = torch.eye(*same.shape, dtype=torch.bool)
    pairs = (*torch.where(same & ~itself), *torch.where(~same))
    record(f"{name}/references", loss(x, indices_tuple=pairs, ref_emb=torch.cat([x, past])), x)

np.savez(sys.argv[2], **found)
