"""The detector interface that the trainer, the exporter and the tuner use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kerbsight.structures.class_map import CLASS_MASK_STRIDE, IGNORE_LABEL
from kerbsight.utils.arrays import Array


class Targets(NamedTuple):
    """One row per box: (x1, y1, x2, y2) in input pixels, class index or IGNORE_LABEL, and batch index."""

    boxes: Tensor
    labels: Tensor
    batch_indices: Tensor
    class_masks: Tensor | None = None
    """(batch, rows, columns, class_count), in cells of CLASS_MASK_STRIDE pixels: False where a class is not
    labeled, and so is not background. None if every class is labeled everywhere."""

    def drop_ignore_regions(self) -> Targets:
        is_object = self.labels != IGNORE_LABEL
        return Targets(self.boxes[is_object], self.labels[is_object], self.batch_indices[is_object])

    def slice_batch(self, start: int, end: int) -> Targets:
        """Return the targets of `images[start:end]`."""
        mask = (self.batch_indices >= start) & (self.batch_indices < end)
        class_masks = None if self.class_masks is None else self.class_masks[start:end]
        return Targets(self.boxes[mask], self.labels[mask], self.batch_indices[mask] - start, class_masks)

    def pad_rows(self, row_count: int) -> Targets:
        """Return the targets padded to `row_count` rows with empty ignore regions, which change no loss."""
        padding = row_count - len(self.labels)
        return Targets(
            pad(self.boxes, (0, 0, 0, padding)),
            pad(self.labels, (0, padding), value=IGNORE_LABEL),
            pad(self.batch_indices, (0, padding)),
            self.class_masks,
        )

    def get_class_mask(self, batch_indices: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
        """Return the (..., class_count) `class_masks` at points in input pixels. The arguments broadcast."""
        assert self.class_masks is not None
        _, row_count, column_count, _ = self.class_masks.shape
        rows = (ys / CLASS_MASK_STRIDE).long().clamp(0, row_count - 1)
        return self.class_masks[
            batch_indices, rows, (xs / CLASS_MASK_STRIDE).long().clamp(0, column_count - 1)
        ]

    def resample_class_masks(self, batch_size: int, height: int, width: int, stride: int) -> Tensor:
        """Return `class_masks` at the cell centers of a feature map, as (cell_count, class_count)."""
        indices, ys, xs = (
            torch.arange(size, device=self.boxes.device) for size in (batch_size, height, width)
        )
        return self.get_class_mask(
            indices[:, None, None], (xs + 0.5) * stride, (ys[:, None] + 0.5) * stride
        ).flatten(0, 2)

    def compute_valid_mask(self, batch_size: int, height: int, width: int, stride: int) -> Tensor:
        """Return a (batch_size, height, width) mask: 0 where a cell overlaps an ignore region, else 1."""
        left, top, right, bottom = (self.boxes / stride).unbind(1)
        xs = torch.stack([left.floor(), right.ceil()]).clamp(0, width).long()
        ys = torch.stack([top.floor(), bottom.ceil()]).clamp(0, height).long()
        # A 2D difference array: cumulative sums of a region's four signed corners fill its rectangle.
        corners = (self.batch_indices * (height + 1) + ys[:, None]) * (width + 1) + xs
        ignored = (self.labels == IGNORE_LABEL).float()
        differences = self.boxes.new_zeros(batch_size, height + 1, width + 1)
        signs = torch.cat([ignored, -ignored, -ignored, ignored])
        differences.view(-1).index_add_(0, corners.flatten(), signs)
        return (differences.cumsum(1).cumsum(2)[:, :-1, :-1] == 0).float()


class Detector(nn.Module, ABC):
    """A detection network. Images are (batch, height, width, 3) uint8 BGR, padded to multiples of 32."""

    has_data_dependent_outputs = False
    """Whether the network applies top-k or NMS itself, so that rounding can change its set of candidates."""
    supports_cuda_graph = False
    """Whether `compute_losses` has static shapes and no host synchronization, as graph capture needs."""
    supports_batch_sharding = False
    """Whether `compute_losses` draws no random numbers and reads no buffer that changes in training."""

    @abstractmethod
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return pre-NMS (batch, n, 4) boxes in input pixels and (batch, n, class_count) scores."""

    @abstractmethod
    def compute_losses(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return the weighted loss terms by name. Training minimizes their sum."""

    @abstractmethod
    def get_output_channel_keys(self, classes: Sequence[str]) -> list[Hashable]:
        """Return a key for each output channel of the `head*` layers, by which fine-tuning matches them."""

    def initialize_priors(self, object_sizes: Array) -> None:
        """Initialize anchors and output biases from the (n, 2) widths and heights of the training boxes."""

    def load_pretrained(self, get_images: Callable[[], Tensor]) -> None:
        """Load the pretrained backbone, if any. `get_images` returns a batch for channel pruning."""

    def fit_non_gradient_parameters(
        self, batches: Iterator[tuple[Tensor, Targets]], progress: float, interval_steps: int
    ) -> dict[str, Tensor]:
        """Return state dict entries for the parameters that are fitted without gradients, if any.

        Args:
            batches: An unbounded iterator of training batches.
            progress: The completed fraction of the schedule.
            interval_steps: The number of optimizer steps between two calls.
        """
        return {}

    def get_lr_factor(self, parameter_name: str) -> float:
        """Return the multiplier of the learning rate for a parameter."""
        return 1.0


def convert_to_nchw(images: Tensor) -> Tensor:
    """Return NHWC `images` as (batch, 3, height, width) floats in channels-last memory format."""
    return images.permute(0, 3, 1, 2).float()


def make_grid_points(features: Tensor, axis: int = -1) -> Tensor:
    """Return the column and row of each cell of a (..., height, width) map, stacked along `axis`."""
    ys, xs = (torch.arange(size, device=features.device, dtype=torch.float32) for size in features.shape[-2:])
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), axis)
