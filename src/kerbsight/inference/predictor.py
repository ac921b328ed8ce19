"""Preprocessing, inference and postprocessing, common to all models and backends."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast, overload

import numpy as np

from kerbsight.config.schema import DetectSettings
from kerbsight.inference.backends.base import Backend
from kerbsight.inference.frames import SourceFrame
from kerbsight.inference.live_sources import DEFAULT_RECONNECT_TIMEOUT
from kerbsight.inference.postprocessing import VOTING_SCORE_RATIO, apply_nms
from kerbsight.inference.preprocessing import preprocess_image
from kerbsight.inference.sources import open_source
from kerbsight.inference.tiling import compute_tile_windows, touches_tile_border
from kerbsight.inference.tracking import LOW_SCORE_RATIO, track_objects
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures.boxes import compute_box_sizes
from kerbsight.structures.class_map import ClassMap
from kerbsight.structures.detections import Detections
from kerbsight.structures.input_layout import Band
from kerbsight.structures.sample import Sample
from kerbsight.utils.arrays import Array
from kerbsight.utils.concurrency import map_with_prefetch
from kerbsight.utils.errors import create_unknown_name_error
from kerbsight.utils.file_io import PathLike
from kerbsight.utils.image_input import ImageInput, convert_to_bgr
from kerbsight.utils.progress import ProgressCallback, ignore_progress

CANDIDATES_PER_DETECTION = 10
"""NMS receives the `CANDIDATES_PER_DETECTION * max_detections` candidates with the highest scores."""


def get_class_thresholds(metadata: ModelMetadata, settings: DetectSettings) -> Array:
    """Return the confidence threshold of every class. Raise if `settings` names an unknown class."""
    thresholds = np.full(len(metadata.classes), settings.confidence, np.float32)
    for name, confidence in settings.class_confidence.items():
        (label,) = ClassMap(metadata.classes).encode([name])
        if label < 0:
            raise create_unknown_name_error("class in detect.class_confidence", name, metadata.classes)
        thresholds[label] = confidence
    return thresholds


class _FrameFields(NamedTuple):
    frame: int
    """The index in the source, counting dropped frames."""
    seconds: float | None
    """The video timestamp, or the time since a live source or iterable started. None for image files."""
    image: Array
    detections: Detections


class FrameResult(_FrameFields):
    """One frame of `Predictor.stream`. It unpacks to `frame`, `seconds`, the BGR `image` and `detections`."""

    source: str = ""
    """The file's path within the source, or the name of a live source."""

    def plot(self) -> Array:
        """Return a copy of `image` with the detections drawn on it."""
        return self.detections.plot(self.image)


