"""Drives scanpy, UMAP and t-SNE with `KNeighborsTransformer`: `python bench/embeddings.py`.

It needs scanpy and umap-learn. Each embedding of 20,000 rows of Fashion-MNIST's PCA is scored by
how often a point's nearest in the plane has its label, beside the library's own search.
"""

import numpy as np
import scanpy
import torch
from sklearn.manifold import TSNE
from sklearn.pipeline import make_pipeline
from umap import UMAP

import gsl_kernels as gk
from gsl_kernels.integrations.sklearn import KNeighborsTransformer
from inputs import fashion, real_rows

ROWS = 20_000


def by_scanpy(x: np.ndarray, ours: bool) -> np.ndarray:
    cells = scanpy.AnnData(x)
    transformer = KNeighborsTransformer(n_neighbors=14, recall=0.99) if ours else "sklearn"
    scanpy.pp.neighbors(cells, transformer=transformer)
    scanpy.tl.umap(cells)
    return cells.obsm["X_umap"]


def by_umap(x: np.ndarray, ours: bool) -> np.ndarray:
    if not ours:
        return UMAP(n_neighbors=15).fit_transform(x)
    distances, indices = KNeighborsTransformer(n_neighbors=15, recall=0.99).fit(x).kneighbors(x)
    return UMAP(n_neighbors=15, precomputed_knn=(indices, distances)).fit_transform(x)


def by_tsne(x: np.ndarray, ours: bool) -> np.ndarray:
    options = {"init": "random", "max_iter": 300, "random_state": 0}
    if not ours:
        return TSNE(**options).fit_transform(x)
    search = KNeighborsTransformer(n_neighbors=91, recall=0.99)
    return make_pipeline(search, TSNE(metric="precomputed", **options)).fit_transform(x)


if __name__ == "__main__":
    x, labels = real_rows("pca")[:ROWS].numpy(), fashion("labels", 8)[:ROWS]
    for embed in (by_scanpy, by_umap, by_tsne):
        for ours in (True, False):
            plane = torch.tensor(embed(x, ours))
            agree = labels[gk.knn_graph(plane, 1)[0]] == labels
            print(
                f"{embed.__name__}, {'ours' if ours else 'its own'}: {agree.float().mean():.1%}",
                flush=True,
            )
