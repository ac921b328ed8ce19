"""GhostConv, SKConv, C3, G-C3 and SPPF."""

import torch
from torch import Tensor, nn

from kerbsight.models.layers.convolution import make_conv_block


class GhostConv(nn.Module):
    """A 1x1 convolution computes half of the channels, and a depthwise one derives the rest from them."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        hidden_channels = out_channels // 2
        self.primary = make_conv_block(in_channels, hidden_channels)
        self.cheap = make_conv_block(hidden_channels, hidden_channels, 3, groups=hidden_channels)

    def forward(self, features: Tensor) -> Tensor:
        primary = self.primary(features)
        return torch.cat([primary, self.cheap(primary)], dim=1)


class SKConv(nn.Module):
    """WOG-YOLO's improved selective kernel: per-channel attention over 3x3 and 5x5 receptive fields."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.near = make_conv_block(channels, channels, 3, groups=channels)
        self.far = make_conv_block(channels, channels, 3, groups=channels, dilation=2)
        squeeze_channels = max(channels // 4, 8)
        # No batch norm on the pooled vector: its statistics are undefined at batch size 1.
        self.choose = nn.Sequential(
            nn.Conv2d(channels, squeeze_channels, 1), nn.ReLU(), nn.Conv2d(squeeze_channels, channels, 1)
        )

    def forward(self, features: Tensor) -> Tensor:
        small_field, large_field = self.near(features), self.far(features)
        pooled = nn.functional.adaptive_avg_pool2d(small_field + large_field, 1)
        # A softmax over two branches is the sigmoid of their difference.
        return large_field + (small_field - large_field) * self.choose(pooled).sigmoid()


class C3(nn.Module):
    """A CSP block: half of the channels bypass the bottlenecks. With `ghost` it is G-C3."""

    def __init__(
        self, in_channels: int, out_channels: int, depth: int, *, ghost: bool, residual: bool
    ) -> None:
        super().__init__()
        hidden_channels = out_channels // 2
        self._residual = residual or ghost
        self.through = make_conv_block(in_channels, hidden_channels)
        self.around = make_conv_block(in_channels, hidden_channels)
        self.bottlenecks = nn.ModuleList(
            nn.Sequential(GhostConv(hidden_channels, hidden_channels), SKConv(hidden_channels))
            if ghost
            else nn.Sequential(
                make_conv_block(hidden_channels, hidden_channels),
                make_conv_block(hidden_channels, hidden_channels, 3),
            )
            for _ in range(depth)
        )
        self.join = make_conv_block(2 * hidden_channels, out_channels)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.through(features)
        for bottleneck in self.bottlenecks:
            hidden = hidden + bottleneck(hidden) if self._residual else bottleneck(hidden)
        return self.join(torch.cat([hidden, self.around(features)], dim=1))


class SPPF(nn.Module):
    """Fast spatial pyramid pooling: the input concatenated with three successive max poolings."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = make_conv_block(channels, channels // 2)
        self.join = make_conv_block(2 * channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        pyramid = [self.reduce(features)]
        for _ in range(3):
            pyramid.append(nn.functional.max_pool2d(pyramid[-1], 5, stride=1, padding=2))
        return self.join(torch.cat(pyramid, dim=1))
