"""Embeds a folder with timm and a DataLoader. It is timed whole, so it imports nothing more."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.peer.data import embed_files
from benchmarks.peer.network import ON_GPU, Network

if __name__ == "__main__":
    backbone, folder, out = sys.argv[1:]
    # Random weights take as long as published ones, and spare the peer reading them.
    network = Network(backbone, pretrained=False, width=0)
    paths = sorted(map(str, Path(folder).rglob("*.jpg")))
    vectors = embed_files(network, paths, batch_size=128 if ON_GPU else 4)
    np.savez(out, embeddings=vectors.cpu().numpy(), paths=paths)
