"""Greedy selection of the frames to label, by coverage, rare classes and the model's uncertainty."""

import math
from collections.abc import Sequence

import numpy as np

from kerbsight.data.frame_names import FrameOrigin, parse_frame_name
from kerbsight.data.similarity import ImageDescriptor, normalize_l2
from kerbsight.labeling.candidates import MIN_INTERVAL_SECONDS, Candidate
from kerbsight.labeling.prelabeler import PROPOSAL_THRESHOLD_RATIO, Prelabeler
from kerbsight.utils.arrays import Array

MAX_DUPLICATE_DIFFERENCE = 16
"""In 8-bit lightness. A near-duplicate's thumbnail differs by no more in any pixel, apart from exposure."""
MAX_CLASS_WEIGHT = 4
"""The weight of a rare class's object, relative to one of the most frequent class."""
NEIGHBOR_FACTOR = 3
"""A frame can cover this many times the candidates that there are per selected frame."""
CHUNK_SIZE = 256
NO_ORIGIN = FrameOrigin("", 0)


def select_frames(
    candidates: Sequence[Candidate],
    excluded: Sequence[tuple[str, ImageDescriptor]],
    model: Prelabeler,
    count: int,
) -> list[Candidate]:
    """Return up to `count` candidates, best first. None is a near-duplicate of another, or of `excluded`.

    `excluded` has the name and descriptor of each image that is labeled already.
    """
    names, descriptors = zip(*((c.frame.stem, c.descriptor) for c in candidates), *excluded, strict=True)
    neighbor_count = min(len(candidates), NEIGHBOR_FACTOR * math.ceil(len(candidates) / count))
    coverage = _CoverageTracker(names, descriptors, len(candidates), neighbor_count)
    for index in range(len(candidates), len(names)):
        coverage.add_image(index)
    statistics = (_summarize_detections(candidate, model) for candidate in candidates)
    object_counts, uncertainties = map(np.array, zip(*statistics, strict=True))
    selected: list[int] = []
    while len(selected) < count and coverage.is_available.any():
        totals = 1 + object_counts[selected].sum(axis=0)
        class_weights = np.sqrt(totals.max() / totals).clip(max=MAX_CLASS_WEIGHT)
        values = 1 + np.log1p(object_counts @ class_weights) + np.log1p(uncertainties)
        priorities = values**2 * coverage.compute_gains()
        selected.append(int(np.where(coverage.is_available, priorities, -np.inf).argmax()))
        coverage.add_image(selected[-1])
    return [candidates[index] for index in selected]


def _summarize_detections(candidate: Candidate, model: Prelabeler) -> tuple[Array, float]:
    """Return the pre-label count of each output class, and the number of detections near their threshold."""
    detections = candidate.detections[model.output_labels[candidate.detections.labels] >= 0]
    thresholds = model.thresholds[detections.labels]
    margins = np.abs(detections.scores - thresholds) / (PROPOSAL_THRESHOLD_RATIO * thresholds).clip(min=1e-6)
    counts = np.bincount(model.select_prelabels(detections).labels, minlength=len(model.classes))
    return counts, float((1 - margins).clip(min=0).sum())


class _CoverageTracker:
    """The facility-location objective of the first `candidate_count` images, given those that were added.

    Taking the farthest image instead would select outliers, and few frames of the common scenes.
    """

    def __init__(
        self,
        names: Sequence[str],
        descriptors: Sequence[ImageDescriptor],
        candidate_count: int,
        neighbor_count: int,
    ) -> None:
        thumbnails, details, colors = map(np.stack, zip(*descriptors, strict=True))
        self._thumbnails = (thumbnails - thumbnails.mean(axis=1, keepdims=True)).astype(np.float32)
        self._features = np.hstack([details, normalize_l2(colors - colors.mean(axis=0))]) / np.sqrt(2)
        origins = (parse_frame_name(name) or NO_ORIGIN for name in names)
        self._sequence_ids, self._milliseconds = map(np.array, zip(*origins, strict=True))
        self._rows = slice(candidate_count)
        self.distances = np.ones(candidate_count)
        """Each candidate's cosine distance to the nearest added image, at most 1."""
        self.is_available = np.ones(candidate_count, bool)
        """False for the added images and their near-duplicates."""
        features, neighbors = self._features[self._rows], []
        for start in range(0, candidate_count, CHUNK_SIZE):
            distances = 1 - features[start : start + CHUNK_SIZE] @ features.T
            indices = np.argpartition(distances, neighbor_count - 1)[:, :neighbor_count].copy()
            neighbors.append((indices, np.take_along_axis(distances, indices, axis=1)))
        self._neighbor_indices, self._neighbor_distances = map(np.concatenate, zip(*neighbors, strict=True))

    def compute_gains(self) -> Array:
        """Return by how much adding each candidate would lower the sum of its neighbors' `distances`."""
        return (self.distances[self._neighbor_indices] - self._neighbor_distances).clip(min=0).sum(axis=1)

    def add_image(self, index: int) -> None:
        rows = self._rows
        self.distances = np.minimum(self.distances, 1 - self._features[rows] @ self._features[index])
        differences = np.abs(self._thumbnails[rows] - self._thumbnails[index]).max(axis=1)
        self.is_available &= differences > MAX_DUPLICATE_DIFFERENCE
        if sequence_id := self._sequence_ids[index]:
            is_near = (
                np.abs(self._milliseconds[rows] - self._milliseconds[index]) < 1000 * MIN_INTERVAL_SECONDS
            )
            self.is_available &= ~(is_near & (self._sequence_ids[rows] == sequence_id))
