"""Automatic mixed precision (AMP): the autocast dtype, and layers that are exempt from it."""

import torch
from torch import Tensor, nn


def select_autocast_dtype(device: torch.device, allow_cpu: bool) -> torch.dtype | None:
    """Return the 16-bit dtype for autocast on `device`, or None where float32 is faster."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if allow_cpu and torch.cpu.get_capabilities().get("avx512_bf16") else None


class Float32Conv2d(nn.Conv2d):
    """A convolution that runs in float32 under autocast."""

    def forward(self, features: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(features.device.type):
            return super().forward(features)
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.float())


class _DtypePreservingConv2d(Float32Conv2d):
    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features).to(features.dtype)


def exclude_convs_from_autocast(network: nn.Module) -> None:
    """Run strided depthwise and dilated convolutions in float32 under CPU autocast.

    In bfloat16, the backward pass of the former is 20 times slower. That of the latter reads uninitialized
    memory, and intermittently returns NaN (torch 2.14).
    """
    for layer in network.modules():
        if type(layer) is nn.Conv2d and (layer.dilation[0] > 1 or (layer.groups > 1 and layer.stride[0] > 1)):
            layer.__class__ = _DtypePreservingConv2d
