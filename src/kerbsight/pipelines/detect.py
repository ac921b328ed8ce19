"""`detect`: inference on images, videos, cameras and network streams."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, nullcontext, suppress
from typing import Any, TypedDict

from kerbsight.config.loader import flatten_sections
from kerbsight.config.presets import DEFAULT_MODEL
from kerbsight.inference.live_sources import DEFAULT_RECONNECT_TIMEOUT
from kerbsight.inference.loading import load
from kerbsight.inference.results_output import STDOUT_PATH, open_output, open_stdout
from kerbsight.inference.sources import open_source
from kerbsight.inference.writers import WRITER_FACTORIES
from kerbsight.storage.run_directory import resolve_output_directory
from kerbsight.utils.errors import FileError, KerbsightError, create_unknown_name_error
from kerbsight.utils.file_io import PathLike
from kerbsight.utils.progress import track_progress

logger = logging.getLogger(__name__)


class DetectResult(TypedDict):
    ok: bool
    """False if an input was not read completely."""
    out: str
    frames: int
    """The number of processed images and video frames."""
    lost_frames: int
    errors: list[dict[str, str]]
    """`file` and `reason` for each input that failed."""
    detections: int
    classes: dict[str, int]
    """The detection count of each class."""
    seconds: float


def detect(
    source: PathLike | int,
    model: PathLike = DEFAULT_MODEL,
    *,
    out: PathLike | None = None,
    format: str = "jsonl",
    draw: bool = True,
    track: bool = False,
    conf: float | None = None,
    imgsz: int | None = None,
    topic: str | None = None,
    resolution: str | None = None,
    reconnect_timeout: float = DEFAULT_RECONNECT_TIMEOUT,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> DetectResult:
    """Detect objects, and write the detections and annotated copies of the input to `out`.

    Args:
        source: An image, a directory, a video, a ROS bag, an RTSP or HTTP URL, or a camera's index or
            device path.
        model: `kerb-n` (the bundled model), a run directory, an .onnx or a .safetensors file.
        out: The output directory. The default is a new one under `runs/`. With `"-"`, JSONL goes to
            stdout, and no file is written.
        format: `jsonl`, `kitti`, `coco`, `yolo`, or `mot`, which implies `track`.
        draw: Whether to write annotated images or video.
        track: Whether to assign track IDs.
        conf: The confidence threshold for all classes (`detect.confidence`), which overrides `settings`.
        imgsz: The input's long side, in pixels. The default is the model's.
        topic: The image topic of ROS bags. The default is the one with the most messages.
        resolution: The frame size of a camera or URL, such as `"1280x720"`.
        reconnect_timeout: For how many seconds to retry after a camera or URL disconnects.
        backend: `auto`, `onnxruntime`, `openvino`, `cuda` or `torch`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        threads: The number of CPU threads. The default is every available core.
        config: A YAML file of settings, of which only `detect.*` apply.
        settings: `detect.*` settings by dotted path, which override `config`.

    Returns:
        What `kerbsight detect --json` prints.

    Raises:
        KerbsightError: If no frame can be read, or if a write fails.
    """
    if format not in WRITER_FACTORIES:
        raise create_unknown_name_error("format", format, WRITER_FACTORIES)
    output_directory = resolve_output_directory(out, "detect")
    if output_directory == STDOUT_PATH and format != "jsonl":
        raise KerbsightError(f"`format` must be jsonl if `out` is -, got {format}")
    if conf is not None:
        settings = flatten_sections(settings or {}) | {"detect.confidence": conf}
    errors: list[tuple[FileError, int]] = []
    frames = open_source(
        source,
        on_error=lambda error, lost_count: errors.append((error, lost_count)),
        topic=topic,
        resolution=resolution,
        reconnect_timeout=reconnect_timeout,
    )
    predictor = load(
        model, imgsz=imgsz, device=device, backend=backend, threads=threads, config=config, settings=settings
    )
    predictor, worker_count = predictor.create_parallel_predictor(frames.frame_count)

    start_time, frame_count = time.monotonic(), 0
    class_counts = Counter(dict.fromkeys(predictor.classes, 0))
    results = predictor.predict_frames(frames, track or format == "mot", worker_count)
    try:
        # A live source that cannot be opened must leave no output directory behind.
        first_results = list(itertools.islice(results, 1 if frames.live else 0))
        if errors and not first_results:
            raise errors.pop()[0]
        with (
            closing(results),
            open_stdout()
            if output_directory == STDOUT_PATH
            else open_output(output_directory, frames, predictor.classes, format, draw) as write_frame,
            track_progress("detecting") as on_progress,
            suppress(KeyboardInterrupt) if frames.live else nullcontext(),  # Ctrl-C ends a live source
        ):
            for frame, detections in itertools.chain(first_results, results):
                write_frame(frame, detections)
                class_counts.update(detections.names)
                frame_count += 1
                progress = 0 if frames.live else min(1, frame_count / frames.frame_count)
                on_progress(progress, f"{frame_count} frames")
        if errors and not frame_count:
            raise errors.pop()[0]
    finally:
        for error, _ in errors:
            logger.warning(f"error: {error}")
    return {
        "ok": not errors,
        "out": str(output_directory),
        "frames": frame_count,
        "lost_frames": sum(lost_count for _, lost_count in errors),
        "errors": [{"file": error.path, "reason": error.reason} for error, _ in errors],
        "detections": class_counts.total(),
        "classes": dict(class_counts),
        "seconds": round(time.monotonic() - start_time, 3),
    }
