"""The plan of an augmented batch: the tile geometry, and each sample's flip and color transform.

A plan contains no pixels. `render_on_cpu` or a GPU renders it.
"""

from typing import NamedTuple

import cv2
import numpy as np

from kerbsight.config.schema import AugmentSettings
from kerbsight.data.loading.training_images import TrainingImage
from kerbsight.structures.boxes import PAD_VALUE
from kerbsight.utils.arrays import Array

PYRAMID_LEVELS = 3
"""Bilinear sampling aliases below a scale of 0.5, so such tiles read a halved or quartered image."""


class Tiles(NamedTuple):
    """One row per tile, sorted by `batch_indices`. The tiles of one sample do not overlap.

    Inside its integer (x1, y1, x2, y2) window, a tile shows its image's point p at `scale * p + origin`.
    `scales` and `origins` have a column for x and for y.
    """

    batch_indices: Array
    image_indices: Array
    windows: Array
    scales: Array
    origins: Array


class BatchPlan(NamedTuple):
    """`flipped`, `color_matrices` and `gamma_luts` have one row per sample. `size` is (width, height)."""

    size: tuple[int, int]
    images: list[TrainingImage]
    tiles: Tiles
    flipped: Array
    color_matrices: Array
    gamma_luts: Array


def sample_color_matrices(settings: AugmentSettings, count: int, rng: np.random.Generator) -> Array:
    """Return (count, 3, 3) matrices that rotate hue about the gray axis, and scale saturation and value."""
    hue, saturation, brightness = rng.uniform(-1, 1, (3, count, 1, 1))
    angle = 2 * np.pi * settings.hue * hue
    gray = np.full((3, 3), 1 / 3)
    cross_product = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
    chroma = np.cos(angle) * (np.eye(3) - gray) + np.sin(angle) * cross_product
    return (1 + settings.brightness * brightness) * (gray + (1 + settings.saturation * saturation) * chroma)


def sample_gamma_luts(settings: AugmentSettings, count: int, rng: np.random.Generator) -> Array:
    """Return (count, 256) uint8 lookup tables."""
    gamma = (1 + settings.gamma) ** rng.uniform(-1, 1, (count, 1))
    return (255 * np.linspace(0, 1, 256) ** gamma).round().astype(np.uint8)


def select_pyramid_levels(scales: Array) -> Array:
    """Return the image pyramid level for each row of the (n, 2) `scales`."""
    return np.floor(-np.log2(scales.mean(axis=1))).clip(0, PYRAMID_LEVELS - 1).astype(int)


def halve_image(image: Array) -> Array:
    height, width = image.shape[:2]
    return cv2.resize(image, (max(1, width // 2), max(1, height // 2)))


def render_on_cpu(plan: BatchPlan) -> Array:
    """Return the batch as a (batch, height, width, 3) uint8 array."""
    batch = np.full((len(plan.flipped), *plan.size[::-1], 3), PAD_VALUE, np.uint8)
    levels = select_pyramid_levels(plan.tiles.scales)
    for batch_index, image_index, window, scale, origin, level in zip(*plan.tiles, levels, strict=True):
        left, top, right, bottom = window.tolist()
        image = plan.images[image_index]
        pixels = image.load_pixels()
        for _ in range(level):
            pixels = halve_image(pixels)
        scale = scale * image.size / pixels.shape[1::-1]
        # Box coordinates refer to pixel edges, OpenCV's to pixel centers.
        matrix = np.column_stack([np.diag(scale), origin + (scale - 1) / 2 - (left, top)])
        batch[batch_index, top:bottom, left:right] = cv2.warpAffine(
            pixels, matrix, (right - left, bottom - top), borderMode=cv2.BORDER_REPLICATE
        )
    for pixels, flipped, colors, lut in zip(
        batch, plan.flipped, plan.color_matrices, plan.gamma_luts, strict=True
    ):
        cv2.LUT(cv2.transform(cv2.flip(pixels, 1) if flipped else pixels, colors), lut, pixels)
    return batch
