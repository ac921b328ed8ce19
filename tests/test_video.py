"""Decoding intact, damaged and truncated videos."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from kerbsight.utils.video_io import VideoFile

FRAME_COUNT = 60
CODECS = {"a.mp4": "libx264", "a.mkv": "libx264", "a.webm": "libvpx", "a.avi": "mjpeg", "b.avi": "libx264"}


def encode_video(path, codec, timestamps=range(FRAME_COUNT), rotation=0):
    """The top left corner of frame n has the gray level 4n."""
    texture = cv2.resize(np.random.default_rng(0).integers(0, 255, (12, 40, 3), dtype=np.uint8), (400, 96))
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", container_options=options) as container:
        stream = container.add_stream(codec, 25)
        context = stream.codec_context
        context.width, context.height, context.gop_size, context.thread_count = 160, 96, 10, 1
        context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for index, timestamp in enumerate(timestamps):
            image = texture[:, 3 * index : 3 * index + 160].copy()
            image[:32, :32] = 4 * index
            frame = av.VideoFrame.from_ndarray(image, format="bgr24")
            frame.pts, frame.time_base = timestamp, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(("name", "codec"), [*CODECS.items(), ("a.ts", "libx264"), ("a.h264", "libx264")])
def test_an_intact_video_has_no_damage(tmp_path, name, codec):
    video = VideoFile(encode_video(tmp_path / name, codec))
    assert [frame[:2] for frame in video.read_frames()] == [
        (n, pytest.approx(n / 25)) for n in range(FRAME_COUNT)
    ]
    assert video.describe_damage() is None


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_variable_frame_rate_is_not_damage(tmp_path, name):
    video = VideoFile(encode_video(tmp_path / name, "libx264", [*range(20), *range(50, 110, 3)]))
    assert [index for index, _, _ in video.read_frames()] == list(range(40))
    assert video.describe_damage() is None


@pytest.mark.parametrize(("name", "codec"), CODECS.items())
def test_frames_after_damage_keep_their_index(tmp_path, name, codec):
    path = encode_video(tmp_path / name, codec)
    content, size = bytearray(path.read_bytes()), path.stat().st_size
    content[size // 2 : size // 2 + size // 10] = bytes(size // 10)
    path.write_bytes(content)
    video = VideoFile(path)
    frames = list(video.read_frames())
    assert 0 < video.lost_frame_count == FRAME_COUNT - len(frames) < 20
    index, _, pixels = frames[-1]
    assert index == FRAME_COUNT - 1 == pytest.approx(pixels[4:28, 4:28].mean() / 4, abs=1)


@pytest.mark.parametrize(("name", "codec"), CODECS.items())
def test_the_frames_missing_from_a_truncated_video_are_counted(tmp_path, name, codec):
    path = encode_video(tmp_path / name, codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    video = VideoFile(path)
    decoded_count = len(list(video.read_frames()))
    assert decoded_count >= 25
    assert f"frames lost: {FRAME_COUNT - decoded_count}," in video.describe_damage()


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_the_display_rotation_is_applied_as_opencv_does(tmp_path, rotation):
    path = encode_video(tmp_path / "a.mp4", "libx264", range(2), rotation)
    expected = cv2.VideoCapture(str(path)).read()[1]
    assert expected.shape[:2] == ((96, 160) if rotation == 180 else (160, 96))
    np.testing.assert_allclose(next(VideoFile(path).read_frames())[2], expected, atol=3)
