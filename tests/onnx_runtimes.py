"""Running an ONNX file as another program would, and checking it against TensorRT's import rules."""

import os
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # before the import

import cv2
import onnx
import onnxruntime
import openvino
from onnx import TensorProto, numpy_helper

OPENVINO_DIRECTORY = Path(openvino.__file__).parent
TENSORRT_OP_TYPES = {
    *(
        "Abs",
        "Add",
        "And",
        "Cast",
        "Clip",
        "Concat",
        "Conv",
        "DequantizeLinear",
        "Div",
        "Equal",
        "Exp",
        "Expand",
    ),
    *("Gather", "Greater", "GreaterOrEqual", "Identity", "Less", "MatMul", "Max", "Min", "Mul", "Or", "Pad"),
    *("NonMaxSuppression", "QuantizeLinear", "Range", "ReduceMean", "ReduceSum", "Relu", "Reshape", "Resize"),
    *("Round", "Shape", "Sigmoid", "Slice", "Split", "Sub", "TopK", "Transpose", "Unsqueeze", "Where"),
}
"""A subset of the operators that onnx-tensorrt's docs/operators.md lists as supported in TensorRT 11.5."""


def open_in_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda images, names: session.run(names, {session.get_inputs()[0].name: images})


def open_in_openvino(path):
    config = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(path, "CPU", config)
    return lambda images, names: list(map(model(images).__getitem__, names))


def open_in_opencv(path):
    network = cv2.dnn.readNetFromONNX(path)

    def run_network(images, names):
        network.setInput(images)
        return network.forward(names)

    return run_network


RUNTIMES = {"onnxruntime": open_in_onnxruntime, "openvino": open_in_openvino, "opencv": open_in_opencv}


def assert_tensorrt_rules(path):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    graph = onnx.shape_inference.infer_shapes(model).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    assert {node.op_type for node in graph.node} <= TENSORRT_OP_TYPES
    for node in graph.node:
        assert all(types[name] != TensorProto.UINT8 for name in node.output), node.name
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            zero_point = constants[node.input[2]]
            assert zero_point.dtype == "int8" and not zero_point.any(), node.name
        elif node.op_type == "TopK":
            assert constants[node.input[1]] < 3840
        elif node.op_type.startswith("Reduce"):
            assert node.input[1] in constants