class Predictor:
    """Detects objects in images and video. `kerbsight.load` creates one.

        predictor = kerbsight.load("kerb-n")
        detections = predictor("street.jpg")

    Args:
        backend: The runtime that executes the network.
        metadata: The model's classes, input size and default settings.
        settings: The `detect.*` settings. The default is `metadata.detect`.
    """

    def __init__(
        self, backend: Backend, metadata: ModelMetadata, settings: DetectSettings | None = None
    ) -> None:
        self.backend = backend
        self.metadata = metadata
        self.settings = settings or metadata.detect

    @property
    def settings(self) -> DetectSettings:
        """The `detect.*` settings. Assigning them updates `thresholds`."""
        return self._settings

    @settings.setter
    def settings(self, settings: DetectSettings) -> None:
        self._thresholds = get_class_thresholds(self.metadata, settings)
        self._settings = settings

    @property
    def thresholds(self) -> Array:
        """The confidence thresholds from `settings`, in the order of `classes`."""
        return self._thresholds

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, which `Detections.labels` index."""
        return self.metadata.classes

    @property
    def active_band(self) -> Band | None:
        """The model's band, unless `settings` turn it off."""
        return self.metadata.band if self.settings.band else None

    @overload
    def __call__(self, image: ImageInput) -> Detections: ...
    @overload
    def __call__(self, image: list[Any] | tuple[ImageInput, ...]) -> list[Detections]: ...
    def __call__(self, image: ImageInput | Sequence[ImageInput]) -> Detections | list[Detections]:
        """Return the detections in an image, by descending score, with boxes in the image's pixels.

        Args:
            image: The path of an image file, a PIL image, or a uint8 array of shape (height, width, 3) in
                OpenCV's BGR order. Grayscale and BGRA arrays are accepted too. For a list or tuple of
                these, or an array of shape (batch, height, width, 3), the result is a list.

        Raises:
            KerbsightError: If the file cannot be decoded, or the array has another shape or dtype.
        """
        if isinstance(image, list | tuple) or (isinstance(image, np.ndarray) and image.ndim == 4):
            return [self._detect_objects(convert_to_bgr(item)) for item in image]
        return self._detect_objects(convert_to_bgr(cast(ImageInput, image)))

    def _detect_objects(self, pixels: Array, score_ratio: float = 1) -> Detections:
        """Return the detections with at least `score_ratio` times their class's confidence threshold."""
        min_scores = self.thresholds * min(score_ratio, VOTING_SCORE_RATIO if self.settings.vote else 1)
        parts = [self._predict_candidates(pixels, min_scores, self.settings.band)]
        for window in compute_tile_windows(pixels.shape[1::-1], self.settings.tile):
            left, top, right, bottom = window
            detections = self._predict_candidates(pixels[top:bottom, left:right], min_scores, use_band=False)
            detections = replace(detections, boxes=detections.boxes + np.array([left, top] * 2, np.float32))
            parts.append(detections[~touches_tile_border(detections.boxes, window, pixels.shape[1::-1])])
        columns = zip(*((part.boxes, part.scores, part.labels) for part in parts), strict=True)
        boxes, scores, labels = map(np.concatenate, columns)
        return apply_nms(
            Detections(boxes, scores, labels, self.classes), score_ratio * self.thresholds, self.settings
        )

    def stream(
        self,
        source: PathLike | int | Iterable[ImageInput],
        live: bool = False,
        *,
        track: bool = False,
        resolution: str | None = None,
        reconnect_timeout: float = DEFAULT_RECONNECT_TIMEOUT,
    ) -> Iterator[FrameResult]:
        """Yield a `FrameResult` for every frame of `source`, in constant memory.

        Args:
            source: The path of a video, image or directory, an RTSP or HTTP URL, a camera's index or device
                path, or an iterable of images.
            live: Whether to read an iterable in a background thread, and drop all but the newest frame
                when the caller is slower than the source. A camera or URL is always read this way.
            track: Whether to assign `Detections.track_ids`.
            resolution: The frame size of a camera or URL, such as `"1280x720"`.
            reconnect_timeout: For how many seconds to retry after a camera or URL disconnects.

        Raises:
            KerbsightError: If `source` cannot be opened, when iteration reaches a damaged file, or when
                `reconnect_timeout` expires.
        """
        frames = open_source(source, live, resolution=resolution, reconnect_timeout=reconnect_timeout)
        for frame, detections in self.predict_frames(frames, track):
            result = FrameResult(frame.index, frame.seconds, frame.pixels, detections)
            result.source = frame.name.as_posix()
            yield result

    def predict_frames(
        self, frames: Iterable[SourceFrame], track: bool, worker_count: int = 0
    ) -> Generator[tuple[SourceFrame, Detections]]:
        """Yield each frame with its detections. Detection is concurrent, and tracking sequential."""
        score_ratio = LOW_SCORE_RATIO if track else 1
        results = map_with_prefetch(
            lambda frame: (frame, self._detect_objects(frame.pixels, score_ratio)), frames, worker_count
        )
        return track_objects(results, self.thresholds) if track else results

    def predict_samples(
        self, samples: Sequence[Sample], on_progress: ProgressCallback = ignore_progress
    ) -> list[Detections]:
        """Return the detections of `samples` in order, using several threads if the backend benefits."""
        results, (predictor, worker_count) = [], self.create_parallel_predictor(len(samples))
        for detections in map_with_prefetch(predictor, [sample.path for sample in samples], worker_count):
            results.append(detections)
            on_progress(len(results) / len(samples), "")
        return results

    def create_parallel_predictor(self, image_count: int) -> tuple[Predictor, int]:
        """Return a predictor for concurrent calls on `image_count` images, and the number of workers.

        One image per core has a higher throughput than all cores on one image. The number of workers is 0
        if concurrency gains nothing.
        """
        backend, worker_count = self.backend.create_parallel_backend(image_count)
        return Predictor(backend, self.metadata, self.settings), worker_count

    def with_settings(self, **overrides: Any) -> Predictor:
        """Return a predictor with the same backend and other settings, such as `confidence=0.5`.

        The keywords are the `detect.*` settings without the prefix. `confidence` also discards the
        per-class thresholds.
        """
        settings = DetectSettings.model_validate(self.settings.get_retained_values(overrides) | overrides)
        return Predictor(self.backend, self.metadata, settings)

    def _predict_candidates(self, pixels: Array, min_scores: Array, use_band: bool) -> Detections:
        batch, layout = preprocess_image(pixels, self.metadata, use_band)
        (all_boxes,), (all_scores,) = self.backend(batch)
        # Comparing with a scalar is several times faster than broadcasting a short row.
        flat_indices = np.flatnonzero(all_scores >= (min_scores if np.ptp(min_scores) else min_scores[0]))
        scores = all_scores.ravel()[flat_indices]
        max_count = CANDIDATES_PER_DETECTION * self.settings.max_detections
        if len(flat_indices) > max_count:
            top_indices = np.sort(np.argpartition(scores, -max_count)[-max_count:])
            flat_indices, scores = flat_indices[top_indices], scores[top_indices]
        box_indices, labels = np.divmod(flat_indices, len(self.classes))
        boxes, scores = layout.restore_boxes(all_boxes[box_indices], scores)
        boxes = boxes.astype(np.float32)
        is_valid = (compute_box_sizes(boxes).min(axis=1) > 0) & (scores >= min_scores[labels])
        return Detections(boxes, scores, labels, self.classes)[is_valid]
