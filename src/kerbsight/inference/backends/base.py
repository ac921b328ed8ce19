"""The interface between a predictor and a runtime."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import KerbsightError

INPUT_NAME = "images"
OUTPUT_NAMES = ["boxes", "scores"]
MAX_CAUSE_LENGTH = 600
MAX_WORKERS = 8
"""One video decoder cannot supply more workers, and every worker adds frames in memory."""


class Backend(Protocol):
    def __call__(self, images: Array) -> tuple[Array, Array]:
        """Return (batch, n, 4) boxes and (batch, n, classes) scores for NHWC uint8 BGR `images`."""

    def create_parallel_backend(self, image_count: int) -> tuple[Backend, int]:
        """Return a backend for concurrent calls, and the number of workers: 0 for sequential calls."""


class ExportedModelBackend(ABC):
    """A `Backend` for an ONNX model, from a path or from bytes."""

    metadata: ModelMetadata

    def __init__(self, model: Path | bytes, threads: int) -> None:
        self.threads = threads
        # `with_threads` loads the model again, when its file may have changed.
        self._model = model.read_bytes() if isinstance(model, Path) else model
        self._path = model if isinstance(model, Path) else Path("the exported model")

    @abstractmethod
    def __call__(self, images: Array) -> tuple[Array, Array]: ...

    @abstractmethod
    def with_threads(self, threads: int, worker_count: int = 1) -> ExportedModelBackend:
        """Return a backend that divides `threads` among `worker_count` concurrent callers."""

    def create_parallel_backend(self, image_count: int) -> tuple[Backend, int]:
        worker_count = min(self.threads, image_count, MAX_WORKERS)
        return (
            (self.with_threads(self.threads, worker_count), worker_count) if worker_count > 1 else (self, 0)
        )

    @contextmanager
    def _translate_load_errors(self, runtime_name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the runtimes' exceptions have no narrower base class
            cause = textwrap.shorten(str(error), MAX_CAUSE_LENGTH)
            raise KerbsightError(
                f"{self._path} is not a readable ONNX model for {runtime_name}: {cause}"
            ) from error
