"""Tiled inference: overlapping windows in which the small objects of a large image are not downscaled."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from kerbsight.utils.arrays import Array

TILE_OVERLAP = 0.2
BORDER_TOLERANCE_PIXELS = 2

Window = tuple[int, int, int, int]


def compute_tile_windows(image_size: Sequence[int], tile_size: int | None) -> list[Window]:
    """Return (left, top, right, bottom) windows over a (width, height) image, or [] if one tile suffices."""
    if not tile_size or max(image_size) <= tile_size:
        return []
    (width, height), stride = image_size, tile_size * (1 - TILE_OVERLAP)
    lefts, tops = (
        np.linspace(0, max_offset, math.ceil(max_offset / stride) + 1).astype(int).tolist()
        for max_offset in (max(0, length - tile_size) for length in image_size)
    )
    corners = itertools.product(tops, lefts)
    return [(left, top, min(left + tile_size, width), min(top + tile_size, height)) for top, left in corners]


def touches_tile_border(boxes: Array, window: Window, image_size: Sequence[int]) -> Array:
    """Return a mask of the `boxes` truncated by an edge of `window` that is not an edge of the image."""
    is_inner = np.not_equal(window, (0, 0, *image_size))
    return np.any((np.abs(boxes - window) < BORDER_TOLERANCE_PIXELS) & is_inner, axis=1)
