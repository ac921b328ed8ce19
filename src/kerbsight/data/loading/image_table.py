"""The sizes and boxes of all training images as flat arrays, so that a batch is planned without a loop."""

import numpy as np

from kerbsight.data.loading.augmentation import Tiles, select_pyramid_levels
from kerbsight.data.loading.training_images import TrainingImage
from kerbsight.structures.boxes import compute_box_areas, compute_box_sizes
from kerbsight.structures.class_map import IGNORE_LABEL
from kerbsight.utils.arrays import Array

MIN_VISIBLE_FRACTION = 0.35
"""An object that is cropped to less of its area becomes an ignore region."""
MIN_DOWNSCALED_AREA = 36
"""An object with fewer pixels after downscaling by a factor above 2 becomes an ignore region."""


class ImageTable:
    """`sizes` has one row per image. `boxes`, `labels` and `image_indices` have one row per box."""

    def __init__(self, images: list[TrainingImage]) -> None:
        self.sizes = np.array([image.size for image in images])
        self.boxes = np.concatenate([image.boxes for image in images])
        self.labels = np.concatenate([image.labels for image in images])
        self._box_counts = np.array([len(image.labels) for image in images])
        self._first_rows = self._box_counts.cumsum() - self._box_counts
        self.image_indices = np.repeat(np.arange(len(images)), self._box_counts)

    def clip_tiles(self, tiles: Tiles) -> Tiles:
        """Shrink each window to the part that its image covers, and drop the empty tiles."""
        ends = tiles.origins + tiles.scales * self.sizes[tiles.image_indices]
        windows = _clip_boxes(np.hstack([tiles.origins, ends]), tiles.windows).round().astype(int)
        is_visible = (compute_box_sizes(windows) > 0).all(axis=1)
        return Tiles(*(column[is_visible] for column in tiles._replace(windows=windows)))

    def project_boxes(self, tiles: Tiles) -> tuple[Array, Array, Array]:
        """Return the visible boxes in their samples' pixels, their labels and their batch indices."""
        tile_indices, offsets = expand_counts(self._box_counts[tiles.image_indices])
        rows = self._first_rows[tiles.image_indices[tile_indices]] + offsets
        scales = tiles.scales[tile_indices]
        unclipped = self.boxes[rows] * np.tile(scales, 2) + np.tile(tiles.origins[tile_indices], 2)
        boxes = _clip_boxes(unclipped, tiles.windows[tile_indices])
        unclipped_areas = compute_box_areas(unclipped)
        is_ignored = compute_box_areas(boxes) < MIN_VISIBLE_FRACTION * unclipped_areas
        is_ignored |= (select_pyramid_levels(scales) > 0) & (unclipped_areas < MIN_DOWNSCALED_AREA)
        labels = np.where(is_ignored, IGNORE_LABEL, self.labels[rows])
        is_visible = (compute_box_sizes(boxes) > 0).all(axis=1)
        return boxes[is_visible], labels[is_visible], tiles.batch_indices[tile_indices[is_visible]]


def expand_counts(counts: Array) -> tuple[Array, Array]:
    """For groups of `counts` elements, return each element's group and its index within the group."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (counts.cumsum() - counts)[groups]


def _clip_boxes(boxes: Array, windows: Array) -> Array:
    return boxes.clip(np.tile(windows[:, :2], 2), np.tile(windows[:, 2:], 2))
