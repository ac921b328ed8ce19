"""Selecting a backend by name."""

import re
from pathlib import Path
from typing import get_args

from kerbsight.config.schema import BackendName
from kerbsight.inference.backends.base import ExportedModelBackend
from kerbsight.inference.backends.onnx_runtime import CudaBackend, OnnxBackend
from kerbsight.utils.errors import KerbsightError

BACKEND_NAMES = get_args(BackendName)


def check_backend_name(name: str) -> None:
    if name not in BACKEND_NAMES:
        raise KerbsightError(f"`backend` must be one of {', '.join(BACKEND_NAMES)}, got '{name}'")


def create_onnx_backend(model: Path | bytes, name: str, device: str, threads: int) -> ExportedModelBackend:
    """Return the backend `name`, any but torch, for an ONNX model."""
    if name == "cuda" and (match := re.fullmatch(r"auto|cuda(?::(\d+))?", device)):
        return CudaBackend(model, threads, int(match[1] or 0))
    if name == "cuda" or device not in ("auto", "cpu"):
        raise KerbsightError(f"`backend` {name} cannot run on `device` '{device}'")
    if name != "openvino":
        return OnnxBackend(model, threads)
    try:
        from kerbsight.inference.backends.openvino_runtime import OpenVinoBackend
    except ModuleNotFoundError:
        raise KerbsightError("`backend` openvino needs OpenVINO; install kerbsight[openvino]") from None
    return OpenVinoBackend(model, threads)
