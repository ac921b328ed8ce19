"""How an image becomes the network's input: resized whole, or as a band beside a coarse copy."""

import math
from typing import NamedTuple, Self

import cv2
import numpy as np
from pydantic import BaseModel

from kerbsight.structures.boxes import MAX_STRIDE, compute_box_sizes, compute_pairwise_iou
from kerbsight.structures.class_map import IGNORE_LABEL
from kerbsight.utils.arrays import Array
from kerbsight.utils.image_io import compute_resized_shape, resize_image

NATIVE_SCALE_TOLERANCE = 0.05
"""A band whose scale is this close to 1 is copied, not resampled."""
BORDER_PIXELS = 2
"""A box this close to the band's top or bottom is truncated by it."""
MIN_COARSE_SIZE = 10
"""In input pixels. A smaller object in the coarse copy is an ignore region in training."""
COMPLETION_IOU, MAX_COMPLETION_CANDIDATES = 0.45, 100
"""A truncated box is completed from a top-scoring coarse box that has this IoU with it within the band."""
MAX_TRUNCATED_HEIGHT_FRACTION = 0.6
"""A taller box, relative to the band, is dropped if it remains truncated."""
TRUNCATED_SCORE_WEIGHT = 0.9
COARSE_SCORE_WEIGHT = 0.7
"""For a coarse box that the band shows whole."""


class Band(BaseModel, frozen=True):
    """The rows that hold the small objects, as fractions of the image's height."""

    top: float
    bottom: float
    zoom: float
    """The band's scale, relative to that of one pass at the model's `input_size`."""

    def adjust(self, shift: float, height_factor: float) -> Self:
        """Return a band that is `shift` lower and `height_factor` times as tall."""
        center, radius = (self.top + self.bottom) / 2 + shift, (self.bottom - self.top) / 2 * height_factor
        return self.model_copy(update={"top": center - radius, "bottom": center + radius})


class InputPass(NamedTuple):
    """An image region of `image_size` from row `top`, resized to `size` at input column `left`."""

    image_size: tuple[int, int]
    size: tuple[int, int]
    top: int = 0
    left: int = 0

    @property
    def scales(self) -> Array:
        """Input pixels per image pixel, for the 4 coordinates of a box."""
        return np.tile(np.divide(self.size, self.image_size), 2)

    def render(self, image: Array) -> Array:
        return resize_image(image[self.top : self.top + self.image_size[1]], self.size)

    def project_boxes(self, boxes: Array) -> Array:
        """Convert from image pixels to input pixels, clipping to the pass."""
        return ((boxes - [0, self.top] * 2) * self.scales).clip(0, self.size * 2) + [self.left, 0] * 2

    def restore_boxes(self, boxes: Array) -> Array:
        """Convert from input pixels to image pixels, clipping to the region."""
        return ((boxes - [self.left, 0] * 2) / self.scales).clip(0, self.image_size * 2) + [0, self.top] * 2


