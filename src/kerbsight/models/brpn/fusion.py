"""Fusion of several backbone feature maps into one (the paper's Fig. 4)."""

from torch import Tensor, nn

from kerbsight.models.layers.convolution import make_conv_block, make_separable_conv


def make_spatial_block(channels: int, depthwise: bool) -> nn.Sequential:
    """Return a 3x3 convolution block, which is depthwise separable if `depthwise`."""
    if depthwise:
        return make_separable_conv(channels)
    return make_conv_block(channels, channels, 3, activation=nn.ReLU)


class FeatureFusion(nn.Module):
    """Resamples the feature maps to `stride`, and sums their 1x1 projections.

    This equals a 1x1 convolution of the concatenated maps, but each projection runs before upsampling.
    """

    def __init__(self, in_channels: list[int], strides: tuple[int, ...], channels: int, stride: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList()
        for width, in_stride in zip(in_channels, strides, strict=True):
            self.branches.append(
                nn.Sequential(
                    nn.MaxPool2d(stride // in_stride) if in_stride < stride else nn.Identity(),
                    make_conv_block(width, channels, activation=None),
                    nn.Upsample(scale_factor=in_stride / stride) if in_stride > stride else nn.Identity(),
                )
            )

    def forward(self, levels: list[Tensor]) -> Tensor:
        first, *others = (branch(level) for branch, level in zip(self.branches, levels, strict=True))
        return sum(others, first).relu()
