"""Video files as sequences of images."""

from collections.abc import Callable, Container, Iterator
from pathlib import Path

from kerbsight.utils import limits
from kerbsight.utils.arrays import Array

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
    | {".3gp", ".asf", ".wmv", ".flv", ".ogv", ".mxf", ".h264", ".h265", ".hevc", ".mjpeg", ".mjpg"}
)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.name.startswith(".")


def get_frame_filename(video: Path, index: int) -> Path:
    """Return the image file name for frame `index` of `video`."""
    return Path(f"{video.stem}_{index:06d}.jpg")


class VideoFile:
    def __init__(self, path: Path) -> None:
        # Imported here, so that a command on still images does not load PyAV.
        from kerbsight.utils.video_decoder import VideoDecoder

        self.path = path
        self._decoder = VideoDecoder(path)
        self.frame_rate = self._decoder.frame_rate
        self.estimated_frame_count = min(max(1, self._decoder.estimated_frame_count), limits.MAX_FILE_COUNT)
        """The frame count that the container declares, or else an estimate."""

    @property
    def lost_frame_count(self) -> int:
        """The number of undecodable or missing frames. Final once `read_frames` is exhausted."""
        return self._decoder.lost_frame_count

    def describe_damage(self) -> str | None:
        """Return a summary of the damage, or None if there is none. Final once `read_frames` is exhausted."""
        if not self._decoder.is_damaged:
            return None
        return (
            f"the video is damaged or truncated; frames lost: {self.lost_frame_count}, "
            f"decoded with errors: {self._decoder.corrupt_frame_count}"
        )

    def read_frames(self, frame_indices: Container[int] | None = None) -> Iterator[tuple[int, float, Array]]:
        """Yield index, seconds and upright BGR pixels. Decoding is sequential, since seeking is inexact.

        Decoding continues past damage. A lost frame's index is skipped, so later frames keep theirs.
        """
        for index, seconds, frame in self._decoder.decode_frames():
            if frame_indices is None or index in frame_indices:
                yield index, seconds, self._decoder.convert_frame(frame)

    def sample_frames(
        self, is_selected: Callable[[float], bool], max_keyframe_seconds: float
    ) -> Iterator[tuple[float, Array]]:
        """Yield seconds and pixels where `is_selected(seconds)`, among the frames that are cheap to decode.

        Those are the keyframes if they are at most `max_keyframe_seconds` apart, or else the reference
        frames. Frames with decoding errors are omitted.
        """
        for seconds, frame in self._decoder.decode_reference_frames(max_keyframe_seconds):
            if not frame.is_corrupt and is_selected(seconds):
                yield seconds, self._decoder.convert_frame(frame)
