"""Two-pass detection, with a backend that detects white rectangles."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

import kerbsight
from kerbsight.config.schema import DetectSettings
from kerbsight.data.band_fitting import fit_band
from kerbsight.data.loading.training_images import load_training_images
from kerbsight.evaluation.band_evaluation import describe_band_coverage, select_pass_count
from kerbsight.evaluation.predictor_evaluation import evaluate_predictor
from kerbsight.evaluation.protocols.registry import PROTOCOLS
from kerbsight.inference.predictor import Predictor
from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures.class_map import IGNORE_LABEL, ClassMap
from kerbsight.structures.input_layout import Band, BandLayout, ResizeLayout
from kerbsight.utils.image_io import write_image
from support import TINY_SETTINGS, make_sample

WIDTH, HEIGHT = 960, 288
BAND = Band(top=1 / 3, bottom=2 / 3, zoom=1.5)
CLASSES = ClassMap(("car",))
METADATA = ModelMetadata(
    classes=CLASSES.classes,
    input_size=640,
    band=BAND,
    frame_size=(WIDTH, HEIGHT),
    detect=DetectSettings(vote=False),
    model={},
)
SMALL_BOX, LARGE_BOX, SMALL_BOX_ABOVE_BAND = [300, 130, 312, 142], [600, 60, 750, 240], [90, 20, 105, 35]


class RectangleBackend:
    """Detects the bright regions that are at least 8 pixels tall."""

    def __call__(self, images):
        stats = cv2.connectedComponentsWithStats((images[0, ..., 0] > 160).astype(np.uint8))[2][1:]
        boxes = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]])[stats[:, 3] >= 8]
        return boxes[None].astype(np.float32), np.full((1, len(boxes), 1), 0.9, np.float32)

    def create_parallel_backend(self, image_count):
        return self, 0


def draw_boxes(*boxes):
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right] = 255
    return image


def write_sample(path, *boxes):
    write_image(path, draw_boxes(*boxes))
    return replace(make_sample(*(("car", box) for box in boxes)), path=path)


def evaluate_boxes(directory, *boxes):
    predictor = Predictor(RectangleBackend(), METADATA)
    samples = [write_sample(directory / "0.png", *boxes)]
    return predictor, evaluate_predictor(predictor, samples, PROTOCOLS["voc"])


def test_both_passes_fit_the_pixels_of_one():
    assert METADATA.get_layout((WIDTH, HEIGHT)) == BandLayout((WIDTH, HEIGHT), (1280, 96), 96, 192, 960)
    assert METADATA.get_layout((WIDTH, HEIGHT), use_band=False).size == (640, 192)


def test_the_band_detects_an_object_that_one_pass_misses():
    predictor, image = Predictor(RectangleBackend(), METADATA), draw_boxes([300, 130, 309, 139])
    assert predictor(image).boxes.tolist() == [[300, 130, 309, 139]]
    assert not predictor.with_settings(band=False)(image)


def test_an_object_truncated_by_the_band_comes_from_the_coarse_pass():
    detections = Predictor(RectangleBackend(), METADATA)(draw_boxes(LARGE_BOX))
    np.testing.assert_allclose(detections.boxes, [LARGE_BOX], atol=3)


def test_a_small_truncated_object_has_a_lower_score():
    detections = Predictor(RectangleBackend(), METADATA)(draw_boxes([300, 180, 312, 194]))
    assert detections.boxes.tolist() == [[300, 180, 312, 192]]
    assert detections.scores == pytest.approx([0.9 * 0.9])


@pytest.mark.parametrize(("coarse_left", "is_completed"), [(302, True), (400, False)])
def test_a_truncated_box_takes_its_missing_edge_from_a_matching_coarse_box(coarse_left, is_completed):
    layout = METADATA.get_layout((WIDTH, HEIGHT))
    band_pass, coarse_pass = layout.passes
    boxes = np.vstack(
        [
            band_pass.project_boxes(np.array([[300, 170, 330, 230]])),
            coarse_pass.project_boxes(np.array([[coarse_left, 168, coarse_left + 30, 228]])),
        ]
    )
    boxes, scores = layout.restore_boxes(boxes, np.array([0.8, 0.3]))
    assert boxes[0] == pytest.approx([300, 170, 330, 228 if is_completed else layout.bottom])
    assert scores == pytest.approx([0.8 if is_completed else 0.9 * 0.8, 0.3])


def test_a_coarse_box_has_a_lower_score_only_within_the_band():
    layout = METADATA.get_layout((WIDTH, HEIGHT))
    boxes = layout.passes[1].project_boxes(np.array([[301, 121, 341, 161], LARGE_BOX]))
    assert layout.restore_boxes(boxes, np.ones(2))[1] == pytest.approx([0.7, 1])


def test_an_object_in_both_passes_has_the_bands_box():
    box = [301, 121, 341, 161]
    assert Predictor(RectangleBackend(), METADATA)(draw_boxes(box)).boxes.tolist() == [box]


def test_another_aspect_ratio_gets_one_pass():
    assert METADATA.get_layout((1280, 720)) == ResizeLayout((1280, 720), (640, 360))


def test_imgsz_gives_one_pass():
    assert METADATA.with_input_size(960).get_layout((WIDTH, HEIGHT)).size == (WIDTH, HEIGHT)


def test_tiles_keep_the_bands_detections():
    predictor = Predictor(RectangleBackend(), METADATA).with_settings(tile=320)
    np.testing.assert_allclose(predictor(draw_boxes(SMALL_BOX)).boxes, [SMALL_BOX], atol=1)


@pytest.mark.parametrize("cache_mb", [0, 100])
def test_training_boxes_cover_their_objects_in_both_passes(tmp_path, cache_mb):
    samples = [write_sample(tmp_path / "0.png", SMALL_BOX, LARGE_BOX)]
    (image,) = load_training_images(samples, CLASSES, 640, cache_mb, 1, BAND).values()
    assert image.labels.tolist() == [0, IGNORE_LABEL, IGNORE_LABEL, 0]
    for left, top, right, bottom in image.boxes.round().astype(int):
        assert image.load_pixels()[top:bottom, left:right].mean() > 180


@pytest.mark.parametrize(("row_range", "has_band"), [((170, 190), True), ((0, 270), False)])
def test_a_band_is_fitted_only_where_small_objects_cluster(tmp_path, row_range, has_band):
    tops = np.random.default_rng(0).integers(*row_range, 200)
    samples = [write_sample(tmp_path / "0.png", *([50, top, 66, top + 16] for top in tops))]
    band = fit_band(samples, CLASSES, 640)
    assert (band is not None) == has_band
    assert not band or (band.top < 160 / HEIGHT and band.bottom > 216 / HEIGHT)


@pytest.mark.parametrize(("box", "expected"), [([300, 130, 309, 139], True), (SMALL_BOX_ABOVE_BAND, False)])
def test_two_passes_are_kept_only_if_they_score_no_lower(tmp_path, box, expected):
    predictor, evaluation = select_pass_count(*evaluate_boxes(tmp_path, box))
    assert (predictor.metadata.detect.band, evaluation.metrics["map"]) == (expected, 100)


def test_small_objects_outside_the_band_are_reported(tmp_path):
    (note,) = describe_band_coverage(*evaluate_boxes(tmp_path, SMALL_BOX, SMALL_BOX_ABOVE_BAND))
    assert note.startswith("1 of 2 small objects lie outside")


def test_train_stores_the_band_that_check_reports(synthetic_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("kerbsight.data.band_fitting.MIN_OBJECT_COUNT", 10)
    monkeypatch.setattr("kerbsight.data.band_fitting.MIN_PROXY_GAIN", -1)
    expected = kerbsight.check(synthetic_dataset)
    settings = TINY_SETTINGS | {"model.input_size": expected["sizes"]["input_size"]}
    kerbsight.train(synthetic_dataset, out=tmp_path / "run", epochs=1, threads=1, settings=settings)
    assert kerbsight.load(tmp_path / "run").metadata.band.model_dump() == expected["band"]
