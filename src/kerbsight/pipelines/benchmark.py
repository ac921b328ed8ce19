"""`bench`: end-to-end latency on this machine."""

import itertools
from collections.abc import Mapping
from typing import Any, TypedDict, cast

from kerbsight.data.synthetic import render_street_scene
from kerbsight.inference.latency import measure_latency
from kerbsight.inference.loading import load
from kerbsight.inference.sources import open_source
from kerbsight.utils.concurrency import resolve_thread_count
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import PathLike

MAX_BENCHMARK_IMAGES = 32


class BenchResult(TypedDict):
    fps: float
    milliseconds: dict[str, float]
    """The latency percentiles `p50`, `p90` and `p99`, and `max`."""
    frames: int
    width: int
    height: int
    input_size: int
    precision: str
    """The model's numeric format: `fp32`, `fp16` or `int8`."""
    threads: int


def bench(
    model: PathLike,
    *,
    source: PathLike | None = None,
    frames: int = 200,
    imgsz: int | None = None,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> BenchResult:
    """Measure the end-to-end latency of one image at a time, without decoding.

    Args:
        model: `kerb-n` (the bundled model), a run directory, an .onnx or a .safetensors file.
        source: An image, a directory or a video. The default is a synthetic scene.
        frames: The number of timed iterations, after the warm-up.
        imgsz: The input's long side, in pixels. The default is the model's.
        backend: `auto`, `onnxruntime`, `openvino`, `cuda` or `torch`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        threads: The number of CPU threads. The default is every available core.
        config: A YAML file of settings, of which only `detect.*` apply.
        settings: `detect.*` settings by dotted path, which override `config`.

    Returns:
        What `kerbsight bench --json` prints.
    """
    if frames < 1:
        raise KerbsightError(f"`frames` must be >= 1, got {frames}")
    predictor = load(
        model, imgsz=imgsz, backend=backend, device=device, threads=threads, config=config, settings=settings
    )
    if source:
        images = [frame.pixels for frame in itertools.islice(open_source(source), MAX_BENCHMARK_IMAGES)]
    else:
        images = [render_street_scene(*predictor.metadata.frame_size)]
    latency = measure_latency(predictor, images, frames)
    return cast(BenchResult, {**latency, "threads": resolve_thread_count(threads)})
