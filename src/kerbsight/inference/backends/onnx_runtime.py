"""Running an exported model in ONNX Runtime."""

from pathlib import Path

import onnxruntime

from kerbsight.inference.backends.base import INPUT_NAME, OUTPUT_NAMES, ExportedModelBackend
from kerbsight.inference.predictor import Predictor
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import KerbsightError

CUDA_PROVIDER = "CUDAExecutionProvider"
SESSION_CONFIG = {"session.force_spinning_stop": "1"}
"""By default, the threads keep spinning between frames, on cores that other processes could use."""


class OnnxBackend(ExportedModelBackend):
    """Runs an exported model with the CPU execution provider, or with `provider`."""

    def __init__(
        self, model: Path | bytes, threads: int, provider: str | tuple[str, dict] = "CPUExecutionProvider"
    ) -> None:
        super().__init__(model, threads)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        for key, value in SESSION_CONFIG.items():
            options.add_session_config_entry(key, value)
        with self._translate_load_errors(f"ONNX Runtime {onnxruntime.__version__}"):
            self._session = onnxruntime.InferenceSession(
                self._model, options, providers=[provider], enable_fallback=False
            )
        properties = self._session.get_modelmeta().custom_metadata_map
        self.metadata = ModelMetadata.from_properties(properties, self._path)

    def __call__(self, images: Array) -> tuple[Array, Array]:
        boxes, scores = self._session.run(OUTPUT_NAMES, {INPUT_NAME: images})
        return boxes, scores

    def with_threads(self, threads: int, worker_count: int = 1) -> OnnxBackend:
        return OnnxBackend(self._model, threads // worker_count)


class CudaBackend(OnnxBackend):
    """Runs an exported model on the GPU with index `device_index`, and never falls back to the CPU."""

    def __init__(self, model: Path | bytes, threads: int, device_index: int = 0) -> None:
        if CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise KerbsightError(
                "`backend` cuda needs an NVIDIA GPU, and the onnxruntime-gpu package in place of onnxruntime"
            )
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN in NVIDIA's Python packages
        # TF32 has a 10-bit mantissa, so its boxes would differ from the CPU's.
        super().__init__(model, threads, (CUDA_PROVIDER, {"device_id": device_index, "use_tf32": 0}))
        if CUDA_PROVIDER not in self._session.get_providers():
            raise KerbsightError(
                f"`backend` cuda cannot use GPU {device_index}: check the NVIDIA driver, CUDA and cuDNN"
            )

    def with_threads(self, threads: int, worker_count: int = 1) -> OnnxBackend:
        return self


def load_onnx_predictor(model: Path | bytes, threads: int) -> Predictor:
    """Return a predictor with the settings that are stored in `model`."""
    backend = OnnxBackend(model, threads)
    return Predictor(backend, backend.metadata)
