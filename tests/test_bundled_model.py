"""The pretrained `kerb-n` in the package."""

import json
from collections import Counter
from hashlib import sha256

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import kerbsight
from kerbsight import KerbsightError
from kerbsight.config.loader import resolve_settings
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.synthetic import render_street_scene
from kerbsight.models.backbones import download
from kerbsight.pipelines.options import TrainOptions
from kerbsight.storage.model_paths import BUNDLED_WEIGHTS
from kerbsight.structures.boxes import compute_pairwise_iou
from kerbsight.training.weight_init import create_initial_weights
from kerbsight.utils.image_io import read_image_header
from support import TINY_SETTINGS, make_training_image

IMAGES = [make_training_image((96, 64), (0, (8, 20, 44, 44)))]
SMALL_RUN = {"train.batch": 2, "model.input_size": 160, "augment.crop": [64, 64]}

RENAMED_CLASSES = {
    "data.classes": ["Car", "cone", "barrel"],
    "data.merge": {"Pedestrian": "cone", "Cyclist": "barrel"},
}


@pytest.fixture(autouse=True)
def empty_hub(monkeypatch):
    monkeypatch.setattr(download, "try_to_load_from_cache", lambda *file: pytest.fail("the hub was used"))


def initialize_weights(classes, settings):
    return create_initial_weights(TrainOptions(settings=settings).resolve_settings(), classes, IMAGES)


def get_bundled_output(class_name):
    return load_file(BUNDLED_WEIGHTS)["heads.0.weight"][
        4 + kerbsight.load().classes.index(class_name)
    ].float()


def test_its_files_take_at_most_3_mb():
    assert sum(path.stat().st_size for path in BUNDLED_WEIGHTS.parent.iterdir()) <= 3e6


def test_its_metadata_credits_the_data():
    data_terms, backbone_terms, truck_terms = kerbsight.load("kerb-n").metadata.terms
    assert "PASCAL VOC" in data_terms and "apache-2.0" in backbone_terms
    assert "model-labeled by facebook/detr-resnet-50" in truck_terms


def test_both_files_hold_the_same_network():
    images = render_street_scene(640, 192)[None]
    exported, rebuilt = (kerbsight.load(model).backend(images) for model in ("kerb-n", BUNDLED_WEIGHTS))
    np.testing.assert_allclose(exported[1], rebuilt[1], atol=0.01)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((1242, 375), 832),
        ((1280, 720), 608),
        ((720, 1280), 608),
        ((3840, 2160), 608),
        ((500, 375), 320),
        ((9, 1), 320),
    ],
)
def test_the_input_size_follows_the_image(size, expected):
    assert kerbsight.load().metadata.get_input_size(*size) == expected


@pytest.mark.parametrize("is_bundled", [True, False])
def test_imgsz_sets_the_input_size(is_bundled, one_epoch_run):
    predictor, shapes = kerbsight.load("kerb-n" if is_bundled else one_epoch_run, imgsz=256), []
    backend = predictor.backend
    predictor.backend = lambda images: shapes.append(images.shape) or backend(images)
    predictor(render_street_scene(1280, 720))
    assert shapes == [(1, 160, 256, 3)]


def test_an_invalid_imgsz_is_refused():
    with pytest.raises(KerbsightError, match="`imgsz` must be an integer from 64 to 8192, got 0"):
        kerbsight.load(imgsz=0)


def test_an_export_goes_to_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kerbsight.export("kerb-n", imgsz=320)
    assert kerbsight.load(tmp_path / "kerb-n.onnx").metadata.get_input_size(1280, 720) == 320


def test_evaluation_scores_the_datasets_classes(synthetic_dataset):
    assert list(kerbsight.eval(synthetic_dataset, "kerb-n")["classes"]) == ["Car", "Pedestrian", "Cyclist"]


def test_class_outputs_carry_over_by_meaning():
    outputs = initialize_weights(["Pedestrian", "Van", "rider", "lorry", "cone"], {})["heads.0.weight"][4:]
    for output, source in zip(outputs, ["person", "car", "cyclist", "truck"], strict=False):
        assert torch.equal(output, get_bundled_output(source))
    assert outputs[4].std() == pytest.approx(0.01, rel=0.5)


def test_init_classes_overrides_the_mapping():
    settings = {"init.classes": {"Cone": "bottle", "car": None}}
    cone, car = initialize_weights(["cone", "car"], settings)["heads.0.weight"][4:]
    assert torch.equal(cone, get_bundled_output("bottle"))
    assert not torch.equal(car, get_bundled_output("car"))


@pytest.mark.parametrize("mapping", [{"cone": "botle"}, {"con": "bottle"}])
def test_an_unknown_name_in_init_classes_is_refused(mapping):
    with pytest.raises(KerbsightError, match=r"unknown class in init\.classes"):
        initialize_weights(["cone"], {"init.classes": mapping})


