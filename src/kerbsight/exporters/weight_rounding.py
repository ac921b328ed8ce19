"""Rounding convolution weights with error compensation (GPTQ: Frantar et al., 2023) and bias correction."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn.functional import pad

from kerbsight.exporters.activations import compute_activations
from kerbsight.exporters.convolutions import Convolution, find_convolutions, select_hidden_nodes
from kerbsight.utils.arrays import Array

MAX_LEVEL = 64
"""With larger integers, the 16-bit sums of x86 processors without VNNI saturate."""
MAX_DEPTHWISE_LEVEL = 127
"""Depthwise kernels have 32-bit sums."""
MAX_PATCH_SIZE = 1200
"""The cost is quadratic in the weights per output channel, so larger kernels are left to the quantizer."""
PATCHES_PER_IMAGE = 1024
DAMPING = 0.01


def round_weights(model: onnx.ModelProto, batches: Sequence[Array]) -> dict[str, Array]:
    """Round the weights of `model` in place. Return each one's scales per output channel, by its name."""
    hidden_names = select_hidden_nodes(model.graph)
    convolutions = [
        convolution
        for name, convolution in find_convolutions(model.graph).items()
        if name in hidden_names and math.prod(convolution.weight.dims[1:]) <= MAX_PATCH_SIZE
    ]
    means: dict[str, Any] = defaultdict(float)
    moments: dict[str, Any] = defaultdict(float)
    generator = torch.Generator().manual_seed(0)
    for activations in compute_activations(model, (node.input[0] for node, *_ in convolutions), batches):
        for convolution in convolutions:
            patches = _sample_patches(convolution, activations[convolution.node.input[0]], generator)
            means[convolution.weight.name] += patches.mean(2, keepdim=True).double() / len(batches)
            moments[convolution.weight.name] += (patches @ patches.mT).double() / (
                patches.shape[2] * len(batches)
            )
    return {
        (name := convolution.weight.name): _round_convolution(convolution, means[name], moments[name])
        for convolution in convolutions
    }


def _sample_patches(convolution: Convolution, features: Tensor, generator: torch.Generator) -> Tensor:
    """Return the inputs of random output positions, as (group_count, patch_size, position_count)."""
    top, left, bottom, right = convolution.get_attribute("pads", [0] * 4)
    dilations, strides = (convolution.get_attribute(name, [1, 1]) for name in ("dilations", "strides"))
    windows = pad(features[0], (left, right, top, bottom))
    for axis, size, dilation, stride in zip(
        (1, 2), convolution.weight.dims[2:], dilations, strides, strict=True
    ):
        windows = windows.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    _, row_count, column_count, _, _ = windows.shape
    indices = torch.randperm(row_count * column_count, generator=generator)[:PATCHES_PER_IMAGE]
    patches = windows[:, indices // column_count, indices % column_count].movedim(1, -1)
    return patches.reshape(-1, math.prod(convolution.weight.dims[1:]), len(indices))


def _round_convolution(convolution: Convolution, mean: Tensor, moment: Tensor) -> Array:
    """Round the weights one input at a time, moving each error to the later inputs that correlate with it."""
    group_count, patch_size, _ = mean.shape
    original, bias = convolution.read_parameters()
    original = original.view(group_count, -1, patch_size)
    max_level = MAX_DEPTHWISE_LEVEL if original.shape[1] == convolution.weight.dims[1] == 1 else MAX_LEVEL
    weight, scales = original.clone(), original.abs().amax(2).clamp(min=1e-6) / max_level
    damping = DAMPING * (moment - mean**2).diagonal(dim1=1, dim2=2).mean(1) + 1e-5 * moment.amax((1, 2))
    covariance = moment - mean @ mean.mT + (damping[:, None, None] + 1e-12) * torch.eye(patch_size)
    factor = torch.linalg.cholesky(covariance.inverse(), upper=True)
    factor = (factor / factor.diagonal(dim1=1, dim2=2)[..., None]).float()
    for index in range(patch_size):
        rounded = (weight[..., index] / scales).round().clamp(-max_level, max_level) * scales
        weight -= (weight[..., index] - rounded)[..., None] * factor[:, None, index]
    convolution.write_parameters(weight, bias - ((weight - original) @ mean.float()).flatten())
    return scales.flatten().numpy()
