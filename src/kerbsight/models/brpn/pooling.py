"""Enhanced pooling (the paper's Fig. 6): each RoI pooled at several sizes, reduced and concatenated."""

import torch
from torch import Tensor, nn
from torchvision.ops import roi_align, roi_pool

from kerbsight.config.schema import BrpnModelSettings


class EnhancedPooling(nn.Module):
    def __init__(self, settings: BrpnModelSettings) -> None:
        super().__init__()
        self._settings = settings
        self.reductions = nn.ModuleList(
            nn.Conv2d(settings.channels, settings.pool_channels, 1) for _ in settings.pools
        )
        self.output_features = settings.pool_channels * sum(
            width * height for width, height in settings.pools
        )

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        """Return (roi_count, output_features) features for `rois` of (batch index, x1, y1, x2, y2)."""
        scale, parts = 1 / self._settings.finest_stride, []
        for reduction, (width, height) in zip(self.reductions, self._settings.pools, strict=True):
            if self._settings.roi_align:
                # Both steps are linear, so reducing first is equivalent, and samples fewer channels.
                pooled = roi_align(reduction(features).float(), rois, (height, width), scale, 1, aligned=True)
            else:
                # A matrix product, since INT8 export quantizes every ancestor of a convolution.
                weight, bias = reduction.get_parameter("weight").flatten(1), reduction.get_parameter("bias")
                pooled = roi_pool(features.float(), rois, (height, width), scale)
                pooled = weight @ pooled.flatten(2) + bias[:, None]
            parts.append(pooled.flatten(1))
        return torch.cat(parts, dim=1).relu()
