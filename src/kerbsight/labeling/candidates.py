"""Sampling a bounded pool of candidate frames from a source, and analyzing each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from kerbsight.data.frame_names import compute_source_id, format_frame_stem, parse_frame_name
from kerbsight.data.similarity import ImageDescriptor, compute_descriptor
from kerbsight.inference.sources import estimate_frame_count, is_recording, open_recording, try_read_image
from kerbsight.labeling.candidate_cache import CandidateCache
from kerbsight.labeling.prelabeler import Prelabeler
from kerbsight.structures.detections import Detections
from kerbsight.utils.annotated_media import AnnotatedMediaGuard
from kerbsight.utils.arrays import Array
from kerbsight.utils.concurrency import map_with_prefetch
from kerbsight.utils.errors import FileError
from kerbsight.utils.progress import track_progress

MIN_INTERVAL_SECONDS = 0.5
"""Frames of one recording that are closer in time are near-duplicates."""
MAX_KEYFRAME_INTERVALS = 2
"""Only keyframes are decoded if they are at most this many sampling intervals apart."""
JPEG_QUALITY = 95


class PoolFrame(NamedTuple):
    stem: str
    """The name in the output, without a suffix."""
    source: Path
    seconds: float | None = None
    """The timestamp in a recording. None for an image file."""


@dataclass(frozen=True, eq=False)
class Candidate:
    frame: PoolFrame
    image_path: Path
    descriptor: ImageDescriptor
    detections: Detections


class _IntervalSampler:
    """Accepts one timestamp per interval. The interval doubles after each `max_count` accepted ones.

    A recording that is much longer than its header declares therefore adds few candidates.
    """

    def __init__(self, interval_seconds: float, max_count: int) -> None:
        self._interval_seconds, self._max_count = interval_seconds, max_count
        self._count, self._next_seconds = 0, -math.inf

    def __call__(self, seconds: float) -> bool:
        if seconds < self._next_seconds:
            return False
        self._next_seconds = seconds + self._interval_seconds * 2 ** (self._count // self._max_count)
        self._count += 1
        return True


class PoolScanner:
    """Analyzes about `pool_size` evenly spaced frames of `paths`, and at least one of each recording."""

    def __init__(
        self, paths: list[Path], pool_size: int, topic: str | None, model: Prelabeler, cache: CandidateCache
    ) -> None:
        self._pool_size, self._topic, self._model, self._cache = pool_size, topic, model, cache
        self._recordings = list(filter(is_recording, paths))
        images = [path for path in paths if not is_recording(path)]
        frame_count = len(images) + sum(estimate_frame_count(path, topic) for path in self._recordings)
        self._stride = max(1, frame_count / pool_size)
        self._images = [images[int(index)] for index in np.arange(0, len(images) - 0.5, self._stride)]
        self._frame_count, self._scanned_frame_count = frame_count, 0.0
        self._guard = AnnotatedMediaGuard()
        self._source_ids: set[str] = set()
        self.errors: list[FileError] = []
        """The inputs that could not be read completely."""

    def scan_frames(self) -> list[Candidate]:
        """Return the candidates. Their pixels stay on disk."""
        candidates = []
        with track_progress("scanning") as on_progress:
            for result in map_with_prefetch(
                self._analyze_frame, self._read_inputs(), self._model.worker_count
            ):
                if isinstance(result, FileError):
                    self.errors.append(result)
                else:
                    candidates.append(result)
                on_progress(
                    min(1, self._scanned_frame_count / self._frame_count), f"{len(candidates)} frames"
                )
        return candidates

    def _read_inputs(self) -> Iterator[tuple[PoolFrame, Array | None]]:
        """Yield each frame, with its pixels unless it is an image file or is cached."""
        for path in (*self._images, *self._recordings):
            try:
                self._guard.reject_annotated(path)
                source_id = path.stem if parse_frame_name(path.stem) else compute_source_id(path)
                if source_id in self._source_ids:
                    continue  # a copy of another input
                self._source_ids.add(source_id)
                if is_recording(path):
                    yield from self._read_recording(path, source_id)
                else:
                    self._scanned_frame_count += self._stride
                    yield PoolFrame(source_id, path), None
            except FileError as error:
                if error.path != str(path):  # a failed write to the cache
                    raise
                self.errors.append(error)
            except OSError as error:
                self.errors.append(FileError(path, None, str(error.strerror)))

    def _read_recording(self, path: Path, source_id: str) -> Iterator[tuple[PoolFrame, Array | None]]:
        recording, start_count = open_recording(path, self._topic), self._scanned_frame_count

        def create_frame(seconds: float) -> PoolFrame:
            self._scanned_frame_count = start_count + seconds * recording.frame_rate
            return PoolFrame(format_frame_stem(source_id, seconds), path, seconds)

        summary = self._cache.read_arrays(source_id)
        timestamps = summary["seconds"].tolist() if summary else []
        if summary and all(self._cache.read_arrays(create_frame(seconds).stem) for seconds in timestamps):
            yield from ((create_frame(seconds), None) for seconds in timestamps)
            damage = str(summary["damage"])
        else:
            # Half a frame less, so that jitter in the timestamps does not skip a frame.
            interval_seconds, timestamps = (self._stride - 0.5) / recording.frame_rate, []
            sampler = _IntervalSampler(max(interval_seconds, MIN_INTERVAL_SECONDS), self._pool_size)
            for seconds, pixels in recording.sample_frames(
                sampler, MAX_KEYFRAME_INTERVALS * interval_seconds
            ):
                timestamps.append(seconds)
                yield create_frame(seconds), pixels
            damage = recording.describe_damage() or ""
            self._cache.write_arrays(source_id, seconds=timestamps, damage=damage)
        if damage:
            raise FileError(path, None, damage)

    def _analyze_frame(self, item: tuple[PoolFrame, Array | None]) -> Candidate | FileError:
        frame, pixels = item
        image_path = frame.source if frame.seconds is None else self._cache.path / f"{frame.stem}.jpg"
        if not (arrays := self._cache.read_arrays(frame.stem)):
            image = try_read_image(image_path) if pixels is None else pixels
            if isinstance(image, FileError):
                return image
            if frame.seconds is not None:
                content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
                self._cache.write_file(image_path.name, content.tobytes())
            arrays = compute_descriptor(image)._asdict() | pack_detections(self._model.detect(image))
            self._cache.write_arrays(frame.stem, **arrays)
        descriptor = ImageDescriptor(*(arrays[name] for name in ImageDescriptor._fields))
        return Candidate(frame, image_path, descriptor, unpack_detections(arrays, self._model.model_classes))


def pack_detections(detections: Detections) -> dict[str, Array]:
    return {"boxes": detections.boxes, "scores": detections.scores, "labels": detections.labels}


def unpack_detections(arrays: dict[str, Array], classes: tuple[str, ...]) -> Detections:
    return Detections(arrays["boxes"], arrays["scores"], arrays["labels"], classes)
