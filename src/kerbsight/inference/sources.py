"""Reading frames from an image, a directory, a video, a ROS bag, a camera, a URL or an iterable."""

import os
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from kerbsight.data.formats.file_index import FileIndex
from kerbsight.inference.frames import ErrorHandler, FrameSource, SourceFrame
from kerbsight.inference.live_sources import (
    DEFAULT_RECONNECT_TIMEOUT,
    drop_stale_items,
    open_live_source,
    parse_resolution,
)
from kerbsight.utils.arrays import Array
from kerbsight.utils.bag_io import BAG_SUFFIXES, BagFile, is_bag
from kerbsight.utils.concurrency import map_with_prefetch
from kerbsight.utils.errors import FileError, KerbsightError
from kerbsight.utils.file_io import PathLike
from kerbsight.utils.image_input import ImageInput, convert_to_bgr
from kerbsight.utils.image_io import IMAGE_SUFFIXES, is_image, read_image
from kerbsight.utils.live_capture import CameraCapture, Capture, NetworkCapture, is_url
from kerbsight.utils.output_directory import list_generated_files
from kerbsight.utils.sorting import pad_numbers
from kerbsight.utils.video_io import VIDEO_SUFFIXES, VideoFile, is_video

UNSUPPORTED_SUFFIXES = frozenset({".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".exr"})
"""Images that cannot be decoded. In a directory they are reported as errors instead of being ignored."""


def _raise_error(error: FileError, lost_frame_count: int) -> None:
    raise error


def open_source(
    source: PathLike | int | Iterable[ImageInput],
    live: bool = False,
    on_error: ErrorHandler = _raise_error,
    topic: str | None = None,
    resolution: str | None = None,
    reconnect_timeout: float = DEFAULT_RECONNECT_TIMEOUT,
) -> FrameSource:
    """Return the frames of a path, a URL, a camera or an iterable, which `live` reads like a camera.

    Directories are searched recursively, except for earlier results and hidden directories.
    `on_error` is called during iteration, for a damaged video after its last decodable frame.
    `topic` is the image topic of ROS bags.
    """
    if not reconnect_timeout >= 0:
        raise KerbsightError(f"`reconnect_timeout` must be at least 0, got {reconnect_timeout}")
    size = None if resolution is None else parse_resolution(resolution)
    if capture := _create_capture(source, size):
        return open_live_source(capture, reconnect_timeout, on_error)
    if size:
        raise KerbsightError("`resolution` applies only to a camera or a URL")
    if isinstance(source, str | os.PathLike):
        return _open_files(*list_input_files(Path(source)), on_error, topic)
    assert not isinstance(source, int)
    frames = _read_iterable(source)
    return FrameSource([], lambda: drop_stale_items(frames, threading.Event()) if live else frames, live=live)


def _create_capture(source: object, size: tuple[int, int] | None) -> Capture | None:
    """Return None unless `source` is a camera's index, a device path or a URL."""
    if isinstance(source, int):
        return CameraCapture(source, size)
    if not isinstance(source, str | os.PathLike):
        return None
    text = os.fsdecode(source)
    if is_url(text):
        return NetworkCapture(text, size)
    if text.isdecimal() and not Path(text).exists():
        return CameraCapture(int(text), size)
    return CameraCapture(Path(text), size) if Path(text).is_char_device() else None


def list_input_files(path: Path) -> tuple[Path, list[Path]]:
    """Return a directory, and the images and recordings at `path` relative to it."""
    if path.is_dir():
        suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES | BAG_SUFFIXES | UNSUPPORTED_SUFFIXES
        files = set(FileIndex(path).list_files(*suffixes))
        names = sorted(file.relative_to(path) for file in files - list_generated_files(path))
        if not names:
            raise KerbsightError(f"{path} contains no images or videos other than results of detect")
        return path, names
    if is_url(str(path)):
        raise KerbsightError("expected a file or directory, got a URL")
    if not path.exists():
        raise KerbsightError(f"{path}: no such file or directory")
    if is_image(path) or is_recording(path):
        return path.parent, [Path(path.name)]
    raise KerbsightError(f"{path}: '{path.suffix}' is not the suffix of an image or a video")


def is_recording(path: Path) -> bool:
    return is_video(path) or is_bag(path)


def open_recording(path: Path, topic: str | None) -> VideoFile | BagFile:
    """Open a video, or the image `topic` of a ROS bag."""
    return BagFile(path, topic) if is_bag(path) else VideoFile(path)


def _open_files(directory: Path, names: list[Path], on_error: ErrorHandler, topic: str | None) -> FrameSource:
    """Return a source that yields the images first, then the frames of the recordings."""
    names = sorted(names, key=_get_natural_sort_key)
    image_names = [name for name in names if not is_recording(name)]
    recording_names = [name for name in names if is_recording(name)]

    def read_frames() -> Iterator[SourceFrame]:
        images = map_with_prefetch(try_read_image, (directory / name for name in image_names), workers=1)
        for index, (name, image) in enumerate(zip(image_names, images, strict=True)):
            if isinstance(image, FileError):
                on_error(image, 1)
            else:
                yield SourceFrame(name, index, image)
        for name in recording_names:
            yield from _read_recording(directory, name, on_error, topic)

    frame_count = len(image_names) + sum(
        estimate_frame_count(directory / name, topic) for name in recording_names
    )
    return FrameSource(names, read_frames, frame_count, directory.resolve())


def _get_natural_sort_key(name: Path) -> tuple[Path, str]:
    """Keep a directory's images together, with 2.jpg before 10.jpg, as tracking requires."""
    return name.parent, pad_numbers(name.name)


def try_read_image(path: Path) -> Array | FileError:
    if not is_image(path):
        return FileError(path, None, f"{path.suffix} images are not supported; convert them to JPEG or PNG")
    try:
        return read_image(path)
    except FileError as error:
        return error


def estimate_frame_count(path: Path, topic: str | None) -> int:
    try:
        return open_recording(path, topic).estimated_frame_count
    except FileError:  # reported when the recording is read
        return 1


def _read_recording(
    directory: Path, name: Path, on_error: ErrorHandler, topic: str | None
) -> Iterator[SourceFrame]:
    try:
        recording = open_recording(directory / name, topic)
        for index, seconds, pixels in recording.read_frames():
            yield SourceFrame(name, index, pixels, seconds, recording.frame_rate)
    except FileError as error:
        on_error(error, 0)
        return
    if damage := recording.describe_damage():
        on_error(FileError(recording.path, None, damage), recording.lost_frame_count)


def _read_iterable(images: Iterable[ImageInput]) -> Generator[SourceFrame]:
    start_time = time.monotonic()
    for index, image in enumerate(images):
        name = Path(image if isinstance(image, str | os.PathLike) else "frames")
        yield SourceFrame(name, index, convert_to_bgr(image), time.monotonic() - start_time)
