"""A CSP backbone, a PAN neck and anchor heads. Settings select G-YOLO or its YOLOv5s-style baseline."""

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from kerbsight.config.schema import YoloSettings
from kerbsight.models.anchors import cluster_anchors
from kerbsight.models.base import Detector, Targets, convert_to_nchw, make_grid_points
from kerbsight.models.gyolo.blocks import C3, SPPF
from kerbsight.models.gyolo.loss import compute_yolo_losses, decode_boxes
from kerbsight.models.layers.convolution import make_conv_block, upsample_nearest
from kerbsight.utils.arrays import Array

BASE_CHANNELS = (64, 128, 256, 512, 1024)
STAGE_DEPTHS = (1, 2, 3, 1)
ANCHORS_PER_CELL = 3
PRIOR_OBJECTS_PER_PIXEL = 8 / 640**2
"""The object density that initializes the objectness bias."""


class GYolo(Detector):
    """G-YOLO. `reducers` are the lateral convolutions of the neck, and `shrinkers` downsample in it."""

    anchors: Tensor

    def __init__(self, settings: YoloSettings, class_count: int) -> None:
        super().__init__()
        model = settings.model
        self._loss_settings = settings.loss
        self._class_count = class_count
        self.strides = (4, 8, 16, 32) if model.fourth_head else (8, 16, 32)
        widths = [math.ceil(width * model.width / 8) * 8 for width in BASE_CHANNELS]

        self.stem = make_conv_block(3, widths[0], 6, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(
                make_conv_block(in_channels, out_channels, 3, 2),
                C3(out_channels, out_channels, depth, ghost=model.ghost_backbone, residual=True),
            )
            for (in_channels, out_channels), depth in zip(pairwise(widths), STAGE_DEPTHS, strict=True)
        )
        self.pool = SPPF(widths[-1])

        def make_neck_block(in_channels: int, out_channels: int) -> C3:
            return C3(in_channels, out_channels, 1, ghost=model.ghost_neck, residual=False)

        levels = widths[-len(self.strides) :]
        width_pairs = list(pairwise(levels))
        self.reducers = nn.ModuleList(make_conv_block(coarse, fine) for fine, coarse in reversed(width_pairs))
        self.top_down = nn.ModuleList(make_neck_block(2 * fine, fine) for fine, _ in reversed(width_pairs))
        self.shrinkers = nn.ModuleList(make_conv_block(fine, fine, 3, 2) for fine, _ in width_pairs)
        self.bottom_up = nn.ModuleList(make_neck_block(2 * fine, coarse) for fine, coarse in width_pairs)
        self.heads = nn.ModuleList(
            nn.Conv2d(width, ANCHORS_PER_CELL * (5 + class_count), 1) for width in levels
        )
        self.register_buffer("anchors", torch.ones(len(self.strides), ANCHORS_PER_CELL, 2))

    @torch.no_grad()
    def initialize_priors(self, object_sizes: Array) -> None:
        anchors = cluster_anchors(object_sizes, len(self.strides) * ANCHORS_PER_CELL)
        self.anchors.copy_(torch.from_numpy(anchors).view_as(self.anchors))
        for head, stride in zip(self.heads, self.strides, strict=True):
            bias = head.get_parameter("bias").view(ANCHORS_PER_CELL, -1)
            bias[:, 4] = math.log(PRIOR_OBJECTS_PER_PIXEL * stride**2)
            bias[:, 5:] = -math.log(max(self._class_count - 1, 0.1))

    def get_output_channel_keys(self, classes: Sequence[str]) -> list[Hashable]:
        return [(anchor, key) for anchor in range(ANCHORS_PER_CELL) for key in (*range(5), *classes)]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        boxes, scores = [], []
        outputs = self._compute_head_outputs(images)
        for output, anchors, stride in zip(outputs, self.anchors, self.strides, strict=True):
            grid_points = make_grid_points(output[..., 0, 0])[:, :, None]
            boxes.append(decode_boxes(output[..., :4], grid_points, anchors, stride).flatten(1, 3))
            scores.append((output[..., 4:5].sigmoid() * output[..., 5:].sigmoid()).flatten(1, 3))
        return torch.cat(boxes, dim=1), torch.cat(scores, dim=1)

    def compute_losses(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        outputs = [output.float() for output in self._compute_head_outputs(images)]
        return compute_yolo_losses(outputs, self.anchors, self.strides, targets, self._loss_settings)

    def _compute_head_outputs(self, images: Tensor) -> list[Tensor]:
        """Return a (batch, height, width, ANCHORS_PER_CELL, 5 + class_count) tensor per stride."""
        features = self.stem(convert_to_nchw(images) / 255)
        skips = []
        for stage in self.stages:
            features = stage(features)
            skips.append(features)
        features = self.pool(skips.pop())
        reduced = []
        for reducer, block in zip(self.reducers, self.top_down, strict=True):
            reduced.append(reducer(features))
            features = block(torch.cat([upsample_nearest(reduced[-1]), skips.pop()], dim=1))
        levels = [features]
        for downsample, block in zip(self.shrinkers, self.bottom_up, strict=True):
            levels.append(block(torch.cat([downsample(levels[-1]), reduced.pop()], dim=1)))
        outputs = [head(level).permute(0, 2, 3, 1) for head, level in zip(self.heads, levels, strict=True)]
        return [
            output.reshape(*output.shape[:3], ANCHORS_PER_CELL, 5 + self._class_count) for output in outputs
        ]
