"""Grouping images into sequences by visual similarity, for datasets without sequence ids."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array
from kerbsight.utils.concurrency import get_available_cpu_count, map_with_prefetch
from kerbsight.utils.image_io import read_image
from kerbsight.utils.progress import track_progress

SAME_SCENE_THRESHOLD = 0.7
"""The correlation of `detail` above which two images are always in the same group."""
SAME_SEQUENCE_THRESHOLD = 1.2
"""The similarity (detail correlation plus color correlation) above which two images are from one sequence."""
STABLE_SIMILARITY, STABLE_NEAR_SIMILARITY, NEAR_FRAME_COUNT = 0.8, 0.6, 10
"""The minimum similarity of a stable edge: in general, and between images within NEAR_FRAME_COUNT in time."""
ADJACENT_SIMILARITY, ADJACENT_FRAME_COUNT = 0.3, 2
"""The minimum similarity within ADJACENT_FRAME_COUNT, between images that both have two such edges."""
NEIGHBOR_COUNT = 5
MAX_COMPONENT_FRACTION, MAX_PARTITION_FRACTION = 0.8, 0.1
"""Fractions of all images. A connected component above the first is split into parts below the second."""
MAX_EXHAUSTIVE_IMAGES, IMAGES_PER_PIVOT, PIVOTS_PER_IMAGE = 5000, 400, 3
CHUNK_ROW_COUNT = 512
THUMBNAIL_SIZE = (32, 16)
HISTOGRAM_GRID_SIZE, HISTOGRAM_BIN_COUNT, COLOR_FEATURE_COUNT = 3, 6, 384


class ImageDescriptor(NamedTuple):
    thumbnail: Array
    detail: Array
    """The high-pass filtered thumbnail, L2-normalized. It matches images from a static camera."""
    color_features: Array
    """Projected color histograms of a grid of regions. They are robust to camera motion."""


def compute_descriptor(image: Array) -> ImageDescriptor:
    """Return the descriptor of a (height, width, 3) BGR image."""
    lab = cv2.cvtColor(cv2.resize(image, (128, 64), interpolation=cv2.INTER_AREA), cv2.COLOR_BGR2LAB)
    thumbnail = cv2.resize(lab[..., 0], THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    # Sky above and road below are common to all street scenes, so the row means are subtracted.
    detail = thumbnail - cv2.GaussianBlur(thumbnail.astype(np.float32), (0, 0), 3)
    detail -= detail.mean(axis=1, keepdims=True)
    counts = [
        cv2.calcHist([region], [0, 1, 2], None, [HISTOGRAM_BIN_COUNT] * 3, [0, 256, 104, 152, 104, 152])
        for band in np.array_split(lab, HISTOGRAM_GRID_SIZE)
        for region in np.array_split(band, HISTOGRAM_GRID_SIZE, axis=1)
    ]
    # einsum is single-threaded, whereas a BLAS matrix product would use every core.
    color_features = np.einsum("i,ij->j", np.sqrt(counts).ravel(), _get_random_projection())
    return ImageDescriptor(thumbnail.ravel(), normalize_l2(detail.ravel()), color_features)


def compute_descriptors(samples: Sequence[Sample]) -> list[ImageDescriptor]:
    """Decode the images in parallel, and return their descriptors in order."""
    descriptors = []
    with track_progress("comparing images") as on_progress:
        for descriptor in map_with_prefetch(
            lambda sample: compute_descriptor(read_image(sample.path)), samples, get_available_cpu_count()
        ):
            descriptors.append(descriptor)
            on_progress(len(descriptors) / len(samples), "")
    return descriptors


class SimilarityGraph:
    """A k-nearest-neighbor graph of images.

    `edges` is (n, 2) image indices, and `similarities` is (n,). Near-identical images have equal `scene_ids`.
    """

    def __init__(self, descriptors: Sequence[ImageDescriptor]) -> None:
        self.thumbnails, details, colors = map(np.stack, zip(*descriptors, strict=True))
        colors = normalize_l2(colors - colors.mean(axis=0))
        scenes = _DisjointSet(np.arange(len(descriptors)))
        edges, similarities = [], []
        for bucket in _iter_buckets(details, colors):
            bucket_details, bucket_colors = details[bucket], colors[bucket]
            for start in range(0, len(bucket), CHUNK_ROW_COUNT):
                rows = slice(start, start + CHUNK_ROW_COUNT)
                detail = bucket_details[rows] @ bucket_details.T
                for is_same_scene in detail > SAME_SCENE_THRESHOLD:
                    scenes.merge_sets(bucket[is_same_scene])
                similarity = detail + bucket_colors[rows] @ bucket_colors.T
                pivot_rank = min(NEIGHBOR_COUNT, len(bucket) - 1)
                nearest = np.argpartition(-similarity, pivot_rank)[:, : NEIGHBOR_COUNT + 1]
                endpoints = bucket[rows].repeat(nearest.shape[1]), bucket[nearest].ravel()
                edges.append(np.column_stack(endpoints))
                similarities.append(np.take_along_axis(similarity, nearest, 1).ravel())
        self.scene_ids = scenes.roots
        self.edges, self.similarities = _select_top_edges(np.concatenate(edges), np.concatenate(similarities))

    def select_stable_links(self, time_ranks: Array) -> Array:
        """Return a mask of `edges`. The rest mostly join unrelated images, and change as data grows."""
        distances = np.ptp(time_ranks[self.edges], axis=1)
        # Within a sequence, an image's edges lead to its temporal neighbors even if the camera moves fast.
        is_adjacent = (distances <= ADJACENT_FRAME_COUNT) & (self.similarities >= ADJACENT_SIMILARITY)
        is_in_sequence = np.bincount(self.edges[is_adjacent, 0], minlength=len(time_ranks)) >= 2
        thresholds = np.where(distances <= NEAR_FRAME_COUNT, STABLE_NEAR_SIMILARITY, STABLE_SIMILARITY)
        return (self.similarities >= thresholds) | (is_adjacent & is_in_sequence[self.edges].all(axis=1))

    def compute_group_ids(self, edge_mask: Array | None = None) -> Array:
        """Return a group id for each image. A split must not divide a group.

        `edge_mask` selects among `edges`; by default all are used.
        """
        count = len(self.scene_ids)
        components, partitions = _DisjointSet(self.scene_ids), _DisjointSet(self.scene_ids)
        # In descending similarity, so that an oversized component is partitioned at its weakest edges.
        order = np.argsort(-self.similarities, kind="stable")
        for pair in self.edges[order if edge_mask is None else order[edge_mask[order]]]:
            components.merge_sets(pair)
            partitions.merge_sets(pair, max_size=MAX_PARTITION_FRACTION * count)
        is_within_limit = np.bincount(components.roots)[components.roots] <= MAX_COMPONENT_FRACTION * count
        roots = np.where(is_within_limit, components.roots, partitions.roots)
        return np.unique(roots, return_inverse=True)[1]

    def are_similar(self, pairs: Array) -> Array:
        """Return a mask of the (n, 2) `pairs` of image indices that appear to be from one sequence."""
        radix = np.array([len(self.scene_ids), 1])
        edge_keys = np.sort(self.edges[self.similarities > SAME_SEQUENCE_THRESHOLD]) @ radix
        return np.isin(np.sort(pairs) @ radix, edge_keys) | np.equal(*self.scene_ids[pairs.T])

    def find_similar(self, is_query: Array, is_reference: Array) -> dict[int, int]:
        """Map the index of each query image that is similar to a reference image to that image's index."""
        by_scene = dict(zip(self.scene_ids[is_reference].tolist(), np.flatnonzero(is_reference), strict=True))
        matches = {
            row: by_scene[scene]
            for row in np.flatnonzero(is_query)
            if (scene := self.scene_ids[row]) in by_scene
        }
        order = np.argsort(self.similarities)
        for pair in self.edges[order[self.similarities[order] > SAME_SEQUENCE_THRESHOLD]]:
            for query, reference in (pair, pair[::-1]):
                if is_query[query] and is_reference[reference]:
                    matches[query] = reference
        return {int(query): int(reference) for query, reference in sorted(matches.items())}


