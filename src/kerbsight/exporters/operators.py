"""Translations of torch functions to ONNX operators.

A translation takes the graph and the torch function's arguments, and returns the names of its results.
An argument that a translation does not declare makes the call unsupported.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from onnx import helper
from torch import Tensor

from kerbsight.exporters.graph_builder import ELEMENT_TYPES, GraphBuilder, UnsupportedOperationError

type Translation = Callable[..., str | list[str]]
type Pair = int | Sequence[int]

TRANSLATIONS: dict[str, Translation] = {}
"""By the torch function's name without leading or trailing underscores, so `add` covers `add_`."""
INT64_MAX = 2**63 - 1


def _register_for[T: Translation](*names: str) -> Callable[[T], T]:
    def register_translation(translation: T) -> T:
        TRANSLATIONS.update(dict.fromkeys(names, translation))
        return translation

    return register_translation


def _require_support(is_supported: object, description: str) -> None:
    if not is_supported:
        raise UnsupportedOperationError(description)


def _to_pair(value: Pair) -> list[int]:
    return [value, value] if isinstance(value, int) else list(value)


def _to_list(values: Sequence[Any]) -> list[Any]:
    """Accept both `f(1, 2)` and `f((1, 2))`."""
    return list(values[0] if isinstance(values[0], Sequence) else values)


# Elementwise operations


def _translate_unary(operator: str, graph: GraphBuilder, tensor: Tensor, inplace: bool = False) -> str:
    return graph.add_node(operator, tensor)


def _translate_binary(operator: str, graph: GraphBuilder, left: Any, right: Any) -> str:
    dtype = torch.result_type(left, right)
    _require_support(operator != "Div" or dtype.is_floating_point, "true division of integers")
    return graph.add_node(operator, graph.get_name(left, dtype), graph.get_name(right, dtype))


for _operator in ("Relu", "Sigmoid", "Tanh", "Exp", "Sqrt", "Neg", "HardSwish", "Mish"):
    TRANSLATIONS[_operator.lower()] = partial(_translate_unary, _operator)
for _operator, _names in {
    "Add": ("add", "radd", "iadd"),
    "Sub": ("sub", "isub"),
    "Mul": ("mul", "rmul", "imul"),
    "Div": ("div", "truediv"),
    "Mod": ("remainder", "mod"),
    "Pow": ("pow",),
    "Min": ("minimum",),
    "Greater": ("gt",),
    "MatMul": ("matmul",),
}.items():
    _register_for(*_names)(partial(_translate_binary, _operator))


@_register_for("floordiv", "floor_divide")
def _translate_floor_divide(graph: GraphBuilder, tensor: Tensor, divisor: int) -> str:
    _require_support(torch.result_type(tensor, divisor) == torch.int64, "floor division of floats")
    # Div rounds toward zero, so the remainder is subtracted first.
    multiple = graph.add_node("Sub", tensor, graph.add_node("Mod", tensor, divisor))
    return graph.add_node("Div", multiple, divisor)


@_register_for("square")
def _translate_square(graph: GraphBuilder, tensor: Tensor) -> str:
    return graph.add_node("Mul", tensor, tensor)


@_register_for("silu")
def _translate_silu(graph: GraphBuilder, tensor: Tensor, inplace: bool = False) -> str:
    return graph.add_node("Mul", tensor, graph.add_node("Sigmoid", tensor))


@_register_for("gelu")
def _translate_gelu(graph: GraphBuilder, tensor: Tensor, approximate: str = "none") -> str:
    _require_support(approximate == "none", f"gelu with approximate={approximate!r}")
    gate = graph.add_node("Add", graph.add_node("Erf", graph.add_node("Div", tensor, 2**0.5)), 1.0)
    return graph.add_node("Mul", graph.add_node("Mul", tensor, gate), 0.5)


@_register_for("hardsigmoid")
def _translate_hardsigmoid(graph: GraphBuilder, tensor: Tensor, inplace: bool = False) -> str:
    return graph.add_node("HardSigmoid", tensor, alpha=1 / 6)


