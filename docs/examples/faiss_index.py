"""Approximate search of a large gallery with FAISS: python faiss_index.py MODEL GALLERY IMAGE"""

import sys

import faiss
import numpy as np

import bier_jax

model, gallery, image = bier_jax.load(sys.argv[1]), np.load(sys.argv[2]), sys.argv[3]
vectors, query = gallery["embeddings"], model.embed(image)
# On unit vectors the inner product is the cosine.
faiss.normalize_L2(vectors)
faiss.normalize_L2(query)
index = faiss.IndexHNSWFlat(model.width, 32, faiss.METRIC_INNER_PRODUCT)
index.add(vectors)
scores, rows = index.search(query, 5)
for score, path in zip(scores[0], gallery["paths"][rows[0]], strict=True):
    print(f"{score:.4f} {path}")
