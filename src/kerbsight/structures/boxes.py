"""Geometry of (n, 4) arrays of (x1, y1, x2, y2) boxes, and the input size rules."""

from typing import Any

import numpy as np

from kerbsight.utils.arrays import Array

MAX_STRIDE = 32
"""Every network takes heights and widths that are multiples of this."""
PAD_VALUE = 114
IGNORE_REGION_IOA = 0.5
ADAPTIVE_SCALE = 2 / 3
MIN_ADAPTIVE_SIZE = 320


def compute_box_sizes(boxes: Array) -> Array:
    """Return the (n, 2) widths and heights."""
    return boxes[:, 2:] - boxes[:, :2]


def compute_box_areas(boxes: Array) -> Array:
    """Return the (n,) areas; 0 for an inverted box."""
    widths, heights = np.maximum(compute_box_sizes(boxes), 0).T
    return widths * heights


def compute_pairwise_intersection(first: Array, second: Array) -> Array:
    """Return the (len(first), len(second)) intersection areas."""
    return _compute_overlap_lengths(first, second, 0) * _compute_overlap_lengths(first, second, 1)


def _compute_overlap_lengths(first: Array, second: Array, axis: int) -> Array:
    # As one expression, this takes mypy 20 s.
    start = np.maximum(first[:, None, axis], second[:, axis])
    end = np.minimum(first[:, None, axis + 2], second[:, axis + 2])
    end -= start
    return end.clip(min=0)


def compute_pairwise_iou(first: Array, second: Array) -> Array:
    """Return the (len(first), len(second)) intersection over union."""
    intersection = compute_pairwise_intersection(first, second)
    union = compute_box_areas(first)[:, None] + compute_box_areas(second) - intersection
    return intersection / union.clip(min=1e-12)


def exceeds_ignore_ioa(intersections: Any, box_areas: Any) -> Any:
    """Return whether intersection over area exceeds IGNORE_REGION_IOA, for arrays or torch tensors."""
    return intersections > IGNORE_REGION_IOA * box_areas


def is_covered_by_regions(boxes: Array, regions: Array) -> Array:
    """Return the (n,) mask of boxes whose intersection over area with a region exceeds IGNORE_REGION_IOA."""
    max_intersection = compute_pairwise_intersection(boxes, regions).max(axis=1, initial=0)
    return exceeds_ignore_ioa(max_intersection, compute_box_areas(boxes))


def apply_exif_orientation(boxes: Array, orientation: int, upright_size: tuple[int, int]) -> Array:
    """Return `boxes` transformed from stored to upright coordinates, for an EXIF `orientation` of 5 to 8."""
    boxes = boxes[:, [1, 0, 3, 2]]
    if orientation in (6, 7):
        boxes[:, [0, 2]] = upright_size[0] - boxes[:, [2, 0]]
    if orientation in (7, 8):
        boxes[:, [1, 3]] = upright_size[1] - boxes[:, [3, 1]]
    return boxes


def round_up_to_stride(size: float) -> int:
    return int(np.ceil(size / MAX_STRIDE)) * MAX_STRIDE


def choose_adaptive_size(width: int, height: int, max_pixels: int) -> int:
    """Return a long side of about ADAPTIVE_SCALE times the image's, within `max_pixels` before padding."""
    scale = min(ADAPTIVE_SCALE, (max_pixels / (width * height)) ** 0.5)
    return max(MIN_ADAPTIVE_SIZE, MAX_STRIDE * round(scale * max(width, height) / MAX_STRIDE))
