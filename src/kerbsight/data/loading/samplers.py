"""The two layouts of a training sample: object-centered crops, and WOG-YOLO's mosaic of whole images."""

import numpy as np

from kerbsight.config.schema import MIN_INPUT_SIZE, AugmentSettings
from kerbsight.data.loading.augmentation import Tiles
from kerbsight.data.loading.hard_negatives import HardNegativePool, sample_weighted
from kerbsight.data.loading.image_table import ImageTable, expand_counts
from kerbsight.structures.boxes import compute_box_sizes, round_up_to_stride
from kerbsight.utils.arrays import Array

MIN_CROP_SIZE = (224, 128)
HARD_NEGATIVE_ZOOM = 1.2
"""A false positive would disappear at a very different scale."""
MAX_GRID_SIZE = 4
GRID_JITTER = 0.3
"""The maximum shift of a border between two tiles, as a fraction of a tile."""


def choose_crop_size(table: ImageTable) -> tuple[int, int]:
    """Return a (width, height) that fits 90% of the objects, up to a typical image's padded size."""
    object_sizes = compute_box_sizes(table.boxes[table.labels >= 0])
    large_size = np.quantile(object_sizes, 0.9, axis=0) if len(object_sizes) else np.zeros(2)
    crop_size = [round_up_to_stride(length) for length in np.maximum(1.1 * large_size, MIN_CROP_SIZE)]
    image_size = [
        max(MIN_INPUT_SIZE, round_up_to_stride(length)) for length in np.median(table.sizes, axis=0)
    ]
    width, height = np.minimum(crop_size, image_size).astype(int).tolist()
    return width, height


