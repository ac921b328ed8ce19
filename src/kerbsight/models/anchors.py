"""Anchor sizes from k-means clustering of the training boxes."""

import warnings

import numpy as np
from scipy.cluster.vq import kmeans2

from kerbsight.utils.arrays import Array

KMEANS_ITERATIONS = 30


def cluster_anchors(object_sizes: Array, anchor_count: int) -> Array:
    """Return (anchor_count, 2) widths and heights in ascending order of area.

    Anchor matching depends on size ratios, so the (n, 2) `object_sizes` are clustered in log space.
    """
    points = np.log(object_sizes.clip(min=1))
    sorted_points = points[np.argsort(points.sum(axis=1), kind="stable")]
    centers = sorted_points[((np.arange(anchor_count) + 0.5) * len(points) / anchor_count).astype(int)]
    with warnings.catch_warnings():
        # An empty cluster keeps its previous center, which is a valid anchor.
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        centers, _ = kmeans2(points, centers, KMEANS_ITERATIONS, minit="matrix")
    return np.exp(centers[np.argsort(centers.sum(axis=1), kind="stable")])
