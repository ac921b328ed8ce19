"""ROS 1 and ROS 2 bags as sequences of images."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import FileError
from kerbsight.utils.image_io import read_image_header

logger = logging.getLogger(__name__)

BAG_SUFFIXES = frozenset({".bag", ".db3", ".mcap"})
IMAGE_MESSAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
RAW_ENCODINGS = {
    **dict.fromkeys(("bgr8", "8UC3"), (3, None)),
    **dict.fromkeys(("mono8", "8UC1"), (1, cv2.COLOR_GRAY2BGR)),
    **dict.fromkeys(("yuv422", "uyvy"), (2, cv2.COLOR_YUV2BGR_UYVY)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), (2, cv2.COLOR_YUV2BGR_YUY2)),
    "rgb8": (3, cv2.COLOR_RGB2BGR),
    "rgba8": (4, cv2.COLOR_RGBA2BGR),
    "bgra8": (4, cv2.COLOR_BGRA2BGR),
    "bayer_rggb8": (1, cv2.COLOR_BayerRGGB2BGR),
    "bayer_bggr8": (1, cv2.COLOR_BayerBGGR2BGR),
    "bayer_gbrg8": (1, cv2.COLOR_BayerGBRG2BGR),
    "bayer_grbg8": (1, cv2.COLOR_BayerGRBG2BGR),
}
"""The bytes per pixel and the `cv2.cvtColor` code of each `sensor_msgs/Image` encoding."""


def is_bag(path: Path) -> bool:
    return path.suffix.lower() in BAG_SUFFIXES and not path.name.startswith(".")


class BagFile:
    """One image topic of a bag, with `VideoFile`'s interface. Seconds count from the start of the bag.

    The default `topic` is the one with the most messages, preferring names without "depth".
    """

    def __init__(self, path: Path, topic: str | None = None) -> None:
        self.path, self.lost_frame_count, self._first_error = path, 0, ""
        with _open_reader(path) as reader:
            counts = {
                name: info.msgcount
                for name, info in sorted(reader.topics.items())
                if info.msgtype in IMAGE_MESSAGE_TYPES and info.msgcount
            }
            seconds = reader.duration / 1e9
        if not counts:
            raise FileError(path, None, "has no Image or CompressedImage messages")
        if topic and topic not in counts:
            raise FileError(path, None, f"has no image topic {topic}, only {', '.join(counts)}")
        self._topic = topic or max(counts, key=lambda name: ("depth" not in name.lower(), counts[name]))
        self._other_topics = [] if topic else [name for name in counts if name != self._topic]
        self.estimated_frame_count = count = counts[self._topic]
        self.frame_rate = (count - 1) / seconds if count > 1 and seconds > 0 else 1.0

    def describe_damage(self) -> str | None:
        """Return a summary of the damage, or None if there is none. Final once the frames are read."""
        count = self.lost_frame_count
        return f"{count} images of {self._topic} cannot be decoded: {self._first_error}" if count else None

    def read_frames(self) -> Iterator[tuple[int, float, Array]]:
        """Yield index, seconds and BGR pixels."""
        return self._read_messages(lambda seconds: True)

    def sample_frames(
        self, is_selected: Callable[[float], bool], max_keyframe_seconds: float
    ) -> Iterator[tuple[float, Array]]:
        """Yield seconds and BGR pixels where `is_selected(seconds)`. Every message is a keyframe."""
        return ((seconds, pixels) for _, seconds, pixels in self._read_messages(is_selected))

    def _read_messages(self, is_selected: Callable[[float], bool]) -> Iterator[tuple[int, float, Array]]:
        if self._other_topics:
            logger.info(
                f"{self.path}: reading {self._topic}; `topic` selects {', '.join(self._other_topics)}"
            )
        with _open_reader(self.path) as reader:
            messages = reader.messages(reader.topics[self._topic].connections)
            for index, (connection, timestamp, content) in enumerate(messages):
                if not is_selected(seconds := (timestamp - reader.start_time) / 1e9):
                    continue
                try:
                    pixels = _decode_message(self.path, reader.deserialize(content, connection.msgtype))
                except Exception as error:
                    self.lost_frame_count += 1
                    self._first_error = self._first_error or getattr(error, "reason", str(error))
                else:
                    yield index, seconds, pixels


@contextmanager
def _open_reader(path: Path) -> Iterator[Any]:
    try:
        from rosbags.highlevel import AnyReader
        from rosbags.typesys import Stores, get_typestore
    except ModuleNotFoundError:
        raise FileError(path, None, "reading a bag needs rosbags; install kerbsight[rosbags]") from None
    try:
        # Bags from before ROS 2 Iron contain no message definitions.
        with AnyReader([path], default_typestore=get_typestore(Stores.LATEST)) as reader:
            yield reader
    except Exception as error:  # rosbags lets the errors of its decompressors and of SQLite propagate
        raise FileError(path, None, f"not a readable bag: {error}") from error


def _decode_message(path: Path, message: Any) -> Array:
    if not hasattr(message, "encoding"):
        read_image_header(path, message.data.tobytes())  # enforces the pixel limit
        if (pixels := cv2.imdecode(message.data, cv2.IMREAD_COLOR)) is None:
            raise ValueError(f"invalid {message.format} data")
        return pixels
    if message.encoding not in RAW_ENCODINGS:
        raise ValueError(f"the encoding {message.encoding} is not supported")
    channel_count, conversion = RAW_ENCODINGS[message.encoding]
    rows = message.data.reshape(message.height, message.step)[:, : message.width * channel_count]
    pixels = np.array(rows).reshape(message.height, message.width, channel_count)
    return pixels if conversion is None else cv2.cvtColor(pixels, conversion)
