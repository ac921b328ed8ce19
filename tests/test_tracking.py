import json
from dataclasses import replace

import numpy as np
import pytest

import kerbsight
from kerbsight.inference.predictor import Predictor
from kerbsight.utils.image_io import write_image
from support import write_video
from test_predictor import IMAGE, METADATA
from test_stream import BLACK, detect_white_regions
from test_stream import METADATA as SPOT_METADATA

LEFT_BOX, RIGHT_BOX = [10, 10, 50, 50], [200, 10, 240, 50]


def track_scores(*frame_scores, **settings):
    """Return each frame's (track ID, class) pairs, given the class scores of LEFT_BOX and RIGHT_BOX."""
    outputs = ((np.float32([[LEFT_BOX, RIGHT_BOX]]), np.float32([scores])) for scores in frame_scores)
    predictor = Predictor(lambda batch: next(outputs), METADATA).with_settings(**settings)
    return [
        list(zip(result.detections.track_ids.tolist(), result.detections.names, strict=True))
        for result in predictor.stream([IMAGE] * len(frame_scores), track=True)
    ]


def render_moving_spot(index):
    image = BLACK.copy()
    image[16:32, 2 * index : 2 * index + 16] = 255
    return image


@pytest.fixture
def spot_model(monkeypatch):
    predictor = Predictor(detect_white_regions, SPOT_METADATA)
    monkeypatch.setattr(predictor, "create_parallel_predictor", lambda count: (predictor, 2))
    monkeypatch.setattr("kerbsight.pipelines.detect.load", lambda *arguments, **options: predictor)


def test_a_low_score_continues_a_track_but_starts_none():
    assert track_scores([[0.9, 0], [0.3, 0]], [[0.3, 0], [0.3, 0]], [[0.5, 0], [0.9, 0]]) == [
        [(1, "a")],
        [(1, "a")],
        [(2, "a"), (1, "a")],
    ]


@pytest.mark.parametrize(("missing_count", "expected_id"), [(25, 1), (35, 2)])
def test_a_track_survives_a_short_occlusion(missing_count, expected_id):
    visible, hidden = [[0.9, 0], [0, 0]], [[0, 0], [0, 0]]
    assert track_scores(visible, *[hidden] * missing_count, visible)[-2:] == [[], [(expected_id, "a")]]


def test_each_class_has_its_own_tracks_and_threshold():
    tracks = track_scores([[0.9, 0], [0.3, 0]], [[0, 0.05], [0, 0]], class_confidence={"b": 0.04})
    assert tracks == [[(1, "a")], [(2, "b")]]


def test_track_ids_are_indexed_converted_and_drawn():
    (result,) = Predictor(detect_white_regions, SPOT_METADATA).stream([render_moving_spot(0)], track=True)
    assert result.detections[0].to_supervision().tracker_id.tolist() == [1]
    assert (result.plot() != replace(result.detections, track_ids=None).plot(result.image)).any()


def test_tracks_restart_for_each_video(spot_model, tmp_path):
    (tmp_path / "in").mkdir()
    write_video(tmp_path / "in/a.avi", [render_moving_spot(index) for index in range(5)])
    write_video(tmp_path / "in/b.avi", [render_moving_spot(20)] * 2)
    kerbsight.detect(tmp_path / "in", out=tmp_path / "out", track=True)
    records = map(json.loads, (tmp_path / "out/detections.jsonl").read_text().splitlines())
    assert [[item["track_id"] for item in record["detections"]] for record in records] == [[1]] * 7


def test_mot_has_one_file_per_sequence(spot_model, tmp_path):
    for directory in ("in/a", "in/b", "other"):
        (tmp_path / directory).mkdir(parents=True)
        for index in range(12):
            write_image(tmp_path / f"{directory}/{index}.png", render_moving_spot(index))
    write_video(tmp_path / "in/clip.avi", [BLACK, render_moving_spot(0)])
    options = {"out": tmp_path / "out", "format": "mot", "draw": False}
    for _ in range(2):
        kerbsight.detect(tmp_path / "in", **options)
    expected = [[index + 1, 1, 2 * index + 1, 17, 16, 16, 1, -1, -1, -1] for index in range(12)]
    for name in ("a/tracks.txt", "b/tracks.txt"):
        np.testing.assert_allclose(np.loadtxt(tmp_path / "out" / name, delimiter=","), expected, atol=0.5)
    assert (tmp_path / "out/clip.txt").read_text().startswith("2,1,1.00,17.00,")
    kerbsight.detect(tmp_path / "other", **options)
    with pytest.raises(kerbsight.KerbsightError, match=r"would both be named tracks\.txt"):
        kerbsight.detect(tmp_path / "in/a", **options)
