"""Running an exported model in OpenVINO."""

import os
import threading
from functools import lru_cache, partial
from pathlib import Path

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # the import would send telemetry

import numpy as np
import openvino  # type: ignore[import-untyped]

from kerbsight.inference.backends.base import OUTPUT_NAMES, ExportedModelBackend
from kerbsight.storage.model_metadata import METADATA_KEY, ModelMetadata
from kerbsight.utils.arrays import Array

RUNTIME_NAME = f"OpenVINO {openvino.__version__}"
MAX_CACHED_SHAPES = 16
_COMPILE_LOCK = threading.Lock()


class OpenVinoBackend(ExportedModelBackend):
    """Runs an exported model on the CPU, for `worker_count` concurrent callers."""

    def __init__(self, model: Path | bytes, threads: int, worker_count: int = 1) -> None:
        super().__init__(model, threads)
        core = openvino.Core()
        config = {
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": worker_count,
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 or f16 on a CPU that has them
            "ENABLE_CPU_PINNING": False,  # a pinned thread cannot leave a core that another process uses
        }
        with self._translate_load_errors(RUNTIME_NAME):
            graph = core.read_model(self._model)
        self._compile = lru_cache(MAX_CACHED_SHAPES)(partial(_compile_for_shape, core, graph, config))
        key = ["framework", METADATA_KEY]
        properties = {METADATA_KEY: graph.get_rt_info(key).astype(str)} if graph.has_rt_info(key) else None
        self.metadata = ModelMetadata.from_properties(properties, self._path)

    def __call__(self, images: Array) -> tuple[Array, Array]:
        with _COMPILE_LOCK, self._translate_load_errors(RUNTIME_NAME):
            compiled_model = self._compile(images.shape)
        outputs = compiled_model.create_infer_request().infer(images)
        boxes, scores = (outputs[name] for name in OUTPUT_NAMES)
        return boxes, scores

    def with_threads(self, threads: int, worker_count: int = 1) -> OpenVinoBackend:
        return OpenVinoBackend(self._model, threads, worker_count)


def _compile_for_shape(
    core: openvino.Core, graph: openvino.Model, config: dict[str, object], shape: tuple[int, ...]
) -> openvino.CompiledModel:
    """Return a static model. A dynamic one is slower, and its boxes are wrong for BRPN in INT8."""
    graph = graph.clone()
    if graph.input().partial_shape.is_dynamic:
        graph.reshape(list(shape))
    compiled_model = core.compile_model(graph, "CPU", config)
    # Concurrent first calls deadlock on the GIL, in a static initializer of the Python bindings.
    compiled_model.create_infer_request().infer(np.zeros(shape, np.uint8))
    return compiled_model
