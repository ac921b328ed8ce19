"""An FPN of depthwise separable convolutions, with an anchor-free head on each level."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from kerbsight.config.schema import KerbSettings
from kerbsight.models.backbones.timm_backbone import BackboneDetector
from kerbsight.models.base import Targets, make_grid_points
from kerbsight.models.kerb.loss import MAX_OBJECT_CELLS, compute_kerb_losses, decode_boxes
from kerbsight.models.layers.convolution import make_conv_block, make_separable_conv, upsample_nearest
from kerbsight.models.mixed_precision import Float32Conv2d
from kerbsight.utils.arrays import Array

PRIOR_SCORE = 0.005


class Kerb(BackboneDetector):
    """The kerb detector. `laterals` and `blends` are the lateral and output convolutions of the FPN."""

    supports_cuda_graph = True
    supports_batch_sharding = True

    def __init__(self, settings: KerbSettings, class_count: int) -> None:
        fpn_strides = [stride for stride in (4, 8, 16, 32) if stride >= settings.model.stride]
        super().__init__(settings.model, fpn_strides)
        self._settings = settings
        channels = settings.model.channels
        self.laterals = nn.ModuleList(
            make_conv_block(in_channels, channels, activation=None) for in_channels in self.backbone.channels
        )
        self.blends = nn.ModuleList(make_separable_conv(channels) for _ in self.backbone.channels)
        self.strides = [settings.model.stride << level for level in range(settings.model.heads)]
        self.towers = nn.ModuleList(
            make_separable_conv(channels) if stride > 4 else nn.Identity() for stride in self.strides
        )
        self.heads = nn.ModuleList(Float32Conv2d(channels, 4 + class_count, 1) for _ in self.strides)

    @torch.no_grad()
    def initialize_priors(self, object_sizes: Array) -> None:
        median_size = torch.from_numpy(object_sizes).median(dim=0).values
        for head, stride in zip(self.heads, self.strides, strict=True):
            size_in_cells = (
                (median_size / self.strides[0]).clamp(max=MAX_OBJECT_CELLS).maximum(median_size / stride)
            )
            nn.init.normal_(head.get_parameter("weight"), std=0.01)
            bias = head.get_parameter("bias")
            bias[4:] = math.log(PRIOR_SCORE / (1 - PRIOR_SCORE))
            bias[:4] = (size_in_cells / 2 + 0.5).log().repeat(2)

    def get_output_channel_keys(self, classes: Sequence[str]) -> list[Hashable]:
        return [*range(4), *classes]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self._compute_head_outputs(images)
        # ONNX Runtime vectorizes over the last axis, so it holds the cells and not the 4 coordinates.
        predictions = torch.cat([output.flatten(2) for output in outputs], dim=2)
        grids = [make_grid_points(output, axis=0).flatten(1) + 0.5 for output in outputs]
        strides = [
            torch.full_like(grid[:1], stride) for grid, stride in zip(grids, self.strides, strict=True)
        ]
        boxes = decode_boxes(predictions[:, :4], torch.cat(grids, dim=1)[None], axis=1) * torch.cat(
            strides, 1
        )
        return boxes.transpose(1, 2), predictions[:, 4:].sigmoid().transpose(1, 2)

    def compute_losses(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        outputs = [output.permute(0, 2, 3, 1) for output in self._compute_head_outputs(images)]
        return compute_kerb_losses(outputs, self.strides, targets, self._settings.loss)

    def _compute_head_outputs(self, images: Tensor) -> list[Tensor]:
        """Return a (batch, 4 + class_count, height, width) tensor per stride."""
        stages = list(zip(self.backbone(images), self.laterals, self.blends, strict=True))
        levels: list[Tensor] = []
        for features, lateral, blend in reversed(stages):
            merged = lateral(features) + upsample_nearest(levels[0]) if levels else lateral(features)
            levels.insert(0, blend(merged))
        return [
            head(tower(level)) for head, tower, level in zip(self.heads, self.towers, levels, strict=False)
        ]
