"""Writing annotated copies of images and videos."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path

from kerbsight.inference.frames import SourceFrame
from kerbsight.inference.writers import ResultWriter, WriteCallback
from kerbsight.structures.detections import Detections
from kerbsight.structures.drawing import draw_detections
from kerbsight.utils.annotated_media import mark_as_annotated
from kerbsight.utils.arrays import Array
from kerbsight.utils.file_io import translate_write_errors
from kerbsight.utils.image_io import is_image, write_image
from kerbsight.utils.output_directory import OutputDirectory

MAX_RATE_DENOMINATOR = 1001
MAX_RATE_NUMERATOR = 65535
"""MPEG-4 stores the numerator of the frame rate in 16 bits."""
QUANTIZER = "4"
LIVE_TICKS_PER_SECOND = 1000
"""The time base of a live recording, whose frame rate varies because frames are dropped."""


def create_annotated_writer() -> ResultWriter:
    """Return a writer of annotated images, and of annotated videos as MP4."""
    return ResultWriter([], _get_annotated_name, _open_annotated)


def _get_annotated_name(input_name: Path) -> Path:
    return input_name if is_image(input_name) else input_name.with_suffix(".mp4")


@contextmanager
def _open_annotated(directory: OutputDirectory) -> Iterator[WriteCallback]:
    video_name: Path | None = None
    encode_frame: Callable[[Array, float], None]

    def write_frame(frame: SourceFrame, detections: Detections) -> None:
        nonlocal video_name, encode_frame
        image = draw_detections(frame.pixels, detections)
        if frame.seconds is None:
            with directory.open_atomic(frame.name) as path:
                write_image(path, image)
                mark_as_annotated(path)
            return
        if frame.name != video_name:
            open_video.close()
            video_name = frame.name
            name, size = _get_annotated_name(frame.name), image.shape[1::-1]
            encode_frame = open_video.enter_context(_encode_video(directory, name, frame.frame_rate, size))
        encode_frame(image, frame.seconds)

    with ExitStack() as open_video:
        yield write_frame


@contextmanager
def _encode_video(
    directory: OutputDirectory, name: Path, frame_rate: float | None, size: tuple[int, ...]
) -> Iterator[Callable[[Array, float], None]]:
    """Yield a function of an image and its timestamp, which is used only if `frame_rate` is None."""
    import av
    from av.video.reformatter import VideoReformatter

    path, reformatter = directory.path / name, VideoReformatter()
    has_variable_rate, frame_rate = frame_rate is None, frame_rate or LIVE_TICKS_PER_SECOND
    max_denominator = max(1, min(MAX_RATE_DENOMINATOR, int(MAX_RATE_NUMERATOR / frame_rate)))
    rate = Fraction(min(frame_rate, MAX_RATE_NUMERATOR)).limit_denominator(max_denominator)
    directory.remove(name)
    with directory.open_for_append(name), translate_write_errors(path), ExitStack() as cleanup:
        cleanup.callback(mark_as_annotated, path)
        # The file is fragmented until it is closed, so it stays playable after a kill or a full disk.
        options = {"movflags": "hybrid_fragmented+frag_keyframe"}
        with av.open(path.resolve(), "w", format="mp4", container_options=options) as container:
            stream = container.add_stream("mpeg4", rate, options={"qmin": QUANTIZER, "qmax": QUANTIZER})
            codec = stream.codec_context
            codec.width, codec.height = size
            codec.pix_fmt, codec.thread_count = "yuv420p", 1

            tick, start_seconds = -1, None

            def encode_frame(image: Array, seconds: float) -> None:
                nonlocal tick, start_seconds
                frame = av.VideoFrame.from_numpy_buffer(image, format="bgr24")
                frame = reformatter.reformat(frame, codec.width, codec.height, codec.pix_fmt, threads=1)
                if has_variable_rate:
                    start_seconds = seconds if start_seconds is None else start_seconds
                    frame.pts = tick = max(tick + 1, round((seconds - start_seconds) * frame_rate))
                container.mux(stream.encode(frame))

            yield encode_frame
            container.mux(stream.encode())