class _DisjointSet:
    """Union-find over image indices. `roots[i]` is the representative of the set that contains i."""

    def __init__(self, roots: Array) -> None:
        self.roots = roots.copy()
        self._members: dict[int, list[int]] = {}
        for index, root in enumerate(roots.tolist()):
            self._members.setdefault(root, []).append(index)

    def merge_sets(self, indices: Array, max_size: float = np.inf) -> None:
        sorted_roots = sorted(set(self.roots[indices].tolist()), key=lambda root: -len(self._members[root]))
        if len(sorted_roots) > 1 and sum(len(self._members[root]) for root in sorted_roots) <= max_size:
            for root in sorted_roots[1:]:
                self.roots[self._members[root]] = sorted_roots[0]
                self._members[sorted_roots[0]] += self._members.pop(root)


def _iter_buckets(details: Array, colors: Array) -> Iterator[Array]:
    """Yield the index sets within which all pairs are compared. Their size does not grow with the data."""
    if len(details) <= MAX_EXHAUSTIVE_IMAGES:
        yield np.arange(len(details))
        return
    pivots = np.random.default_rng(0).choice(len(details), len(details) // IMAGES_PER_PIVOT, replace=False)
    nearest = np.argsort(-(details @ details[pivots].T + colors @ colors[pivots].T))[:, :PIVOTS_PER_IMAGE]
    for pivot in np.unique(nearest):
        yield np.flatnonzero((nearest == pivot).any(axis=1))


def _select_top_edges(edges: Array, similarity: Array) -> tuple[Array, Array]:
    """Return each image's NEIGHBOR_COUNT most similar edges, without duplicates or self-loops."""
    rows = np.unique(edges, axis=0, return_index=True)[1]
    rows = rows[edges[rows, 0] != edges[rows, 1]]
    rows = rows[np.lexsort((-similarity[rows], edges[rows, 0]))]
    rows = rows[np.arange(len(rows)) - np.searchsorted(edges[rows, 0], edges[rows, 0]) < NEIGHBOR_COUNT]
    return edges[rows], similarity[rows]


@cache
def _get_random_projection() -> Array:
    """Return a Gaussian random projection, which approximately preserves inner products."""
    return np.random.default_rng(0).standard_normal(
        (HISTOGRAM_GRID_SIZE**2 * HISTOGRAM_BIN_COUNT**3, COLOR_FEATURE_COUNT), dtype=np.float32
    )


def normalize_l2(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-6)
