"""Converting an ONNX model's hidden layers to FP16. The first and last layers stay in FP32."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from kerbsight.exporters.convolutions import Convolution, find_convolutions, select_hidden_nodes
from kerbsight.exporters.graph_builder import remove_unused_nodes


def convert_to_fp16(model: onnx.ModelProto) -> None:
    """Modify `model` in place. A converted tensor has the name of the FP32 one, with a suffix."""
    graph, hidden_names = model.graph, select_hidden_nodes(model.graph)
    for name, convolution in find_convolutions(graph).items():
        if name in hidden_names:
            _scale_to_fp16_biases(convolution)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    float_names = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    float_names |= {name for name, tensor in constants.items() if tensor.data_type == TensorProto.FLOAT}
    converted_names, nodes = set[str](), []
    for node in graph.node:
        if node.name not in hidden_names or node.op_type == "Cast" or node.output[0] not in float_names:
            nodes.append(node)
            continue
        # The scales of Resize are FP32 at any precision.
        for index, name in enumerate(node.input[:1] if node.op_type == "Resize" else node.input):
            if name not in float_names:
                continue
            node.input[index] = f"{name}/fp16"
            if name in constants.keys() - converted_names:
                array = numpy_helper.to_array(constants[name]).astype(np.float16)
                graph.initializer.append(numpy_helper.from_array(array, f"{name}/fp16"))
            elif name not in converted_names:
                nodes.append(_create_cast(name, f"{name}/fp16", TensorProto.FLOAT16))
            converted_names.add(name)
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in float_names:
                node.output[index] = f"{name}/fp16"
                nodes.append(_create_cast(f"{name}/fp16", name, TensorProto.FLOAT))
                converted_names.add(name)
    del graph.node[:]
    graph.node.extend(nodes)
    remove_unused_nodes(model)


def _scale_to_fp16_biases(convolution: Convolution) -> None:
    """Scale each filter by its bias's rounding, so that the error is relative to the output.

    A folded batch norm gives biases many times as large as the outputs.
    """
    weight, bias = convolution.read_parameters()
    factors = (bias.half() / bias).where(bias.abs() > 1, 1)
    convolution.write_parameters(weight.flatten(1) * factors[:, None], bias * factors)


def _create_cast(input_name: str, output_name: str, element_type: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [input_name], [output_name], f"{output_name}/cast", to=element_type)
