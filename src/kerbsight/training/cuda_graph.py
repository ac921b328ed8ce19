"""Training steps as a CUDA graph. Launching a small network's kernels takes longer than running them."""

from collections.abc import Callable

import torch
from torch import Tensor

from kerbsight.models.base import Targets

StepFunction = Callable[[Tensor, Targets], dict[str, Tensor]]
TARGET_CAPACITY_FACTOR = 2
"""A graph holds this many times the boxes of its first batch. A batch with more is captured again."""


class CudaGraphStep:
    """Captures and replays a step that has static shapes and does not synchronize with the host."""

    def __init__(self) -> None:
        self._target_capacity = -1

    def __call__(self, step: StepFunction, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        with torch.cuda.device(images.device):
            if len(targets.labels) > self._target_capacity:
                return self._capture_graph(step, images, targets)
            inputs = (images, *targets.pad_rows(self._target_capacity))
            for static_input, value in zip(self._inputs, inputs, strict=True):
                if static_input is not None and value is not None:
                    static_input.copy_(value)
            self._graph.replay()
            return self._outputs

    def _capture_graph(self, step: StepFunction, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Run the step eagerly, which also warms up the libraries, then capture it without running it."""
        self._target_capacity = TARGET_CAPACITY_FACTOR * max(len(images), len(targets.labels))
        images, targets = images.clone(), targets.pad_rows(self._target_capacity)
        self._inputs: tuple[Tensor | None, ...] = (images, *targets)
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            outputs = step(images, targets)
        # Other threads of the caller's program may keep using the GPU meanwhile.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs: dict[str, Tensor] = step(images, targets)
        return outputs