class ResizeLayout(NamedTuple):
    """One pass: the whole image at its own aspect ratio. Sizes are (width, height)."""

    image_size: tuple[int, int]
    size: tuple[int, int]

    @property
    def passes(self) -> tuple[InputPass]:
        return (InputPass(self.image_size, self.size),)

    def render(self, image: Array) -> Array:
        return resize_image(image, self.size)

    def project_boxes(self, boxes: Array, labels: Array) -> tuple[Array, Array]:
        """Return the training targets in input pixels."""
        return self.passes[0].project_boxes(boxes), labels

    def restore_boxes(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        """Return (n, 4) candidates in image pixels, and their (n,) scores."""
        return self.passes[0].restore_boxes(boxes), scores


class BandLayout(NamedTuple):
    """Two passes in one input: image rows `top` to `bottom` on the left, the whole image on the right."""

    image_size: tuple[int, int]
    size: tuple[int, int]
    top: int
    bottom: int
    band_width: int

    @property
    def passes(self) -> tuple[InputPass, InputPass]:
        """The band and the coarse copy."""
        width, height = self.size
        return (
            InputPass((self.image_size[0], self.bottom - self.top), (self.band_width, height), top=self.top),
            InputPass(self.image_size, (width - self.band_width, height), left=self.band_width),
        )

    def render(self, image: Array) -> Array:
        return cv2.hconcat([input_pass.render(image) for input_pass in self.passes])

    def project_boxes(self, boxes: Array, labels: Array) -> tuple[Array, Array]:
        """Return the training targets of both passes. An object that a pass cannot resolve is ignored."""
        band_boxes, coarse_boxes = (input_pass.project_boxes(boxes) for input_pass in self.passes)
        is_ignored = np.concatenate(
            [~self.contains_boxes(boxes), compute_box_sizes(coarse_boxes).max(axis=1) < MIN_COARSE_SIZE]
        )
        boxes = np.concatenate([band_boxes, coarse_boxes])
        is_visible = compute_box_sizes(boxes).min(axis=1) > 0
        return boxes[is_visible], np.where(is_ignored, IGNORE_LABEL, np.tile(labels, 2))[is_visible]

    def restore_boxes(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        """Return (n, 4) candidates in image pixels, and their (n,) scores, weighted by pass."""
        band, coarse = self.passes
        is_band = boxes[:, 0] + boxes[:, 2] < 2 * self.band_width
        boxes = np.where(is_band[:, None], band.restore_boxes(boxes), coarse.restore_boxes(boxes))
        is_contained = self.contains_boxes(boxes)
        is_truncated = is_band & ~is_contained
        coarse_scores = np.where(is_band | is_contained, 0, scores)
        if is_truncated.any() and coarse_scores.any():
            top_indices = np.argsort(-coarse_scores, kind="stable")[:MAX_COMPLETION_CANDIDATES]
            boxes[is_truncated], is_completed = self._complete_boxes(
                boxes[is_truncated], boxes[top_indices], coarse_scores[top_indices]
            )
            is_truncated[np.flatnonzero(is_truncated)[is_completed]] = False
        is_small = compute_box_sizes(boxes)[:, 1] < MAX_TRUNCATED_HEIGHT_FRACTION * (self.bottom - self.top)
        weights = np.where(~is_band & is_contained, COARSE_SCORE_WEIGHT, 1)
        weights = np.where(is_truncated, TRUNCATED_SCORE_WEIGHT * is_small, weights)
        return boxes, scores * weights.astype(np.float32)

    @property
    def inner_limits(self) -> tuple[float, float]:
        """The minimum top and the maximum bottom of a box that the band does not truncate."""
        margin, height = BORDER_PIXELS * (self.bottom - self.top) / self.size[1], self.image_size[1]
        return (
            self.top + margin if self.top else -math.inf,
            self.bottom - margin if self.bottom < height else math.inf,
        )

    def contains_boxes(self, boxes: Array) -> Array:
        """Return a mask of the boxes, in image pixels, that the band shows whole."""
        min_top, max_bottom = self.inner_limits
        return (boxes[:, 1] >= min_top) & (boxes[:, 3] <= max_bottom)

    def _complete_boxes(self, boxes: Array, coarse_boxes: Array, coarse_scores: Array) -> tuple[Array, Array]:
        """Return `boxes` with each truncated edge from the best coarse match, and a mask of the matched."""
        visible_boxes = coarse_boxes.clip([0, self.top] * 2, [self.image_size[0], self.bottom] * 2)
        ious = compute_pairwise_iou(boxes, visible_boxes)
        qualities = np.where(ious > COMPLETION_IOU, ious * coarse_scores, 0)
        is_matched, (min_top, max_bottom) = qualities.any(axis=1), self.inner_limits
        completed_boxes, matches = boxes.copy(), coarse_boxes[qualities.argmax(axis=1)]
        for column, is_truncated in ((1, boxes[:, 1] < min_top), (3, boxes[:, 3] > max_bottom)):
            np.copyto(completed_boxes[:, column], matches[:, column], where=is_truncated & is_matched)
        return completed_boxes, is_matched


InputLayout = ResizeLayout | BandLayout


def create_layout(image_size: tuple[int, int], input_size: int, band: Band | None) -> InputLayout:
    """Return the layout for an image of (width, height). A band's layout needs no padding."""
    width, height = image_size
    if band is None:
        return ResizeLayout(image_size, compute_resized_shape(width, height, input_size))
    scale = band.zoom * input_size / max(image_size)
    if abs(scale - 1) < NATIVE_SCALE_TOLERANCE:
        scale = 1
    input_height = _round_to_stride(scale * (band.bottom - band.top) * height)
    row_count = min(height, max(1, round(input_height / scale)))
    top = min(max(0, round(((band.top + band.bottom) * height - row_count) / 2)), height - row_count)
    band_width = round(scale * width)
    input_width = _round_to_stride(band_width + max(MAX_STRIDE, width * input_height / height))
    return BandLayout(image_size, (input_width, input_height), top, top + row_count, band_width)


def has_same_aspect_ratio(size: tuple[int, int], other_size: tuple[int, int]) -> bool:
    """Whether two (width, height) sizes can be from one camera: their aspect ratios differ by under 3%."""
    return abs(size[0] * other_size[1] / (size[1] * other_size[0]) - 1) < 0.03


def _round_to_stride(length: float) -> int:
    return MAX_STRIDE * max(1, round(length / MAX_STRIDE))
