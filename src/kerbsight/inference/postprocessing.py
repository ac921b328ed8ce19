"""Non-maximum suppression (NMS) and box voting."""

import cv2
import numpy as np

from kerbsight.config.schema import DetectSettings
from kerbsight.structures.boxes import compute_box_areas, compute_box_sizes
from kerbsight.structures.detections import Detections
from kerbsight.utils.arrays import Array

VOTING_IOU, VOTING_SCORE_RATIO = 0.6, 0.5
"""A candidate votes on a detection if it exceeds this IoU with it and has this fraction of its score."""
VOTING_CHUNK_SIZE = 64
"""The number of detections that are voted on at once, which bounds the memory of the box pairs."""
LOG_AREA_RANGE = 200
"""Exceeds the range of the logarithm of a float32 area, so that each class has its own range of sort keys."""
NMS_BLOCK_SIZE = 512
"""NMS proceeds in blocks of candidates, so that it can stop at `max_detections`."""


def apply_nms(candidates: Detections, thresholds: Array, settings: DetectSettings) -> Detections:
    """Return the detections that remain after per-class NMS, by descending score.

    `thresholds` has one confidence per class. Candidates below it are used only for box voting.
    """
    confident_indices = np.flatnonzero(candidates.scores >= thresholds[candidates.labels])
    order = confident_indices[np.argsort(-candidates.scores[confident_indices], kind="stable")]
    keep_indices, end = order[:0], 0
    while end < len(order) and len(keep_indices) < settings.max_detections:
        start, end = end, end + NMS_BLOCK_SIZE + len(keep_indices)
        indices = np.concatenate([keep_indices, order[start:end]])
        boxes = candidates.boxes[indices]
        xywh_boxes = np.hstack([boxes[:, :2], compute_box_sizes(boxes)]).tolist()
        scores, labels = candidates.scores[indices].tolist(), candidates.labels[indices].tolist()
        # One call for all classes, during which OpenCV releases the GIL.
        keep_indices = indices[list(cv2.dnn.NMSBoxesBatched(xywh_boxes, scores, labels, 0, settings.nms_iou))]
    detections = candidates[keep_indices[: settings.max_detections]]
    if settings.vote and len(detections):
        _apply_box_voting(detections, candidates)
    return detections


def _apply_box_voting(detections: Detections, candidates: Detections) -> None:
    """Replace each box of `detections` with the weighted mean of its voters (Gidaris and Komodakis, 2015).

    IoU is at most the ratio of two areas, so a box's voters are within one range of the candidates when
    those are sorted by label and area.
    """
    min_scores = VOTING_SCORE_RATIO * detections.scores
    candidates = candidates[candidates.scores >= min_scores.min()]
    keys = _compute_sort_keys(candidates)
    order = np.argsort(keys)
    radius = -1.001 * np.log(VOTING_IOU)  # with a margin for rounding
    starts, ends = np.searchsorted(
        keys[order], _compute_sort_keys(detections) + np.array([[-radius], [radius]])
    )
    voter_boxes, voter_scores = candidates.boxes.T.take(order, axis=1), candidates.scores[order]
    for offset in range(0, len(detections), VOTING_CHUNK_SIZE):
        chunk = slice(offset, offset + VOTING_CHUNK_SIZE)
        counts = ends[chunk] - starts[chunk]
        first_pairs = counts.cumsum() - counts
        indices = np.arange(counts.sum()) + (starts[chunk] - first_pairs).repeat(counts)
        # The boxes of the pairs have the shape (4, pair count).
        boxes, voters = detections.boxes[chunk].T.repeat(counts, axis=1), voter_boxes.take(indices, axis=1)
        overlaps = np.minimum(boxes[2:], voters[2:]) - np.maximum(boxes[:2], voters[:2])
        intersections = np.maximum(overlaps, 0).prod(axis=0)
        ious = intersections / (compute_box_areas(boxes.T) + compute_box_areas(voters.T) - intersections)
        scores = voter_scores[indices]
        votes = np.flatnonzero((ious > VOTING_IOU) & (scores >= min_scores[chunk].repeat(counts)))
        weights = np.square(ious[votes] * scores[votes], dtype=float)
        first_votes = np.searchsorted(votes, first_pairs)  # every detection votes for itself
        sums = np.add.reduceat(weights * voters.take(votes, axis=1), first_votes, axis=1)
        detections.boxes[chunk] = (sums / np.add.reduceat(weights, first_votes)).T


def _compute_sort_keys(detections: Detections) -> Array:
    return LOG_AREA_RANGE * detections.labels + np.log(compute_box_areas(detections.boxes), dtype=float)
