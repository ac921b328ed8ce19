import itertools
import json
import threading
import tracemalloc

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerbsight
from kerbsight.config.schema import DetectSettings
from kerbsight.inference.predictor import Predictor
from kerbsight.inference.tiling import compute_tile_windows
from kerbsight.storage.model_metadata import ModelMetadata
from support import write_video

METADATA = ModelMetadata(
    classes=("spot",), input_size=320, frame_size=(320, 320), detect=DetectSettings(), model={}
)
BLACK = np.zeros((64, 64, 3), np.uint8)


def detect_white_regions(batch):
    """A backend that detects white regions that are at least four input pixels wide."""
    stats = cv2.connectedComponentsWithStats((batch[0, ..., 0] > 127).astype(np.uint8))[2][1:]
    stats = stats[stats[:, 2] >= 4]
    return np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]])[None], np.ones((1, len(stats), 1))


def test_a_video_streams_with_its_timestamps(tmp_path):
    video = write_video(tmp_path / "clip.avi", [BLACK, BLACK + 255, BLACK])
    actual = [
        (result.frame, result.seconds, len(result.detections))
        for result in Predictor(detect_white_regions, METADATA).stream(video)
    ]
    assert actual == [(0, 0, 0), (1, 0.1, 1), (2, 0.2, 0)]


def test_stream_items_name_their_file_and_unpack_to_four_values(tmp_path):
    write_video(tmp_path / "clip.avi", [BLACK])
    cv2.imwrite(tmp_path / "a.png", BLACK)
    results = list(Predictor(detect_white_regions, METADATA).stream(tmp_path))
    assert [result.source for result in results] == ["a.png", "clip.avi"]
    assert [(frame, seconds) for frame, seconds, _, _ in results] == [(0, None), (0, 0)]


def test_an_endless_iterable_streams_in_constant_memory():
    frames = (np.zeros((320, 320, 3), np.uint8) for _ in itertools.count())
    tracemalloc.start()
    indices = [
        result.frame
        for result in itertools.islice(Predictor(detect_white_regions, METADATA).stream(frames), 200)
    ]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert indices == list(range(200))
    assert peak < 20 * 320 * 320 * 3


def test_a_live_source_drops_stale_frames():
    busy, delivered = threading.Event(), threading.Event()

    def read_camera():
        yield BLACK
        busy.wait(10)
        yield from [BLACK] * 9
        delivered.set()
        raise OSError("unplugged")

    stream = Predictor(detect_white_regions, METADATA).stream(read_camera(), live=True)
    first = next(stream)
    busy.set()
    delivered.wait(10)
    second = next(stream)
    assert (first.frame, second.frame) == (0, 9) and first.seconds < second.seconds
    with pytest.raises(OSError, match="unplugged"):
        next(stream)


def test_detect_opens_a_camera_by_index(one_epoch_run, tmp_path, monkeypatch):
    video, capture = write_video(tmp_path / "clip.avi", [BLACK] * 5), cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda index: capture(str(video) if index == 2 else "nothing"))
    kerbsight.detect("2", one_epoch_run, out=tmp_path / "output", reconnect_timeout=0)
    assert json.loads((tmp_path / "output/detections.jsonl").read_text().splitlines()[-1])["frame"] == 4
    assert (tmp_path / "output/camera2.mp4").stat().st_size
    with pytest.raises(kerbsight.KerbsightError, match="camera 3: cannot be opened"):
        kerbsight.detect(3, one_epoch_run)


def test_tiling_detects_small_objects_in_a_4k_image_without_duplicates():
    image = np.zeros((2160, 3840, 3), np.uint8)
    expected_boxes = [
        [0, 0, 16, 16],
        [632, 500, 648, 516],
        [1000, 1000, 1900, 1700],
        [3824, 2144, 3840, 2160],
    ]
    for left, top, right, bottom in expected_boxes:
        image[top:bottom, left:right] = 255
    predictor = Predictor(detect_white_regions, METADATA)
    assert len(predictor(image)) == 1
    np.testing.assert_allclose(
        sorted(predictor.with_settings(tile=640)(image).boxes.tolist()), expected_boxes, atol=8
    )


@given(
    width=st.integers(65, 5000),
    height=st.integers(1, 5000),
    tile_size=st.integers(64, 900),
    position=st.floats(0, 1),
)
def test_every_small_object_is_inside_some_tile(width, height, tile_size, position):
    windows = np.array(compute_tile_windows((width, height), tile_size) or [(0, 0, width, height)])
    size = np.minimum(tile_size // 5 - 1, (width, height))
    top_left = position * (np.array([width, height]) - size)
    assert ((windows[:, :2] <= top_left) & (top_left + size <= windows[:, 2:] + 1e-9)).all(axis=1).any()


def test_results_convert_to_supervision():
    converted = Predictor(detect_white_regions, METADATA)(BLACK + 255).to_supervision()
    assert (converted.xyxy.tolist(), converted.area.tolist()) == ([[0, 0, 64, 64]], [64 * 64])
    assert (converted.class_id.tolist(), converted["class_name"].tolist()) == ([0], ["spot"])
