"""Convolution blocks that more than one model uses."""

from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation

Activation = type[nn.ReLU] | type[nn.SiLU] | None


def make_conv_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    stride: int = 1,
    *,
    groups: int = 1,
    dilation: int = 1,
    activation: Activation = nn.SiLU,
) -> nn.Sequential:
    """Return a convolution, batch norm and `activation`, with this package's defaults: 1x1 and SiLU."""
    return Conv2dNormActivation(
        in_channels,
        out_channels,
        kernel_size,
        stride,
        groups=groups,
        dilation=dilation,
        activation_layer=activation,
    )


def make_separable_conv(channels: int) -> nn.Sequential:
    """Return a 3x3 depthwise convolution followed by a pointwise convolution with ReLU."""
    return nn.Sequential(
        make_conv_block(channels, channels, 3, groups=channels, activation=None),
        make_conv_block(channels, channels, activation=nn.ReLU),
    )


def upsample_nearest(features: Tensor) -> Tensor:
    return nn.functional.interpolate(features, scale_factor=2.0)