@_register_for("leaky_relu")
def _translate_leaky_relu(
    graph: GraphBuilder, tensor: Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> str:
    return graph.add_node("LeakyRelu", tensor, alpha=float(negative_slope))


@_register_for("clamp")
def _translate_clamp(
    graph: GraphBuilder, tensor: Tensor, min: float | None = None, max: float | None = None
) -> str:
    return graph.add_node("Clip", tensor, *(graph.get_name(bound, tensor.dtype) for bound in (min, max)))


@_register_for("hardtanh")
def _translate_hardtanh(
    graph: GraphBuilder, tensor: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> str:
    return _translate_clamp(graph, tensor, min_val, max_val)


@_register_for("where")
def _translate_where(graph: GraphBuilder, condition: Tensor, left: Tensor, right: Tensor) -> str:
    return graph.add_node("Where", condition, left, right)


@_register_for("float")
def _translate_float(graph: GraphBuilder, tensor: Tensor) -> str:
    return graph.get_name(tensor, torch.float32)


@_register_for("to")
def _translate_to(graph: GraphBuilder, tensor: Tensor, dtype: torch.dtype) -> str:
    return graph.get_name(tensor, dtype)


@_register_for("contiguous", "clone", "detach")
def _translate_identity(graph: GraphBuilder, tensor: Tensor, memory_format: object = None) -> str:
    return graph.get_name(tensor)


@_register_for("dropout")
def _translate_dropout(graph: GraphBuilder, tensor: Tensor, p: float, training: bool, inplace: bool) -> str:
    _require_support(not training, "dropout with training=True")
    return graph.get_name(tensor)


# Layers


@_register_for("conv2d")
def _translate_conv2d(
    graph: GraphBuilder,
    tensor: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> str:
    _require_support(not isinstance(padding, str), f"conv2d with padding={padding!r}")
    return graph.add_node(
        "Conv",
        tensor,
        weight,
        bias,
        kernel_shape=list(weight.shape[2:]),
        strides=_to_pair(stride),
        pads=2 * _to_pair(padding),
        dilations=_to_pair(dilation),
        group=groups,
    )


@_register_for("batch_norm")
def _translate_batch_norm(
    graph: GraphBuilder,
    tensor: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> str:
    """After a convolution, add a fused copy of it. Normalization folding and INT8 depend on that."""
    _require_support(not training, "batch_norm with training=True")
    weight = torch.ones_like(running_var) if weight is None else weight
    bias = torch.zeros_like(running_var) if bias is None else bias
    conv = graph.producers.get(graph.get_name(tensor))
    if conv is None or conv.op_type != "Conv" or not graph.constants.keys() >= set(conv.input[1:]):
        return graph.add_node(
            "BatchNormalization", tensor, weight, bias, running_mean, running_var, epsilon=eps
        )
    conv_weight, *conv_bias = (graph.constants[name] for name in conv.input[1:])
    scale = weight / (running_var + eps).sqrt()
    return graph.add_node(
        "Conv",
        conv.input[0],
        conv_weight * scale.view(-1, 1, 1, 1),
        (sum(conv_bias) - running_mean) * scale + bias,
        **{attribute.name: helper.get_attribute_value(attribute) for attribute in conv.attribute},
    )


@_register_for("layer_norm")
def _translate_layer_norm(
    graph: GraphBuilder, tensor: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, eps: float
) -> str:
    _require_support(weight is not None, "layer_norm with weight=None")
    return graph.add_node("LayerNormalization", tensor, weight, bias, axis=-len(shape), epsilon=eps)


@_register_for("linear")
def _translate_linear(graph: GraphBuilder, tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> str:
    _require_support(not graph.is_traced(weight), "linear with a weight that depends on the input")
    if tensor.ndim == 2 and bias is not None:
        return graph.add_node("Gemm", tensor, weight, bias, transB=1)
    product = graph.add_node("MatMul", tensor, weight.T)
    return product if bias is None else graph.add_node("Add", product, bias)


def _get_pool_attributes(kernel_size: Pair, stride: Pair | None, padding: Pair) -> dict[str, list[int]]:
    return {
        "kernel_shape": _to_pair(kernel_size),
        "strides": _to_pair(stride or kernel_size),
        "pads": 2 * _to_pair(padding),
    }


@_register_for("max_pool2d")
def _translate_max_pool2d(
    graph: GraphBuilder,
    tensor: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> str:
    _require_support(not return_indices, "max_pool2d with return_indices=True")
    attributes = _get_pool_attributes(kernel_size, stride, padding)
    return graph.add_node("MaxPool", tensor, dilations=_to_pair(dilation), ceil_mode=ceil_mode, **attributes)


@_register_for("avg_pool2d")
def _translate_avg_pool2d(
    graph: GraphBuilder,
    tensor: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> str:
    _require_support(divisor_override is None, f"avg_pool2d with divisor_override={divisor_override}")
    attributes = _get_pool_attributes(kernel_size, stride, padding)
    return graph.add_node(
        "AveragePool", tensor, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **attributes
    )


@_register_for("adaptive_avg_pool2d")
def _translate_adaptive_avg_pool2d(graph: GraphBuilder, tensor: Tensor, output_size: Pair) -> str:
    _require_support(_to_pair(output_size) == [1, 1], f"adaptive_avg_pool2d with output_size={output_size}")
    return graph.add_node("GlobalAveragePool", tensor)


@_register_for("interpolate")
def _translate_interpolate(
    graph: GraphBuilder, tensor: Tensor, scale_factor: float | None, mode: str, **options: Any
) -> str:
    is_supported = mode == "nearest" and isinstance(scale_factor, int | float) and not any(options.values())
    _require_support(is_supported, f"interpolate with mode={mode!r}, scale_factor={scale_factor}")
    scales = [1.0, 1.0, *[scale_factor] * (tensor.ndim - 2)]
    # OpenCV requires `mode`, although this is its default.
    attributes = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.add_node("Resize", tensor, None, scales, **attributes)


@_register_for("softmax")
def _translate_softmax(graph: GraphBuilder, tensor: Tensor, dim: int) -> str:
    return graph.add_node("Softmax", tensor, axis=dim)


def _translate_reduction(
    operator: str, graph: GraphBuilder, tensor: Tensor, dim: Pair, keepdim: bool = False
) -> str:
    return graph.add_node(operator, tensor, _to_list([dim]), keepdims=keepdim)


TRANSLATIONS["sum"] = partial(_translate_reduction, "ReduceSum")
TRANSLATIONS["mean"] = partial(_translate_reduction, "ReduceMean")


# Shapes and indexing


@_register_for("permute")
def _translate_permute(graph: GraphBuilder, tensor: Tensor, *dims: Any) -> str:
    return graph.add_node("Transpose", tensor, perm=[dim % tensor.ndim for dim in _to_list(dims)])


@_register_for("transpose")
def _translate_transpose(graph: GraphBuilder, tensor: Tensor, dim0: int, dim1: int) -> str:
    order = list(range(tensor.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return graph.add_node("Transpose", tensor, perm=order)


@_register_for("reshape", "view")
def _translate_reshape(graph: GraphBuilder, tensor: Tensor, *shape: Any) -> str:
    return graph.add_node("Reshape", tensor, _to_list(shape))


@_register_for("view_as")
def _translate_view_as(graph: GraphBuilder, tensor: Tensor, other: Tensor) -> str:
    return graph.add_node("Reshape", tensor, graph.add_node("Shape", other))


@_register_for("expand_as")
def _translate_expand_as(graph: GraphBuilder, tensor: Tensor, other: Tensor) -> str:
    return graph.add_node("Expand", tensor, graph.add_node("Shape", other))


@_register_for("flatten")
def _translate_flatten(graph: GraphBuilder, tensor: Tensor, start_dim: int = 0, end_dim: int = -1) -> str:
    shape: Any = [0] * (start_dim % tensor.ndim) + [-1]  # in Reshape, 0 copies the input's size
    if (end := end_dim % tensor.ndim + 1) < tensor.ndim:
        shape = graph.add_node("Concat", shape, graph.add_node("Shape", tensor, start=end), axis=0)
    return graph.add_node("Reshape", tensor, shape)


@_register_for("unsqueeze")
def _translate_unsqueeze(graph: GraphBuilder, tensor: Tensor, dim: int) -> str:
    return graph.add_node("Unsqueeze", tensor, [dim])


@_register_for("flip")
def _translate_flip(graph: GraphBuilder, tensor: Tensor, dim: int) -> str:
    _require_support(isinstance(dim, int), f"flip with dims={dim}")
    return graph.add_node("Slice", tensor, [-1], [-INT64_MAX], [dim], [-1])


@_register_for("repeat")
def _translate_repeat(graph: GraphBuilder, tensor: Tensor, *repeats: Any) -> str:
    _require_support(len(_to_list(repeats)) == tensor.ndim, "repeat that adds dimensions")
    return graph.add_node("Tile", tensor, _to_list(repeats))


@_register_for("cat")
def _translate_cat(graph: GraphBuilder, tensors: Sequence[Tensor], dim: int = 0) -> str:
    return graph.add_node("Concat", *tensors, axis=dim)


@_register_for("stack")
def _translate_stack(graph: GraphBuilder, tensors: Sequence[Tensor], dim: int = 0) -> str:
    return graph.add_node("Concat", *(graph.add_node("Unsqueeze", part, [dim]) for part in tensors), axis=dim)


@_register_for("split")
def _translate_split(graph: GraphBuilder, tensor: Tensor, split_size: Pair, dim: int = 0) -> list[str]:
    """The size of `dim` must not depend on the input."""
    sizes = [part.shape[dim] for part in tensor.split(split_size, dim)]
    return graph.add_multi_output_node("Split", len(sizes), tensor, sizes, axis=dim)


@_register_for("pad")
def _translate_pad(
    graph: GraphBuilder, tensor: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = 0
) -> str:
    _require_support(mode == "constant", f"pad with mode={mode!r}")
    # torch lists (before, after) from the last dimension; ONNX lists every before, then every after.
    pads = [*pad, *[0] * (2 * tensor.ndim - len(pad))]
    return graph.add_node("Pad", tensor, pads[-2::-2] + pads[::-2], graph.get_name(value or 0, tensor.dtype))


@_register_for("getitem")
def _translate_getitem(graph: GraphBuilder, tensor: Tensor, key: Any) -> str:
    indices = key if isinstance(key, tuple) else (key,)
    name, axis = graph.get_name(tensor), 0
    for index in indices:
        if index is Ellipsis:
            axis += tensor.ndim - sum(other is not None and other is not Ellipsis for other in indices)
        elif index is None:
            name, axis = graph.add_node("Unsqueeze", name, [axis]), axis + 1
        elif isinstance(index, slice):
            if index != slice(None):
                start = 0 if index.start is None else index.start
                stop = INT64_MAX if index.stop is None else index.stop
                name = graph.add_node("Slice", name, [start], [stop], [axis], [index.step or 1])
            axis += 1
        else:
            is_lookup = isinstance(index, Tensor) and index.dtype == torch.int64 and len(indices) == 1
            _require_support(is_lookup or isinstance(index, int), "indexing by a mask or several tensors")
            name = graph.add_node("Gather", name, index, axis=axis)
    return name


@_register_for("scatter")
def _translate_scatter(graph: GraphBuilder, tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> str:
    return graph.add_node("ScatterElements", tensor, index, source, axis=dim)


@_register_for("topk")
def _translate_topk(graph: GraphBuilder, tensor: Tensor, k: int, dim: int = -1) -> list[str]:
    return graph.add_multi_output_node("TopK", 2, tensor, [k], axis=dim)


# Tensor creation


@_register_for("arange")
def _translate_arange(
    graph: GraphBuilder, end: int, *, device: object = None, dtype: torch.dtype = torch.int64
) -> str:
    return graph.add_node("Range", *(graph.get_name(value, dtype) for value in (0, end, 1)))


@_register_for("full_like")
def _translate_full_like(graph: GraphBuilder, tensor: Tensor, fill_value: float) -> str:
    return graph.add_node("Expand", graph.get_name(fill_value, tensor.dtype), graph.add_node("Shape", tensor))


TRANSLATIONS["ones_like"] = partial(_translate_full_like, fill_value=1)


@_register_for("meshgrid")
def _translate_meshgrid(graph: GraphBuilder, xs: Tensor, ys: Tensor, *, indexing: str) -> list[str]:
    _require_support(indexing == "xy", f"meshgrid with indexing={indexing!r}")
    shape = graph.add_node("Concat", graph.add_node("Shape", ys), graph.add_node("Shape", xs), axis=0)
    return [graph.add_node("Expand", values, shape) for values in (xs, graph.add_node("Unsqueeze", ys, [1]))]


# Detection


@_register_for("roi_align")
def _translate_roi_align(
    graph: GraphBuilder,
    features: Tensor,
    regions: Tensor,
    scale: float,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> str:
    boxes = graph.add_node("Slice", regions, [1], [5], [1])
    batch_indices = graph.add_node("Gather", regions, 0, axis=1)
    return graph.add_node(
        "RoiAlign",
        features,
        boxes,
        graph.add_node("Cast", batch_indices, to=ELEMENT_TYPES[torch.int64]),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        spatial_scale=float(scale),
        output_height=height,
        output_width=width,
        sampling_ratio=max(sampling_ratio, 0),
    )


@_register_for("roi_pool")
def _translate_roi_pool(
    graph: GraphBuilder, features: Tensor, regions: Tensor, scale: float, height: int, width: int
) -> str:
    return graph.add_node(
        "MaxRoiPool", features, regions, pooled_shape=[height, width], spatial_scale=float(scale)
    )


@_register_for("suppress_proposals")
def _translate_nms(graph: GraphBuilder, boxes: Tensor, ranks: Tensor, count: int, iou: float) -> str:
    return graph.add_node("NonMaxSuppression", boxes, ranks, [count], [float(iou)])
