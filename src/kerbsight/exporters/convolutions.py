"""The convolutions of an ONNX graph: their parameters, and the nodes between them."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor


class Convolution(NamedTuple):
    """A Conv node, and the initializers that only it uses."""

    node: onnx.NodeProto
    weight: onnx.TensorProto
    bias: onnx.TensorProto

    def get_attribute(self, name: str, default: list[int]) -> list[int]:
        values = {attribute.name: helper.get_attribute_value(attribute) for attribute in self.node.attribute}
        return values.get(name, default)

    def read_parameters(self) -> tuple[Tensor, Tensor]:
        weight, bias = (torch.tensor(numpy_helper.to_array(tensor)) for tensor in (self.weight, self.bias))
        return weight, bias

    def write_parameters(self, weight: Tensor, bias: Tensor) -> None:
        for tensor, values in ((self.weight, weight), (self.bias, bias)):
            tensor.CopyFrom(numpy_helper.from_array(values.reshape(*tensor.dims).numpy(), tensor.name))


def find_convolutions(graph: onnx.GraphProto) -> dict[str, Convolution]:
    """Return the convolutions whose weight and bias can be modified, by node name."""
    use_counts = Counter(name for node in graph.node for name in node.input)
    constants = {tensor.name: tensor for tensor in graph.initializer if use_counts[tensor.name] == 1}
    return {
        node.name: Convolution(node, *(constants[name] for name in node.input[1:]))
        for node in graph.node
        if node.op_type == "Conv" and len(node.input) == 3 and constants.keys() >= set(node.input[1:])
    }


def select_hidden_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the node names between the first convolution and the last ones, which both stay in FP32.

    With its 3 input channels, the first has no fast INT8 kernel. Box decoding needs the precision.
    """
    after = _find_nodes_after_convolution((node, node.input, node.output) for node in graph.node)
    before = _find_nodes_after_convolution((node, node.output, node.input) for node in reversed(graph.node))
    return [node.name for node in graph.node if node.name in before and node.name in after]


def _find_nodes_after_convolution(
    traversal: Iterable[tuple[onnx.NodeProto, Iterable[str], Iterable[str]]],
) -> set[str]:
    """Return the names of the nodes reachable from a convolution, for (node, inputs, outputs) in order."""
    reached_tensors: set[str] = set()
    node_names = set()
    for node, inputs, outputs in traversal:
        if reached_tensors.intersection(inputs):
            node_names.add(node.name)
        if node.name in node_names or node.op_type == "Conv":
            reached_tensors.update(filter(None, outputs))
    return node_names
