"""Several datasets in one command."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

import kerbsight
from kerbsight.config.loader import resolve_settings
from kerbsight.data.copies import find_copies, read_thumbnails
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.data.loading.hard_negatives import select_hard_negatives
from kerbsight.data.splits import HoldoutSplit, extend_split
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.protocols.registry import PROTOCOLS
from kerbsight.models.base import Targets
from kerbsight.models.brpn.loss import compute_roi_losses, ignore_unlabeled_objects
from kerbsight.models.gyolo.loss import compute_yolo_losses
from kerbsight.models.kerb.loss import compute_kerb_losses
from kerbsight.structures.class_map import CLASS_MASK_STRIDE, IGNORE_LABEL, ClassMap
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.image_io import write_image
from support import (
    TINY_SETTINGS,
    Interruption,
    make_detections,
    make_sample,
    make_training_image,
    write_files,
)

BOX = (20, 10, 60, 40)
CLASSES = ClassMap(("car", "person"))
CAR_TARGETS = Targets(
    torch.tensor([[0.0, 0, 8, 8]]),
    torch.tensor([0]),
    torch.tensor([0]),
    torch.tensor([True, False]).expand(1, 4, 4, 2),
)
"""One car in a 32 x 32 image whose dataset does not label class 1."""


def write_coco(root, names, video_ids, split="labels"):
    """One image per video id, each with an object of the first of the declared `names`."""
    images = [
        {"id": index, "file_name": f"{root.name}-{split}-{index}.png", "video_id": video_id}
        for index, video_id in enumerate(video_ids)
    ]
    document = {
        "images": images,
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "annotations": [
            {"id": index, "image_id": index, "category_id": 0, "bbox": [20, 10, 40, 30]}
            for index in range(len(images))
        ],
    }
    files = {f"{split}/{image['file_name']}": None for image in images}
    return write_files(root, files | {f"{split}/annotations.json": json.dumps(document)})


def list_names(dataset, split):
    return {sample.path.name for sample in dataset.get_split(split)}


@pytest.fixture(scope="module")
def paths(synthetic_dataset, tmp_path_factory):
    """A KITTI dataset with a predefined split, and a COCO dataset without one."""
    return [synthetic_dataset, write_coco(tmp_path_factory.mktemp("cones"), ["cone", "car"], range(8))]


def test_classes_are_joined_by_name_in_any_case(paths):
    assert load_dataset(paths).default_classes == ("Car", "Pedestrian", "Cyclist", "cone")


def test_a_declared_class_without_objects_is_labeled(paths):
    dataset = load_dataset(paths)
    classes = ClassMap(dataset.default_classes)
    assert [dataset.samples[index].find_unlabeled_classes(classes) for index in (0, -1)] == [(3,), (1, 2)]


@pytest.mark.parametrize("split", ["train", "val"])
def test_each_dataset_is_split_as_it_is_alone(paths, split):
    expected = set().union(*(list_names(load_dataset(path), split) for path in paths))
    assert list_names(load_dataset(paths), split) == expected


def test_a_common_sequence_is_in_one_split(tmp_path):
    first = write_coco(tmp_path / "first", ["car"], "abcdef")
    val_ids = [sample.sequence_id[-1] for sample in load_dataset(first).get_split("val")]
    second = write_coco(tmp_path / "second", ["car"], sorted(set("abcdef") - set(val_ids)))
    dataset = load_dataset([first, second])
    assert list_names(dataset, "val") == list_names(load_dataset(first), "val")
    assert len(dataset.get_split("train")) == len(dataset.samples) - len(val_ids)


def test_numeric_sequence_ids_do_not_collide(tmp_path):
    dataset = load_dataset([write_coco(tmp_path / name, ["car"], [1, 2]) for name in "ab"])
    assert len({sample.sequence_id for sample in dataset.samples}) == 4


def test_added_frames_join_the_surrounding_time_block():
    def make_frames(*numbers):
        return [make_sample(name=f"frame{number}", sequence_id="one") for number in numbers]

    split = HoldoutSplit(make_frames(0, 8), make_frames(20, 30))
    extended = extend_split(split, HoldoutSplit(make_frames(10, 25), make_frames(5)))
    assert [[sample.path.stem for sample in subset[2:]] for subset in extended] == [["frame5"], ["frame25"]]


def test_a_copy_of_another_datasets_val_image_is_not_trained_on(tmp_path):
    first, second = (write_coco(tmp_path / name, ["car"], range(4)) for name in "ab")
    copy = load_dataset(second).get_split("train")[0].path
    copy.write_bytes(load_dataset(first).get_split("val")[0].path.read_bytes())
    assert copy.name not in list_names(load_dataset([first, second]), "train")


def test_a_reduced_jpeg_decode_finds_a_resized_copy(tmp_path):
    image = cv2.resize(np.random.default_rng(0).integers(0, 256, (10, 20, 3), dtype=np.uint8), (521, 265))
    original, copy = (replace(make_sample(), path=tmp_path / name) for name in ("a.jpg", "b.png"))
    write_image(original.path, image)
    write_image(copy.path, cv2.resize(image, (400, 200), interpolation=cv2.INTER_AREA))
    assert find_copies([copy], [original], read_thumbnails([original, copy])) == {copy}


def test_a_repeated_dataset_is_rejected(paths):
    with pytest.raises(KerbsightError, match="distinct datasets"):
        load_dataset([paths[0], paths[0]])


@pytest.mark.parametrize("layout", [{"augment.mosaic": 1.0}, {"augment.layout": "mosaic"}])
def test_class_masks_follow_the_tiles(layout):
    images = [make_training_image((96, 64), (label, (0, 0, 96, 64))) for label in (0, 1)]
    images[0] = replace(images[0], unlabeled_classes=(1,))
    colors = {f"augment.{name}": 0 for name in ("hue", "saturation", "brightness", "gamma")}
    settings = resolve_settings({"model.name": "kerb-n", "train.batch": 8} | colors | layout)
    batch = BatchLoader(images, settings, classes=CLASSES.classes).get_batch(0)
    batch_size, row_count, column_count, _ = batch.class_masks.shape
    cells = batch.images[..., 0].reshape(batch_size, row_count, CLASS_MASK_STRIDE, column_count, -1)
    assert batch.class_masks[..., 0].all()
    assert np.array_equal(~batch.class_masks[..., 1], (cells == 255).any(axis=(2, 4)))


def test_kerb_has_no_gradient_for_an_unlabeled_class():
    output = torch.zeros(1, 4, 4, 6, requires_grad=True)
    settings = resolve_settings({"model.name": "kerb-n"}).loss
    sum(compute_kerb_losses([output], [8], CAR_TARGETS.pad_rows(3), settings).values()).backward()
    assert output.grad[..., 4].all() and not output.grad[..., 5].any()


def test_gyolo_does_not_penalize_a_detection_of_an_unlabeled_class():
    settings = resolve_settings({"model.name": "gyolo-n"}).loss

    def compute_loss(*logits):
        output = torch.full((1, 4, 4, 1, 7), -20.0)
        output[0, 3, 3, 0, 4:] = torch.tensor(logits)
        return sum(
            compute_yolo_losses([output], torch.full((1, 1, 2), 8.0), (8,), CAR_TARGETS, settings).values()
        )

    assert compute_loss(5, -20, 5) == compute_loss(-20, -20, -20) < compute_loss(5, 5, -20)


def test_brpn_does_not_penalize_a_detection_of_an_unlabeled_class():
    settings, rois = resolve_settings({"model.name": "brpn-lite"}).loss, torch.tensor([[0.0, 16, 16, 32, 32]])
    background, car, person = 20 * torch.eye(7)[4:, None]
    losses = [
        compute_roi_losses(outputs, rois, torch.tensor([True]), CAR_TARGETS, settings)["class"]
        for outputs in (person, background, car)
    ]
    assert losses[0] == losses[1] < losses[2]
    assert ignore_unlabeled_objects(person, rois, CAR_TARGETS).labels.tolist() == [0, IGNORE_LABEL]


def test_an_unlabeled_class_is_not_mined():
    image = replace(make_training_image((96, 64)), unlabeled_classes=(1,))
    negatives = select_hard_negatives(image, np.array([BOX], float), np.array([[0.0, 0.9]]))
    assert not negatives.any()


@pytest.mark.parametrize("protocol", ["coco", "voc"])
def test_a_detection_of_an_unlabeled_class_is_not_a_false_positive(protocol):
    samples = [replace(make_sample((name, BOX)), labeled_names=(name,)) for name in CLASSES.classes]
    detections = [
        make_detections(("car", BOX, 0.5), ("person", BOX, 0.9)),
        make_detections(("person", BOX, 0.5), ("car", BOX, 0.9)),
    ]
    assert Evaluation(PROTOCOLS[protocol], samples, detections, CLASSES).metrics["map"] == pytest.approx(100)


def test_check_names_the_unlabeled_classes(paths):
    result = kerbsight.check(paths)
    assert result["ok"] and result["format"] == "kitti+coco"
    assert f"Not labeled in {paths[0]}, so neither background nor scored there: cone." in result["notes"]


def test_convert_keeps_equal_file_names_apart(synthetic_dataset, unseen_dataset, tmp_path):
    kerbsight.convert([synthetic_dataset, unseen_dataset], "yolo", out=tmp_path / "out")
    assert len(load_dataset(tmp_path / "out").samples) == 60


def test_a_run_reopens_its_datasets(paths, tmp_path, checkpoint_every_step):
    options = {"out": tmp_path / "run", "epochs": 0.5, "threads": 1, "settings": TINY_SETTINGS}
    with pytest.raises(KeyboardInterrupt):
        kerbsight.train(paths, callbacks=[Interruption(2)], **options)
    with pytest.raises(KerbsightError, match="have changed"):
        kerbsight.train(paths[0], resume=True, **options)
    assert "cone" in kerbsight.train(paths, resume=True, **options)["classes"]
    kerbsight.report(tmp_path / "run", out=tmp_path / "report.html", threads=1)
    assert "cone" in (tmp_path / "report.html").read_text("utf-8")
