"""Translate a detector to ONNX by recording the torch calls of one forward pass.

`torch.onnx.export` takes over ten seconds, and a search exports every trial. It is therefore used only for
a timm backbone that calls a function which `operators.py` does not translate.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kerbsight.exporters.graph_builder import OPSET, GraphBuilder, SymbolicSize, UnsupportedOperationError
from kerbsight.exporters.operators import TRANSLATIONS
from kerbsight.inference.backends.onnx_runtime import INPUT_NAME, OUTPUT_NAMES
from kerbsight.models.backbones.timm_backbone import BackboneDetector
from kerbsight.models.base import Detector
from kerbsight.structures.boxes import MAX_STRIDE

STATIC_PROPERTIES = {"dim", "ndim", "dtype", "device", "is_cuda", "is_quantized", "is_floating_point"}
"""Tensor properties that are the same for every input."""

logger = logging.getLogger(__name__)


def trace_detector(detector: Detector) -> onnx.ModelProto:
    """Return the ONNX model of a detector in eval mode on the CPU, for any batch size and image size."""
    try:
        return _trace_forward(detector)
    except UnsupportedOperationError as error:
        if not isinstance(detector, BackboneDetector):
            raise
        logger.info("No direct ONNX translation of %s; using torch.onnx.export for the backbone", error)
        return _trace_forward(detector, opaque_module=detector.backbone.network)


@torch.no_grad()
def _trace_forward(detector: Detector, opaque_module: nn.Module | None = None) -> onnx.ModelProto:
    graph, images = GraphBuilder(), torch.zeros(1, 2 * MAX_STRIDE, 3 * MAX_STRIDE, 3, dtype=torch.uint8)
    graph.bind_name(images, INPUT_NAME)
    tracer, opaque_calls = _Tracer(graph), []
    with ExitStack() as stack:
        if opaque_module is not None:
            subgraph = _export_with_torch(opaque_module)

            def pause_tracer(module: nn.Module, inputs: tuple[Tensor]) -> None:
                tracer.is_paused = True
                opaque_calls.append(graph.add_subgraph(subgraph, *inputs))

            def resume_tracer(module: nn.Module, inputs: tuple[Tensor], outputs: list[Tensor]) -> None:
                for tensor, name in zip(outputs, opaque_calls.pop(), strict=True):
                    graph.bind_name(tensor, name)
                tracer.is_paused = False

            stack.enter_context(opaque_module.register_forward_pre_hook(pause_tracer))
            stack.enter_context(opaque_module.register_forward_hook(resume_tracer))
        with tracer:
            results = detector(images)
    outputs = []
    for name, tensor in zip(OUTPUT_NAMES, results, strict=True):
        graph.nodes.append(helper.make_node("Identity", [graph.get_name(tensor)], [name], name))
        shape = ["batch", "candidates", tensor.shape[2]]
        outputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    shape = ["batch", "height", "width", 3]
    return graph.build_model(
        [helper.make_tensor_value_info(INPUT_NAME, onnx.TensorProto.UINT8, shape)], outputs
    )


def _export_with_torch(network: nn.Module) -> onnx.ModelProto:
    """Export a network from (batch, 3, height, width) floats to a list of feature maps."""
    # torch.export treats a size of 1 as a constant, so no size in the example or its feature maps is 1.
    example = torch.zeros(2, 3, 4 * MAX_STRIDE, 5 * MAX_STRIDE)
    with warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning):  # about torch's use of its internals
            warnings.simplefilter("ignore", category)
        program = torch.onnx.export(
            network,
            (example,),
            dynamic_shapes=(dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


class _Tracer(TorchFunctionMode):
    """Runs each torch call, and adds it to the graph if an argument depends on the input."""

    def __init__(self, graph: GraphBuilder) -> None:
        super().__init__()
        self._graph = graph
        self.is_paused = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        graph, kwargs = self._graph, kwargs or {}
        result = func(*args, **kwargs)
        if self.is_paused or not graph.is_traced([*args, *kwargs.values()]):
            return result
        # A property arrives as the `__get__` of its descriptor.
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")  # type: ignore[attr-defined]
        if name in STATIC_PROPERTIES:
            return result
        if name in ("shape", "size"):
            return self._get_symbolic_shape(*args, **kwargs)
        if name not in TRANSLATIONS:
            raise UnsupportedOperationError(name)
        if args and result is args[0] and not graph.is_traced(result):
            raise UnsupportedOperationError(f"in-place {name} on a constant")
        try:
            outputs = TRANSLATIONS[name](graph, *args, **kwargs)
        except TypeError as error:
            raise UnsupportedOperationError(f"{name}: {error}") from error
        tensors = [result] if isinstance(result, Tensor) else result
        # Not strict: roi_pool's second result, its argmax, has no counterpart in ONNX.
        for tensor, output in zip(tensors, [outputs] if isinstance(outputs, str) else outputs, strict=False):
            graph.bind_name(tensor, output)
        return result

    def _get_symbolic_shape(self, tensor: Tensor, dim: int | None = None) -> Any:
        shape = self._graph.add_node("Shape", tensor)
        sizes = tuple(
            SymbolicSize(size, self._graph, "Gather", shape, axis) for axis, size in enumerate(tensor.shape)
        )
        return sizes if dim is None else sizes[dim]