class ObjectCropSampler:
    """Samples that are one crop or a grid of crops, most of them around an object.

    Road images are mostly background, so whole images would spend most of the computation on it.
    `class_weights` multiplies the sampling probability of each label.
    """

    def __init__(
        self,
        table: ImageTable,
        settings: AugmentSettings,
        size: tuple[int, int],
        class_weights: Array | None,
        hard_negatives: HardNegativePool | None,
    ) -> None:
        self.size = size
        self._table = table
        self._settings = settings
        self._hard_negatives = hard_negatives
        self._typical_image_size = np.median(table.sizes, axis=0)
        self._object_rows = np.flatnonzero(table.labels >= 0)
        labels = table.labels[self._object_rows]
        weights = _compute_object_weights(labels, table.image_indices[self._object_rows], settings.balance)
        if class_weights is not None:
            weights = weights * class_weights[labels]
        self._cumulative_weights = np.cumsum(weights)

    def sample_tiles(self, batch_size: int, rng: np.random.Generator) -> Tiles:
        settings, table = self._settings, self._table
        is_negative = np.zeros(batch_size, bool)
        if self._hard_negatives and not self._hard_negatives.is_empty:
            is_negative = rng.random(batch_size) < settings.false_alarms
        exponents = rng.uniform(-1, 1, batch_size)
        default_zooms = (1 + settings.scale) ** (exponents - settings.zoom_out)
        zooms = np.where(is_negative, HARD_NEGATIVE_ZOOM**exponents, default_zooms)
        grids = np.where(is_negative[:, None], 1, self._sample_grids(zooms, rng))
        batch_indices, windows = self._sample_windows(grids, rng)

        tile_count, is_negative = len(batch_indices), is_negative[batch_indices]
        aspect_exponents = np.where(is_negative, 0, rng.uniform(-1, 1, tile_count))
        scales = zooms[batch_indices, None] * (1 + settings.aspect) ** np.outer(aspect_exponents, [0.5, -0.5])
        # Each tile shows a target box: a whole image, an object or a hard negative.
        image_indices = rng.integers(len(table.sizes), size=tile_count)
        targets = np.hstack([np.zeros((tile_count, 2)), table.sizes[image_indices]])
        if len(self._object_rows):
            is_object = rng.random(tile_count) < settings.object_share
            rows = self._object_rows[sample_weighted(self._cumulative_weights, int(is_object.sum()), rng)]
            image_indices[is_object], targets[is_object] = table.image_indices[rows], table.boxes[rows]
        if self._hard_negatives:
            negatives = self._hard_negatives.sample_negatives(int(is_negative.sum()), rng)
            image_indices[is_negative], targets[is_negative] = negatives

        min_corners = targets[:, 2:] * scales - compute_box_sizes(windows)
        corners = min_corners + (targets[:, :2] * scales - min_corners) * rng.random((tile_count, 2))
        margins = table.sizes[image_indices] * scales - compute_box_sizes(windows)
        corners = corners.clip(np.minimum(margins, 0), np.maximum(margins, 0))
        return Tiles(batch_indices, image_indices, windows, scales, windows[:, :2] - corners)

    def _sample_grids(self, zooms: Array, rng: np.random.Generator) -> Array:
        """Return each sample's column and row counts. Small images get as many tiles as fill the crop."""
        if not self._settings.mosaic:
            return np.ones((len(zooms), 2), int)
        tile_counts = (self.size / (zooms[:, None] * self._typical_image_size) + 0.25).round()
        is_mosaic = rng.random((len(zooms), 1)) < self._settings.mosaic
        return tile_counts.clip(np.where(is_mosaic, 2, 1), MAX_GRID_SIZE).astype(int)

    def _sample_windows(self, grids: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the batch index and the window of each cell of the jittered grids."""
        steps = np.arange(MAX_GRID_SIZE + 1)
        is_inner = (steps > 0) & (steps < grids[..., None])
        shifts = np.where(is_inner, rng.uniform(-GRID_JITTER, GRID_JITTER, is_inner.shape), 0)
        borders = ((steps + shifts) * (self.size / grids)[..., None]).round()
        batch_indices, cell_indices = expand_counts(grids.prod(axis=1))
        rows, columns = np.divmod(cell_indices, grids[batch_indices, 0])
        border_indices = np.column_stack([columns, rows, columns + 1, rows + 1])
        return batch_indices, borders[batch_indices[:, None], [0, 1, 0, 1], border_indices]


class MosaicSampler:
    """Four vertical stacks of whole images that meet at a random point of a square."""

    def __init__(self, table: ImageTable, settings: AugmentSettings) -> None:
        self._table = table
        self._settings = settings
        length = round_up_to_stride(table.sizes[0].max())
        self.size = (length, length)

    def sample_tiles(self, batch_size: int, rng: np.random.Generator) -> Tiles:
        shape = (batch_size, 4, self._settings.stack)
        zooms = 1 + self._settings.scale * rng.uniform(-1, 1, (batch_size, 1, 1))
        center_x, center_y = rng.uniform(0, self.size[0], (2, batch_size, 1, 1))
        image_indices = rng.integers(len(self._table.sizes), size=shape)
        widths, heights = np.moveaxis(self._table.sizes[image_indices], -1, 0)
        scales = zooms * widths[..., :1] / widths
        is_left, is_above = np.divmod(np.arange(4)[:, None], 2)
        stack_ends = np.cumsum(scales * heights, axis=2)
        lefts = center_x - np.where(is_left, scales * widths, 0)
        tops = center_y + np.where(is_above, -stack_ends, stack_ends - scales * heights)
        return Tiles(
            batch_indices=np.indices(shape)[0].ravel(),
            image_indices=image_indices.ravel(),
            windows=np.tile([0, 0, *self.size], (scales.size, 1)),
            scales=np.tile(scales.reshape(-1, 1), 2),
            origins=np.column_stack([lefts.ravel(), tops.ravel()]),
        )


def _compute_object_weights(labels: Array, image_indices: Array, balance: float) -> Array:
    """Return sampling weights. Objects of one class in one image are down-weighted: a crop shows several."""
    _, groups, group_sizes = np.unique(
        [image_indices, labels], axis=1, return_inverse=True, return_counts=True
    )
    weights = group_sizes[groups] ** -0.5
    return weights * np.bincount(labels)[labels] ** (1.0 - balance) / np.bincount(labels, weights)[labels]
