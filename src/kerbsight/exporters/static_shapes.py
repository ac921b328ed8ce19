"""Fixing the shapes of an ONNX model for one image size."""

import onnx
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed
from onnxscript import optimizer


def fix_shapes(model: onnx.ModelProto, input_size: tuple[int, int]) -> onnx.ModelProto:
    """Return `model` for one input of (width, height), with its shape arithmetic folded into constants."""
    width, height = input_size
    del model.graph.value_info[:]
    make_input_shape_fixed(model.graph, model.graph.input[0].name, [1, height, width, 3])
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return onnx.shape_inference.infer_shapes(optimizer.optimize(model))
