"""Cross-layer equalization (Nagel et al., 2019), by the measured range of each channel.

All channels of an INT8 tensor share one scale, so a channel with a small range uses few levels. Dividing it
by a factor in the convolutions that write it, and multiplying it in those that read it, changes no output.
"""

from collections import defaultdict
from collections.abc import Sequence

import onnx
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from kerbsight.exporters.activations import compute_activations
from kerbsight.exporters.convolutions import Convolution, find_convolutions
from kerbsight.utils.arrays import Array

HOMOGENEOUS_OP_TYPES = {"Relu", "LeakyRelu", "Add", "Resize", "MaxPool"}
"""Operators that commute with a positive factor per channel."""
STRENGTH = 0.5
"""The exponent of the factors. At 1 the ranges become equal, and the weights have all of the imbalance."""
MIN_RANGE_RATIO = 1 / 16
"""Bounds the factor of a channel that the calibration images barely activate."""


def equalize_channels(model: onnx.ModelProto, batches: Sequence[Array]) -> None:
    """Modify the weights of `model` in place."""
    convolutions = find_convolutions(model.graph).values()
    groups = _find_scalable_groups(model.graph)
    # The quantizer fuses a Relu into the node before it, so its input has no range of its own.
    names = set[str]().union(*groups) - {node.input[0] for node in model.graph.node if node.op_type == "Relu"}
    ranges: dict[str, Tensor] = defaultdict(lambda: torch.tensor(1e-12))
    for activations in compute_activations(model, names, batches):
        for name, tensor in activations.items():
            ranges[name] = ranges[name].maximum(tensor.abs().amax((0, 2, 3)))
    for group in groups:
        group_range = torch.stack(torch.broadcast_tensors(*(ranges[name] for name in group))).amax(0)
        factors = (group_range / group_range.max()).clamp(min=MIN_RANGE_RATIO) ** STRENGTH
        for convolution in convolutions:
            if convolution.node.output[0] in group:
                weight, bias = convolution.read_parameters()
                convolution.write_parameters(weight.flatten(1) / factors[:, None], bias / factors)
            if convolution.node.input[0] in group:
                _scale_input_channels(convolution, factors)


def _scale_input_channels(convolution: Convolution, factors: Tensor) -> None:
    weight, bias = convolution.read_parameters()
    factors = factors.view(-1, 1, weight.shape[1], 1, 1)  # one row per group of the convolution
    convolution.write_parameters(weight.unflatten(0, (len(factors), -1)) * factors, bias)


def _find_scalable_groups(graph: onnx.GraphProto) -> list[set[str]]:
    """Return the sets of tensor names that must share factors, and that only convolutions write and read."""
    convolutions = find_convolutions(graph)
    groups = DisjointSet(name for node in graph.node for name in (*node.input, *node.output))
    fixed_names = {value.name for value in (*graph.input, *graph.output, *graph.initializer)}
    for node in graph.node:
        if node.op_type in HOMOGENEOUS_OP_TYPES:
            for name in node.input if node.op_type == "Add" else node.input[:1]:
                groups.merge(name, node.output[0])
        elif node.name not in convolutions:
            fixed_names.update(node.input, node.output)
    return [group for group in groups.subsets() if not group & fixed_names and "" not in group]
