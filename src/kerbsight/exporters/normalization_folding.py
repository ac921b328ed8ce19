"""Folding a network's input normalization and channel reordering into its first convolution.

As separate operations on every pixel, they are 5% of the latency in FP32 and nearly half in INT8.
"""

import logging

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from kerbsight.exporters.graph_builder import remove_unused_nodes
from kerbsight.inference.backends.onnx_runtime import INPUT_NAME
from kerbsight.utils.arrays import Array

BLACK_AND_PRIMARIES = 255 * np.eye(4, 3, -1, dtype=np.uint8)[None, None]
LINEAR_OP_TYPES = {"Transpose", "Cast", "Slice", "Constant", "Sub", "Mul", "Div"}

logger = logging.getLogger(__name__)


def fold_input_normalization(model: onnx.ModelProto) -> None:
    """Modify `model` in place, leaving only the subtraction of the color that zero padding represents.

    A model that cannot be folded is left unchanged, and the reason is logged.
    """
    graph = model.graph
    conv = next(node for node in graph.node if node.op_type == "Conv")
    constants = {constant.name: constant for constant in graph.initializer}
    normalization_nodes = _find_ancestor_nodes(conv.input[0], graph)
    if conv.input[1] not in constants:
        logger.info("Normalization folding skipped: %s lacks a constant weight", conv.name)
        return
    if op_types := {node.op_type for node in normalization_nodes} - LINEAR_OP_TYPES:
        logger.info("Normalization folding skipped: %s follows %s", conv.name, ", ".join(sorted(op_types)))
        return
    color_matrix, padding_color = _measure_color_transform(model, normalization_nodes)
    weights = np.einsum("oiyx,ic->ocyx", numpy_helper.to_array(constants[conv.input[1]]), color_matrix)
    nhwc, nchw, centered = (f"folded/{name}" for name in ("nhwc", "nchw", "centered"))
    conv.input[:2] = [centered, _add_initializer(graph, "folded/weight", weights)]
    offset_name = _add_initializer(graph, "folded/padding_color", padding_color)
    # Cast comes first because TensorRT rejects intermediate uint8 tensors.
    nodes = [
        helper.make_node("Cast", [INPUT_NAME], [nhwc], nhwc, to=onnx.TensorProto.FLOAT),
        helper.make_node("Transpose", [nhwc], [nchw], nchw, perm=[0, 3, 1, 2]),
        helper.make_node("Sub", [nchw, offset_name], [centered], centered),
    ]
    for index, node in enumerate(nodes):
        graph.node.insert(index, node)
    remove_unused_nodes(model)


def _measure_color_transform(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> tuple[Array, Array]:
    """Return the (3, 3) color matrix of `nodes`, and the (3, 1, 1) color that they map to zero."""
    result = onnx.ValueInfoProto(name=nodes[-1].output[0])
    graph = helper.make_graph(nodes, "probe", model.graph.input, [result], model.graph.initializer)
    probe = ReferenceEvaluator(helper.make_model(graph, opset_imports=model.opset_import))
    (colors,) = probe.run(None, {INPUT_NAME: BLACK_AND_PRIMARIES})
    black, primaries = np.split(np.asarray(colors, float)[0, :, 0], [1], axis=1)
    color_matrix = (primaries - black) / 255
    return color_matrix, np.linalg.solve(color_matrix, -black)[..., None]


def _find_ancestor_nodes(tensor_name: str, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes that `tensor_name` depends on, in topological order."""
    required, ancestors = {tensor_name}, []
    for node in reversed(graph.node):
        if required.intersection(node.output):
            required.update(node.input)
            ancestors.append(node)
    return ancestors[::-1]


def _add_initializer(graph: onnx.GraphProto, name: str, values: Array) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
    return name
