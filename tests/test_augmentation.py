from dataclasses import replace

import numpy as np
import pytest
import torch

from kerbsight.config.loader import resolve_settings
from kerbsight.data.loading.augmentation import Tiles
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.data.loading.hard_negatives import select_hard_negatives
from kerbsight.data.loading.image_table import ImageTable
from kerbsight.data.synthetic import render_street_scene
from kerbsight.structures.boxes import PAD_VALUE, compute_box_sizes
from kerbsight.structures.class_map import IGNORE_LABEL
from kerbsight.training.gpu_renderer import GpuBatchRenderer
from support import make_training_image

NO_COLOR_JITTER = {"augment.brightness": 0, "augment.saturation": 0, "augment.hue": 0, "augment.gamma": 0}
CROP_MOSAIC = {"augment.crop": [160, 96], "augment.mosaic": 0.5, "augment.aspect": 0.3, "augment.scale": 2}
IMAGE = make_training_image(
    (320, 96), (0, (20, 10, 80, 50)), (1, (150, 30, 170, 90)), (IGNORE_LABEL, (220, 20, 300, 70))
)


def create_loader(images, settings):
    return BatchLoader(images, resolve_settings({"model.name": "kerb-n"} | NO_COLOR_JITTER | settings))


@pytest.mark.parametrize(
    "layout", [{"augment.crop": [128, 64]}, CROP_MOSAIC, {"augment.layout": "mosaic", "augment.stack": 3}]
)
def test_boxes_and_ignore_regions_match_the_rendered_pixels(layout):
    batch = create_loader([IMAGE], layout | {"train.batch": 32}).get_batch(0)
    assert set(batch.labels) == {0, 1, IGNORE_LABEL}
    for batch_index, image in enumerate(batch.images):
        is_foreground = image.max(axis=2) > 200
        boxes = batch.boxes[batch.batch_indices == batch_index].round().astype(int)
        for left, top, right, bottom in boxes:
            assert is_foreground[top + 1 : max(0, bottom - 1), left + 1 : max(0, right - 1)].all()
        for left, top, right, bottom in boxes:
            is_foreground[max(0, top - 1) : bottom + 1, max(0, left - 1) : right + 1] = False
        assert not is_foreground.any()


@pytest.mark.parametrize(("width", "label"), [(50, 0), (30, IGNORE_LABEL)])
def test_a_mostly_cropped_object_becomes_an_ignore_region(width, label):
    tiles = Tiles(*map(np.array, ([0], [0], [[0, 0, width, 96]], [[1.0, 1.0]], [[0, 0]])))
    boxes, labels, _ = ImageTable([IMAGE]).project_boxes(tiles)
    assert labels.tolist() == [label]
    assert boxes.tolist() == [[20, 10, width, 50]]


def test_a_mosaic_of_downscaled_images_is_mostly_filled():
    settings = {"augment.crop": [160, 64], "augment.scale": 3, "augment.zoom_out": 1}
    padding_fractions = [
        (
            create_loader([IMAGE], settings | {"augment.mosaic": mosaic}).get_batch(0).images == PAD_VALUE
        ).mean()
        for mosaic in (0, 0.01)
    ]
    assert padding_fractions[1] < 0.5 * padding_fractions[0]


def test_aspect_jitter_covers_its_range():
    square = make_training_image((128, 128), (0, (54, 54, 74, 74)))
    settings = {"augment.crop": [128, 128], "augment.aspect": 0.3, "train.batch": 200}
    widths, heights = compute_box_sizes(create_loader([square], settings).get_batch(0).boxes).T
    assert np.quantile(widths / heights, [0, 1]) == pytest.approx([1 / 1.3, 1.3], rel=0.03)


def test_class_weights_multiply_the_sampling_probability():
    images = [make_training_image((64, 64), (label, (20, 20, 40, 40))) for label in (0, 1)]
    settings = {"augment.class_weights": {"B": 3}, "augment.object_share": 1, "train.batch": 600}
    loader = BatchLoader(images, resolve_settings({"model.name": "kerb-n"} | settings), classes=("a", "b"))
    assert loader.get_batch(0).labels.mean() == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize(("balance", "expected_fraction"), [(0, 0.1), (0.5, 0.25), (1, 0.5)])
def test_rare_classes_are_oversampled(balance, expected_fraction):
    images = [make_training_image((64, 64), (label, (20, 20, 40, 40))) for label in [0] * 9 + [1]]
    settings = {"augment.balance": balance, "augment.object_share": 1, "train.batch": 600}
    assert create_loader(images, settings).get_batch(0).labels.mean() == pytest.approx(
        expected_fraction, abs=0.05
    )


@pytest.mark.parametrize(
    "layout", [{"augment.crop": [128, 128]}, CROP_MOSAIC, {"augment.layout": "mosaic", "augment.stack": 2}]
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_gpu_renderer_matches_the_cpu_renderer(layout, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    images = [
        replace(IMAGE, size=size, cached_pixels=render_street_scene(*size))
        for size in [(320, 96), (200, 320)]
    ]
    settings = resolve_settings({"model.name": "kerb-n"} | layout)
    expected = BatchLoader(images, settings).get_batch(0)
    renderer = GpuBatchRenderer(images, torch.device(device))
    actual = BatchLoader(images, settings, renderer=renderer).get_batch(0)
    differences = np.abs(actual.images.cpu().numpy().astype(int) - expected.images)
    assert differences.mean() < 0.5 and np.quantile(differences, 0.999) <= 4


def test_hard_negatives_exclude_true_positives_ignore_regions_and_duplicates():
    on_object, in_ignore_region, on_background = [22, 10, 80, 50], [230, 30, 250, 50], [100, 10, 120, 40]
    boxes = np.array([on_object, in_ignore_region, on_background, [101, 10, 121, 40], [0, 60, 9, 90]], float)
    scores = np.array([[0.9, 0.4], [0.8, 0], [0.6, 0], [0.5, 0], [0.1, 0]])
    np.testing.assert_allclose(
        select_hard_negatives(IMAGE, boxes, scores), [[*on_background, 0.6], [*on_object, 0.4], [0] * 5]
    )


@pytest.fixture
def mining_loader():
    """Nine labeled images, and one whose rectangle has no label."""
    unlabeled = make_training_image((640, 64), (2, (600, 20, 620, 40)))
    unlabeled = replace(unlabeled, boxes=np.empty((0, 4)), labels=np.empty(0, int))
    settings = {"augment.crop": [64, 64], "train.batch": 400, "augment.object_share": 1}
    return create_loader([IMAGE] * 9 + [unlabeled], settings)


def test_every_image_is_scheduled_for_mining(mining_loader):
    pool = mining_loader.hard_negatives
    assert {index for step in range(1000) for index in pool.get_scheduled_indices(step)} == set(range(10))


def test_hard_negatives_are_sampled_as_crops(mining_loader):
    scored_boxes = mining_loader.hard_negatives.scored_boxes.copy()
    scored_boxes[9, 1] = (600, 20, 620, 40, 0.5)
    mining_loader.hard_negatives.set_scored_boxes(scored_boxes)
    batch = mining_loader.get_batch(0)
    negative_indices = set(range(400)) - set(batch.batch_indices)
    assert len(negative_indices) / 400 == pytest.approx(0.3, abs=0.06)
    assert all(batch.images[index, ..., 2].max() == 255 for index in negative_indices)
