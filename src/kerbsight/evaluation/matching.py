"""Greedy matching of detections to ground truth, vectorized over images."""

from collections.abc import Sequence

import numpy as np

from kerbsight.structures.boxes import compute_box_areas, compute_pairwise_intersection
from kerbsight.structures.class_map import ClassMap
from kerbsight.structures.detections import Detections
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array

MIN_OVERLAP = 0.5
"""No protocol matches below this, so pairs with a lower IoA are discarded."""


class OverlapTable:
    """A split's ground truth and detections as flat arrays, and the pairs of them that overlap.

    `pair_ioa` is the intersection over the detection's area.
    """

    def __init__(self, samples: Sequence[Sample], detections: Sequence[Detections]) -> None:
        self._detections = detections
        self.gt_boxes = np.concatenate([sample.boxes for sample in samples], dtype=np.float64)
        self.gt_object_types = np.concatenate([sample.object_types for sample in samples])
        self.gt_areas = np.concatenate([sample.areas for sample in samples])
        self.gt_names = np.concatenate([sample.names for sample in samples])
        self.truncation = np.concatenate([sample.truncation for sample in samples])
        self.occlusion = np.concatenate([sample.occlusion for sample in samples])
        self.gt_image_indices = np.repeat(np.arange(len(samples)), [len(sample.boxes) for sample in samples])
        self.boxes = np.concatenate([result.boxes for result in detections], dtype=np.float64)
        self.scores = np.concatenate([result.scores for result in detections])
        self.image_indices = np.repeat(np.arange(len(detections)), [len(result) for result in detections])

        gt_box_areas, areas = compute_box_areas(self.gt_boxes), compute_box_areas(self.boxes)
        pairs = []
        gt_offset = offset = 0
        for sample, result in zip(samples, detections, strict=True):
            span = slice(offset, offset + len(result))
            intersection = compute_pairwise_intersection(sample.boxes, self.boxes[span])
            rows, columns = np.nonzero((intersection > 0) & (intersection >= MIN_OVERLAP * areas[span]))
            pairs.append((rows + gt_offset, columns + offset, intersection[rows, columns]))
            gt_offset += len(sample.boxes)
            offset += len(result)
        gt_indices, detection_indices, intersection = map(np.concatenate, zip(*pairs, strict=True))
        self.pair_gt_indices, self.pair_detection_indices = gt_indices, detection_indices
        self.pair_iou = intersection / (gt_box_areas[gt_indices] + areas[detection_indices] - intersection)
        self.pair_ioa = intersection / areas[detection_indices]

    def encode_labels(self, classes: ClassMap) -> Array:
        """Return the label of every detection in `classes`, matched by name."""
        tables = {names: classes.encode(names) for names in {result.classes for result in self._detections}}
        return np.concatenate([tables[result.classes][result.labels] for result in self._detections])

    def is_inside_regions(self, region_mask: Array, min_ioa: float) -> Array:
        """Return a mask of the detections whose IoA with a box in `region_mask` exceeds `min_ioa`."""
        pair_mask = region_mask[self.pair_gt_indices] & (self.pair_ioa > min_ioa)
        is_inside = np.zeros(len(self.scores), dtype=bool)
        is_inside[self.pair_detection_indices[pair_mask]] = True
        return is_inside


def match_greedily(
    query_indices: Array,
    candidate_indices: Array,
    image_indices: Array,
    is_allowed: Array,
    is_reusable: Array | None = None,
) -> Array:
    """Match every query, in order, to its first allowed candidate that is still available.

    The three index arrays describe pairs, sorted by image, then by query priority, then by preference.
    `is_allowed` has shape (pair_count, threshold_count), and every column is matched independently.
    The candidate of an `is_reusable` pair stays available. Returns a mask of the matched pairs, with the
    shape of `is_allowed`.
    """
    is_matched, pair_count = np.zeros_like(is_allowed), len(query_indices)
    if not pair_count:
        return is_matched
    if is_reusable is None:
        is_reusable = np.zeros(pair_count, dtype=bool)
    unique_candidates, candidate_indices = np.unique(candidate_indices, return_inverse=True)
    is_available = np.ones((len(unique_candidates), is_allowed.shape[1]), dtype=bool)
    query_numbers = np.cumsum(_find_run_starts(query_indices))
    ranks = query_numbers - np.maximum.accumulate(query_numbers * _find_run_starts(image_indices))
    order = np.argsort(ranks, kind="stable")
    # Images are independent, so the k-th queries of all images are matched in one step.
    for pairs in np.split(order, np.flatnonzero(np.diff(ranks[order])) + 1):
        is_eligible = is_available[candidate_indices[pairs]] & is_allowed[pairs]
        query_starts = np.flatnonzero(_find_run_starts(query_indices[pairs]))
        first_pairs = np.minimum.reduceat(np.where(is_eligible, pairs[:, None], pair_count), query_starts)
        rows, columns = np.nonzero(first_pairs < pair_count)
        matches = first_pairs[rows, columns]
        is_matched[matches, columns] = True
        is_available[candidate_indices[matches], columns] = is_reusable[matches]
    return is_matched


def match_by_iou(ious: Array, min_iou: float) -> tuple[Array, Array]:
    """Return the matched (rows, columns) of one image's IoU matrix, whose rows are in descending score."""
    rows, columns = np.nonzero(ious >= min_iou)
    order = np.lexsort((-ious[rows, columns], rows))
    rows, columns = rows[order], columns[order]
    is_matched = match_greedily(rows, columns, np.zeros_like(rows), np.ones((len(rows), 1), bool))[:, 0]
    return rows[is_matched], columns[is_matched]


def _find_run_starts(values: Array) -> Array:
    return np.diff(values, prepend=-1) != 0