@pytest.mark.parametrize(
    "settings", [{"model.name": "brpn-lite"}, {"model.channels": 32}, {"model.stride": 4}]
)
def test_another_architecture_starts_from_its_backbone(settings):
    weights = initialize_weights(["car"], settings)
    for name, expected in load_file(BUNDLED_WEIGHTS).items():
        assert not name.startswith("backbone.") or torch.equal(
            weights[name], expected.to(weights[name].dtype)
        )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "kerb-n"),
        ({"init.weights": "imagenet"}, "imagenet"),
        ({"model.name": "kerb-s"}, "imagenet"),
        ({"model.backbone": "mobilenetv4_slim"}, "imagenet"),
        ({"model.pretrained": False}, None),
        ({"model.name": "gyolo-n"}, None),
    ],
)
def test_the_default_initial_weights_follow_the_backbone(settings, expected):
    assert TrainOptions(settings=settings).resolve_settings().init.weights == expected


def test_another_backbone_cannot_start_from_it():
    with pytest.raises(KerbsightError, match=r"set init\.weights=imagenet"):
        TrainOptions(model="kerb-s", settings={"init.weights": "kerb-n"}).resolve_settings()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (0.003, 24)),
        (RENAMED_CLASSES, (0.01, 12)),
        (RENAMED_CLASSES | {"train.lr": 0.002}, (0.002, 12)),
        (RENAMED_CLASSES | {"init.classes": {"cone": "person"}}, (0.003, 24)),
        (RENAMED_CLASSES | {"init.weights": "imagenet"}, (0.003, 24)),
        (RENAMED_CLASSES | {"train.optimizer": "adamw"}, (0.003, 24)),
        (RENAMED_CLASSES | {"model.name": "brpn-lite"}, (0.003, 24)),
    ],
)
def test_mostly_new_classes_have_their_own_defaults(synthetic_dataset, settings, expected):
    train = TrainOptions(settings=settings).resolve_settings(load_dataset(synthetic_dataset)).train
    assert (train.lr, train.batch) == expected


def test_a_run_with_new_classes_stores_its_defaults_and_resumes(synthetic_dataset, tmp_path):
    options = {"out": tmp_path, "epochs": 0.1, "settings": SMALL_RUN | RENAMED_CLASSES}
    result = kerbsight.train(synthetic_dataset, **options)
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["train.lr"] == 0.01
    assert kerbsight.train(synthetic_dataset, resume=True, **options) == result


def test_a_run_records_its_initial_weights(synthetic_dataset, tmp_path):
    kerbsight.train(synthetic_dataset, out=tmp_path, epochs=0.1, settings=SMALL_RUN)
    manifest = json.loads((tmp_path / "run.json").read_text())
    assert resolve_settings(manifest["settings"]).init.weights == "kerb-n"
    assert manifest["init_sha256"] == sha256(BUNDLED_WEIGHTS.read_bytes()).hexdigest()
    assert kerbsight.load(tmp_path).metadata.terms == kerbsight.load().metadata.terms


def test_best_yaml_repeats_a_fine_tuning(unseen_dataset, converged_run, tmp_path):
    settings = {"search.population": 3, "search.iterations": 0, "augment.crop": TINY_SETTINGS["augment.crop"]}
    kerbsight.tune(
        unseen_dataset, model=converged_run, out=tmp_path / "run", epochs=0.1, threads=1, settings=settings
    )
    repeated = TrainOptions(config=tmp_path / "run/best.yaml").resolve_settings()
    assert repeated.init.weights == str(converged_run.resolve() / "model.safetensors")


def test_it_finds_the_near_cars_of_a_highway_and_no_people(find_real_data):
    results = [result.detections for result in kerbsight.load().stream(find_real_data("video/highway.mp4"))]
    counts = Counter(name for detections in results for name in detections.names)
    assert counts["person"] + counts["cyclist"] <= 1
    for detections in results:
        assert detections[detections.boxes[:, 2] - detections.boxes[:, 0] > 100].names.count("car") == 2


def test_it_finds_people_taller_than_half_the_image(find_real_data):
    predictor, best_ious = kerbsight.load(), []
    for sample in load_dataset(find_real_data("kitti")).get_split("val"):
        is_tall = sample.boxes[:, 3] - sample.boxes[:, 1] > read_image_header(sample.path).size[1] / 2
        if len(people := sample.boxes[is_tall & (sample.names == "Pedestrian")]):
            detections = predictor(sample.path)
            boxes = detections.boxes[detections.labels == predictor.classes.index("person")]
            best_ious += compute_pairwise_iou(people, boxes).max(axis=1, initial=0).tolist()
    assert np.mean(np.greater(best_ious, 0.5)) > 0.5
