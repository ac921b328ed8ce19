from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from kerbsight import KerbsightError
from kerbsight.config.schema import DetectSettings
from kerbsight.inference.postprocessing import apply_nms
from kerbsight.inference.predictor import Predictor
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures.boxes import compute_pairwise_iou
from kerbsight.structures.detections import Detections

METADATA = ModelMetadata(
    classes=("a", "b"), input_size=320, frame_size=(640, 200), detect=DetectSettings(), model={}
)
IMAGE = np.zeros((200, 640, 3), np.uint8)


def create_predictor(boxes, scores, inputs=None):
    def run_backend(batch):
        if inputs is not None:
            inputs.append(batch)
        return np.array([boxes], np.float32), np.array([scores], np.float32)

    return Predictor(run_backend, METADATA)


@pytest.mark.parametrize(("shape", "input_shape"), [((200, 640), (128, 320)), ((640, 200, 4), (320, 128))])
def test_the_network_input_keeps_the_aspect_ratio(shape, input_shape):
    inputs = []
    create_predictor([[0, 0, 1, 1]], [[0, 0]], inputs)(np.zeros(shape, np.uint8))
    assert inputs[0].shape == (1, *input_shape, 3)


def test_all_image_types_give_the_same_input(tmp_path):
    pixels, inputs = np.random.default_rng(0).integers(0, 256, IMAGE.shape, np.uint8), []
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels)[..., ::-1]).save(path := tmp_path / "rotated.png", exif=exif)
    predictor = create_predictor([[10, 10, 50, 50]], [[0.9, 0]], inputs)
    with Image.open(path) as image:
        results = predictor([pixels, path, image]) + predictor(np.stack([pixels] * 2)) + predictor([])
        assert [result.names for result in results] == [["a"]] * 5
        assert all((batch == inputs[0]).all() for batch in inputs)
        plotted = results[0].plot(image)
    assert (plotted[60, 20] != pixels[60, 20]).any() and (plotted[120:] == pixels[120:]).all()


def test_postprocessing_matches_a_hand_computed_example():
    boxes = [[10, 10, 50, 50], [12, 10, 52, 50], [300, 80, 330, 120], [100, 10, 120, 50], [0, 110, 9, 120]]
    scores = [[0.6, 0.5], [0.9, 0.0], [0.0, 0.7], [0.3, 0.3], [0.8, 0.0]]
    result = create_predictor(boxes, scores).with_settings(vote=False)(IMAGE)
    assert result.boxes.tolist() == [[24, 20, 104, 100], [600, 160, 640, 200], [20, 20, 100, 100]]
    assert result.names == ["a", "b", "b"]
    assert result.scores.tolist() == pytest.approx([0.9, 0.7, 0.5])
    assert result[result.labels == 0].names == ["a"]


@pytest.mark.parametrize("confidence", [0.01, 0.7])
def test_box_voting_is_independent_of_the_confidence_threshold(confidence):
    boxes = [[0, 0, 40, 10], [0, 0, 50, 10], [0, 0, 44, 10], [0, 0, 70, 10]]
    scores = [[0.8, 0], [0.5, 0], [0.3, 0], [0.6, 0]]
    detections = create_predictor(boxes, scores).with_settings(confidence=confidence)(IMAGE)
    # The third's score and the fourth's IoU are too low. The weights are 0.8 ** 2 and (0.5 * IoU 0.8) ** 2.
    assert detections.boxes.tolist() == [[0, 0, pytest.approx(2 * (0.64 * 40 + 0.16 * 50) / 0.8), 20]]
    assert detections.scores == pytest.approx([0.8])


def test_max_detections_selects_the_highest_scores():
    boxes = [[2 * index, 0, 2 * index + 2, 9] for index in range(150)]
    scores = np.random.default_rng(0).uniform(0.5, 1, (150, 2))
    detections = create_predictor(boxes, scores).with_settings(max_detections=3)(IMAGE)
    assert detections.scores == pytest.approx(np.sort(scores, axis=None)[:-4:-1])


@pytest.mark.parametrize(("class_count", "max_detections"), [(1, 1000), (3, 150), (80, 700)])
def test_nms_and_voting_match_their_definitions(class_count, max_detections):
    rng, count = np.random.default_rng(0), 1500
    corners = rng.uniform(0, 40, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(5, 60, (count, 2))]).astype(np.float32)
    scores, labels = rng.uniform(0, 1, count).round(2), rng.integers(0, class_count, count)
    ious = compute_pairwise_iou(boxes, boxes) * (labels == labels[:, None])
    kept = []
    for index in np.argsort(-scores, kind="stable"):
        if scores[index] >= 0.1 and len(kept) < max_detections and not (ious[index, kept] > 0.5).any():
            kept.append(index)
    weights = (ious[kept] * scores) ** 2 * ((ious[kept] > 0.6) & (scores >= scores[kept, None] / 2))
    candidates = Detections(boxes, scores, labels, ("a",) * class_count)
    actual = apply_nms(candidates, np.full(class_count, 0.1), DetectSettings(max_detections=max_detections))
    assert (actual.scores.tolist(), actual.labels.tolist()) == (scores[kept].tolist(), labels[kept].tolist())
    np.testing.assert_allclose(actual.boxes, weights @ boxes / weights.sum(axis=1, keepdims=True), rtol=1e-6)


def test_assigning_settings_updates_the_thresholds():
    predictor = create_predictor([[10, 10, 50, 50]], [[0.6, 0.3]])
    assert predictor(IMAGE).names == ["a"]
    predictor.settings = DetectSettings(confidence=0.7, class_confidence={"b": 0.2})
    assert predictor(IMAGE).names == ["b"]


def test_the_default_limit_allows_150_detections():
    boxes = [[2 * index, 0, 2 * index + 2, 9] for index in range(150)]
    assert len(create_predictor(boxes, [[0.9, 0]] * 150)(IMAGE)) == 150


@pytest.mark.parametrize(
    "image",
    [
        IMAGE.astype(float),
        IMAGE.transpose(2, 0, 1),
        IMAGE[:0],
        None,
        Path("no"),
        [None],
        Image.new("I;16", (9, 9)),
    ],
)
def test_invalid_images_are_rejected(image):
    with pytest.raises(KerbsightError):
        create_predictor([[0, 0, 1, 1]], [[0, 0]])(image)
