"""Rendering augmented batches on a GPU, from image pyramids that stay in its memory."""

import numpy as np
import torch
from torch import Tensor

from kerbsight.data.loading.augmentation import PYRAMID_LEVELS, BatchPlan, halve_image, select_pyramid_levels
from kerbsight.data.loading.image_table import expand_counts
from kerbsight.data.loading.training_images import TrainingImage
from kerbsight.structures.boxes import PAD_VALUE
from kerbsight.utils.arrays import Array


class GpuBatchRenderer:
    """Gives the pixels of `render_on_cpu`, up to rounding."""

    def __init__(self, images: list[TrainingImage], device: torch.device) -> None:
        self._device = device
        self._image_rows = {image: row for row, image in enumerate(images)}
        image_sizes = np.array([image.size for image in images])
        self._level_sizes = (image_sizes[:, None] >> np.arange(PYRAMID_LEVELS)[:, None]).clip(min=1)
        pixel_counts = self._level_sizes.prod(axis=2)
        self._offsets = pixel_counts.cumsum().reshape(pixel_counts.shape) - pixel_counts
        self._pixels = torch.empty(int(pixel_counts.sum()), 3, dtype=torch.uint8, device=device)
        for image, offset in zip(images, self._offsets[:, 0].tolist(), strict=True):
            pyramid = [image.load_pixels()]
            while len(pyramid) < PYRAMID_LEVELS:
                pyramid.append(halve_image(pyramid[-1]))
            pixels = np.concatenate([level.reshape(-1, 3) for level in pyramid])
            self._pixels[offset : offset + len(pixels)] = torch.from_numpy(pixels)

    def __call__(self, plan: BatchPlan) -> Tensor:
        """Return the batch as a (batch, height, width, 3) uint8 tensor."""
        windows, scales, origins, level_sizes, offsets = self._upload_tiles(plan)
        flipped, color_matrices, gamma_luts = map(
            self._upload, (plan.flipped, plan.color_matrices.astype(np.float32), plan.gamma_luts)
        )
        xs, ys = (torch.arange(length, device=self._device) + 0.5 for length in plan.size)
        xs = torch.where(flipped[:, None, None], xs.flip(0), xs)

        def map_axis(centers: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            """Per tile and output coordinate: a window mask, two source indices and their blend weight."""
            mask = (centers > windows[..., axis, None]) & (centers < windows[..., axis + 2, None])
            source = (centers - origins[..., axis, None]) / scales[..., axis, None] - 0.5
            last = level_sizes[..., axis, None] - 1
            low, high = ((source.floor().long() + step).clamp(min=0).minimum(last) for step in (0, 1))
            return mask.float(), low, high, source % 1

        column_mask, *column_tables = map_axis(xs, 0)
        row_mask, *rows, row_weights = map_axis(ys, 1)
        row_tables = [*(offsets[..., None] + row * level_sizes[..., :1] for row in rows), row_weights]
        # The tiles are disjoint, so one matrix product gives each pixel's tile, or 0 for padding.
        numbers = torch.arange(windows.shape[1], device=self._device)
        tile_indices = ((row_mask.mT * numbers) @ column_mask).long()
        left, right, x_weight = (table.gather(1, tile_indices) for table in column_tables)
        top, bottom, y_weight = (table.mT.gather(2, tile_indices) for table in row_tables)
        upper, lower = (
            self._pixels[row + left].float().lerp_(self._pixels[row + right].float(), x_weight[..., None])
            for row in (top, bottom)
        )
        batch = upper.lerp_(lower, y_weight[..., None]).masked_fill_(tile_indices[..., None] == 0, PAD_VALUE)
        batch = (batch.flatten(1, 2) @ color_matrices.mT).round_().clamp_(0, 255).long()
        return gamma_luts.gather(1, batch.flatten(1)).view(*tile_indices.shape, 3)

    def _upload_tiles(self, plan: BatchPlan) -> list[Tensor]:
        """Return the tiles' columns as (batch, 1 + max tile count, ...). Unused rows have empty windows."""
        tiles = plan.tiles
        rows = [self._image_rows[plan.images[index]] for index in tiles.image_indices.tolist()]
        levels = select_pyramid_levels(tiles.scales)
        level_sizes = self._level_sizes[rows, levels]
        scales = tiles.scales * self._level_sizes[rows, 0] / level_sizes
        tile_counts = np.bincount(tiles.batch_indices, minlength=len(plan.flipped))
        slots = 1 + expand_counts(tile_counts)[1]
        geometry = [column.astype(np.float32) for column in (tiles.windows, scales, tiles.origins)]
        tables = []
        for column in (*geometry, level_sizes, self._offsets[rows, levels]):
            table = np.ones((len(tile_counts), 1 + tile_counts.max(), *column.shape[1:]), column.dtype)
            table[tiles.batch_indices, slots] = column
            tables.append(self._upload(table))
        return tables

    def _upload(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)


def fits_in_gpu_memory(images: list[TrainingImage], device: torch.device) -> bool:
    """Whether the pyramids, at 4 bytes per source pixel, take less than a third of the device's memory."""
    byte_count = sum(4 * image.size[0] * image.size[1] for image in images)
    return device.type == "cuda" and 3 * byte_count < torch.cuda.get_device_properties(device).total_memory
