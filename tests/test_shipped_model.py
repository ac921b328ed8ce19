from pathlib import Path

import numpy as np

import kerbsight
from kerbsight.data.synthetic import render_street_scene

MODEL = Path(__file__).parent.parent / "models/kerb-n-kitti.onnx"
WEIGHTS = MODEL.with_suffix(".safetensors")


def test_its_weights_make_the_same_network():
    images = render_street_scene(832, 256)[None]
    exported, rebuilt = (kerbsight.load(path, device="cpu").backend(images) for path in (MODEL, WEIGHTS))
    np.testing.assert_allclose(rebuilt[1], exported[1], atol=1e-3)


def test_kittis_terms_pass_to_a_model_with_other_classes(synthetic_dataset, tmp_path):
    settings = {"train.batch": 2, "model.input_size": 160}
    kerbsight.train(
        synthetic_dataset, model=WEIGHTS, out=tmp_path, epochs=0.1, classes="Car", settings=settings
    )
    metadata = kerbsight.load(tmp_path).metadata
    assert metadata.classes == ("Car",)
    assert any("non-commercial" in terms for terms in metadata.terms)


def test_it_finds_the_two_near_cars_of_a_sequence_outside_kitti(find_real_data):
    detections = next(kerbsight.load(MODEL).stream(find_real_data("video/highway.mp4"))).detections
    assert detections[detections.boxes[:, 2] - detections.boxes[:, 0] > 100][:2].names == ["Car", "Car"]
