"""Connections to cameras and network streams. No name or message contains a URL's credentials."""

import os
import re
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

import cv2

from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import FileError, KerbsightError
from kerbsight.utils.image_io import check_pixel_limit

if TYPE_CHECKING:
    from av import Packet, VideoCodecContext, VideoFrame

URL_SCHEMES = ("rtsp", "rtsps", "http", "https")
OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS = 10, 5
DEMUXER_OPTIONS = {
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,udp,rtp,crypto",
    # Frames that are read for probing would be stale.
    "analyzeduration": "100000",
    "fpsprobesize": "0",
}
RTSP_OPTIONS = {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video"}
"""UDP loses packets, which corrupts frames."""

LazyImage = Callable[[], Array | None]
"""Returns BGR pixels, or None for a corrupt frame. It is not called for a frame that is dropped."""


class Capture(Protocol):
    name: Path
    """The name of the results."""
    address: str
    """The name in messages."""

    def read_images(self) -> Generator[LazyImage]:
        """Connect, and yield images until the connection ends. Raise FileError if it fails."""


class CameraCapture:
    """A camera, by index or by the path of a Video4Linux device."""

    def __init__(self, device: int | Path, size: tuple[int, int] | None) -> None:
        self._arguments = (device,) if isinstance(device, int) else (str(device), cv2.CAP_V4L2)
        self._size, self.address = size, f"camera {device}"
        self.name = Path(f"camera{device}" if isinstance(device, int) else device.name.replace(".", "-"))

    def read_images(self) -> Generator[LazyImage]:
        capture = cv2.VideoCapture(*self._arguments)
        try:
            if not capture.isOpened():
                raise FileError(self.address, None, "cannot be opened")
            if self._size:
                capture.set(cv2.CAP_PROP_FRAME_WIDTH, self._size[0])
                capture.set(cv2.CAP_PROP_FRAME_HEIGHT, self._size[1])
            while (result := capture.read())[0]:
                height, width = result[1].shape[:2]
                if self._size not in (None, (width, height)):
                    reason = f"does not support this `resolution`; it selected {width}x{height}"
                    raise FileError(self.address, None, reason)
                yield result[1].view  # a LazyImage
        finally:
            capture.release()


class NetworkCapture:
    """An RTSP or HTTP stream, scaled to `size`. Messages omit the path too, which can contain a token."""

    def __init__(self, url: str, size: tuple[int, int] | None) -> None:
        from av.video.reformatter import VideoReformatter

        scheme, host = _parse_url(url)
        self._url, self._size = scheme + url[len(scheme) :], size or (None, None)
        self._is_http, self._reformatter = scheme.startswith("http"), VideoReformatter()
        self.address, self.name = f"{scheme}://{host}", Path(re.sub(r"\W+", "-", f"{scheme}-{host}"))

    def read_images(self) -> Generator[LazyImage]:
        import av

        timeout = (OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
        options = DEMUXER_OPTIONS if self._is_http else DEMUXER_OPTIONS | RTSP_OPTIONS
        try:
            # If the application enabled FFmpeg's log, its records contain the URL and request headers.
            with (
                av.logging.Capture() as log_records,
                av.open(self._url, container_options=options, timeout=timeout) as container,
            ):
                if self._is_http and (container.duration or container.size):
                    raise FileError(self.address, None, "serves a file, not a live stream; download it")
                if not container.streams.video or not (decoder := container.streams.video[0].codec_context):
                    raise FileError(self.address, None, "has no video stream with a supported codec")
                if is_mjpeg := decoder.name == "mjpeg":
                    decoder = av.CodecContext.create("mjpeg", "r")  # outlives the connection
                read_time = time.monotonic()
                for packet in container.demux(video=0):
                    # After a timeout, FFmpeg returns the stale packet in its parser instead of an error.
                    if time.monotonic() - read_time >= READ_TIMEOUT_SECONDS:
                        raise FileError(self.address, None, "cannot be read: timed out")
                    log_records.clear()
                    if not is_mjpeg:
                        yield from (
                            partial(self._convert_frame, frame) for frame in _decode_packet(decoder, packet)
                        )
                    elif packet.size:  # no frame depends on another, so dropped ones need no decoding
                        yield partial(self._decode_jpeg, decoder, packet)
                    read_time = time.monotonic()
                return
        except av.FFmpegError as error:
            reason = "timed out" if isinstance(error, av.ExitError) else error.strerror
        # Outside the handler, since the original exception contains the URL.
        raise FileError(self.address, None, f"cannot be read: {reason}")

    def _decode_jpeg(self, decoder: VideoCodecContext, packet: Packet) -> Array | None:
        return next(map(self._convert_frame, _decode_packet(decoder, packet)), None)

    def _convert_frame(self, frame: VideoFrame) -> Array:
        check_pixel_limit(self.name, frame.width, frame.height)
        width, height = self._size
        return self._reformatter.reformat(frame, width, height, "bgr24", threads=1).to_ndarray()


def _decode_packet(decoder: VideoCodecContext, packet: Packet) -> list[VideoFrame]:
    """Return the intact frames. After an error, decoding recovers at the next keyframe."""
    import av

    try:
        return [frame for frame in decoder.decode(packet) if not frame.is_corrupt]
    except av.FFmpegError:
        return []


def is_url(source: str) -> bool:
    """Whether `source` is a URL, even a malformed one, which then must not appear in a message."""
    return bool(re.search(r"\w\w:/|[^/\\]{2}:[^\\]*@|\?\w+=", source)) and not os.path.exists(source)  # noqa: PTH110


def _parse_url(url: str) -> tuple[str, str]:
    """Return the scheme, and the host with its port."""
    with suppress(ValueError):
        parts = urlsplit(url)
        # An unescaped delimiter in a password makes the user name parse as the host.
        has_one_authority = url.count("@") == parts.netloc.count("@")
        is_supported = parts.scheme in URL_SCHEMES and url.lower().startswith(f"{parts.scheme}://")
        if is_supported and has_one_authority and parts.hostname and parts.port != 0:
            return parts.scheme, parts.netloc.rpartition("@")[2]
    raise KerbsightError(
        f"`source` is neither a file nor a valid URL with one of the schemes {', '.join(URL_SCHEMES)}; "
        "percent-encode the characters / ? # [ ] in a password, and @ in a path or query"
    )
