"""An ONNX graph under construction, and the names that torch tensors have in it."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

OPSET = 18
IR_VERSION = 8
ELEMENT_TYPES = {
    torch.bool: onnx.TensorProto.BOOL,
    torch.uint8: onnx.TensorProto.UINT8,
    torch.int64: onnx.TensorProto.INT64,
    torch.float32: onnx.TensorProto.FLOAT,
}


class UnsupportedOperationError(Exception):
    """A torch operation, or one of its arguments, has no direct translation to ONNX."""


def remove_unused_nodes(model: onnx.ModelProto) -> None:
    """Remove the nodes and initializers that no output of `model` depends on, and its metadata."""
    del model.graph.value_info[:]
    input_names, output_names = (
        [value.name for value in values] for values in (model.graph.input, model.graph.output)
    )
    model.CopyFrom(onnx.utils.Extractor(model).extract_model(input_names, output_names))


class GraphBuilder:
    """A tensor is traced if it depends on the graph's input. Every other tensor is a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Tensor] = {}
        self.producers: dict[str, onnx.NodeProto] = {}
        # Holding each tensor prevents the reuse of its id.
        self._traced: dict[int, tuple[str, Tensor]] = {}

    def bind_name(self, tensor: Tensor, name: str) -> None:
        self._traced[id(tensor)] = name, tensor

    def is_traced(self, value: object) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self.is_traced, value))
        return isinstance(value, SymbolicSize) or id(value) in self._traced

    def get_name(self, value: Any, dtype: torch.dtype | None = None) -> str:
        """Return the ONNX name of `value`, cast to `dtype`.

        `value` is a tensor, a number, a list of numbers, an ONNX name, or None for an omitted input.
        """
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, SymbolicSize):
            name, source_dtype = value.add_nodes(), torch.int64
        elif id(value) in self._traced:
            name, source_dtype = self._traced[id(value)][0], value.dtype
        elif self.is_traced(value):
            parts = [
                self.add_node("Unsqueeze", size, [0]) if self.is_traced(size) else [size] for size in value
            ]
            name, source_dtype = self.add_node("Concat", *parts, axis=0), torch.int64
        else:
            name = f"constant_{len(self.constants)}"
            self.constants[name] = torch.as_tensor(value, dtype=dtype)
            return name
        if dtype is None or dtype == source_dtype:
            return name
        if dtype not in ELEMENT_TYPES:
            raise UnsupportedOperationError(f"cast to {dtype}")
        return self.add_node("Cast", name, to=ELEMENT_TYPES[dtype])

    def add_node(self, operator: str, /, *inputs: Any, **attributes: Any) -> str:
        """Append a node, and return the name of its only output."""
        return self.add_multi_output_node(operator, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, operator: str, output_count: int, /, *inputs: Any, **attributes: Any
    ) -> list[str]:
        if self.is_traced(list(attributes.values())):
            raise UnsupportedOperationError(f"{operator} with an attribute that depends on the input")
        input_names = [self.get_name(value) for value in inputs]
        while not input_names[-1]:  # ONNX Runtime's optimizer can crash on a trailing omitted input
            input_names.pop()
        name = f"{operator}_{len(self.nodes)}"
        outputs = [f"{name}_output_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(operator, input_names, outputs, name, **attributes))
        self.producers |= dict.fromkeys(outputs, self.nodes[-1])
        return outputs

    def add_subgraph(self, model: onnx.ModelProto, input_tensor: Tensor | str) -> list[str]:
        """Append the nodes of a single-input `model`, and return the names of its outputs."""
        graph = onnx.compose.add_prefix_graph(model.graph, f"subgraph_{len(self.nodes)}/")
        input_name = self.get_name(input_tensor)
        for node in graph.node:
            node.input[:] = [input_name if name == graph.input[0].name else name for name in node.input]
            del node.metadata_props[:]  # stack traces, with the paths of this installation
            self.nodes.append(node)
        for constant in graph.initializer:
            self.constants[constant.name] = torch.from_numpy(np.array(numpy_helper.to_array(constant)))
        return [output.name for output in graph.output]

    def build_model(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        """Return a model of the nodes and constants that `outputs` depend on."""
        required, nodes = {output.name for output in outputs}, []
        for node in reversed(self.nodes):
            if required.intersection(node.output):
                required.update(node.input)
                nodes.append(node)
        model = helper.make_model(
            helper.make_graph(nodes[::-1], "detector", inputs, outputs),
            producer_name="kerbsight",
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
        )
        model.graph.initializer.extend(
            numpy_helper.from_array(tensor.detach().numpy(), name)
            for name, tensor in self.constants.items()
            if name in required
        )
        return model


class SymbolicSize(int):
    """A size in the example input's trace, with the ONNX operation that computes it for any input.

    Comparisons use the example's value, so a branch on a size is fixed at export.
    """

    _graph: GraphBuilder
    _operator: str
    _operands: tuple[Any, ...]

    def __new__(cls, value: int, graph: GraphBuilder, operator: str, *operands: Any) -> SymbolicSize:
        size = super().__new__(cls, value)
        size._graph, size._operator, size._operands = graph, operator, operands
        return size

    def add_nodes(self) -> str:
        """Append the nodes that compute this size, and return the name of the int64 scalar."""
        return self._graph.add_node(self._operator, *self._operands)

    def _combine(self, value: int, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, Tensor) or isinstance(right, Tensor):
            return NotImplemented
        if value is NotImplemented or (operator == "Div" and min(left, right) < 0):
            self._reject_operation()
        return SymbolicSize(value, self._graph, operator, left, right)

    def _reject_operation(self, *operands: Any) -> NoReturn:
        raise UnsupportedOperationError("arithmetic on a tensor's size")

    def __add__(self, other: Any) -> Any:
        return self._combine(super().__add__(other), "Add", self, other)

    def __sub__(self, other: Any) -> Any:
        return self._combine(super().__sub__(other), "Sub", self, other)

    def __rsub__(self, other: Any) -> Any:
        return self._combine(super().__rsub__(other), "Sub", other, self)

    def __mul__(self, other: Any) -> Any:
        return self._combine(super().__mul__(other), "Mul", self, other)

    def __floordiv__(self, other: Any) -> Any:
        return self._combine(super().__floordiv__(other), "Div", self, other)

    def __mod__(self, other: Any) -> Any:
        return self._combine(super().__mod__(other), "Mod", self, other)

    __radd__, __rmul__ = __add__, __mul__
    # Inherited from int, these would turn the example's size into a constant.
    __truediv__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __divmod__ = _reject_operation
    __neg__ = __pow__ = __float__ = _reject_operation
