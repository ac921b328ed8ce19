"""Static, FP16 and end-to-end exports, in ONNX Runtime, OpenVINO, OpenCV DNN and C++."""

import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

import kerbsight
from kerbsight import KerbsightError
from kerbsight.config.schema import DetectSettings
from kerbsight.exporters.end_to_end import build_end_to_end_model
from kerbsight.exporters.static_shapes import fix_shapes
from kerbsight.inference.backends.onnx_runtime import load_onnx_predictor
from kerbsight.inference.predictor import Predictor
from kerbsight.inference.preprocessing import preprocess_image
from kerbsight.models.checkpoint import load_detector, save_weights
from kerbsight.structures.input_layout import Band, BandLayout
from onnx_runtimes import OPENVINO_DIRECTORY, RUNTIMES, assert_tensorrt_rules

ROOT = Path(__file__).parents[1]
IMAGE = cv2.resize(
    cv2.imread(str(ROOT / "docs/images/highway.jpg")), (640, 185), interpolation=cv2.INTER_AREA
)
BLANK_IMAGE = np.full_like(IMAGE, 114)
FORMS = {
    "dynamic": {},
    "static": {"resolution": "640x185"},
    "fp16": {"fp16": True},
    "end_to_end": {"resolution": "640x185", "end_to_end": True},
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """The path of each form of the bundled model, with two passes."""
    directory = tmp_path_factory.mktemp("forms")
    detector, metadata = load_detector(ROOT / "src/kerbsight/weights/kerb-n.safetensors")
    band = Band(top=0.1, bottom=0.62, zoom=1.5)
    update = {"band": band, "frame_size": (1280, 370), "input_size": 416, "max_input_pixels": None}
    update["detect"] = DetectSettings(confidence=0.6)
    save_weights(directory / "model.safetensors", detector.state_dict(), metadata.model_copy(update=update))
    return {
        name: kerbsight.export(directory / "model.safetensors", threads=1, **options)["onnx"]
        for name, options in FORMS.items()
    }


@pytest.fixture(scope="module")
def predictor(exports):
    return kerbsight.load(exports["dynamic"], threads=1)


def assert_rows_match(rows, detections, box_tolerance=0.5, score_tolerance=0.01):
    assert len(detections) > 0
    np.testing.assert_array_equal(rows[:, 5], detections.labels)
    np.testing.assert_allclose(rows[:, 4], detections.scores, atol=score_tolerance)
    np.testing.assert_allclose(rows[:, :4], detections.boxes, atol=box_tolerance)


def test_each_form_has_its_own_file_name(exports):
    assert [Path(path).stem for path in exports.values()] == [
        "model",
        "model-640x185",
        "model-fp16",
        "model-640x185-end-to-end",
    ]


@pytest.mark.parametrize("form", FORMS)
def test_a_form_meets_the_tensorrt_import_rules(exports, form):
    assert_tensorrt_rules(exports[form])


@pytest.mark.parametrize("runtime", ["openvino", "opencv"])
@pytest.mark.parametrize(("form", "factor"), [("dynamic", 1), ("static", 1), ("fp16", 100)])
def test_another_runtime_returns_the_same_candidates(exports, predictor, runtime, form, factor):
    images = preprocess_image(IMAGE, predictor.metadata)[0]
    boxes, scores = RUNTIMES[runtime](exports[form])(images, ["boxes", "scores"])
    expected_boxes, expected_scores = predictor.backend(images)
    np.testing.assert_allclose(boxes, expected_boxes, atol=0.01 * factor)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4 * factor)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_an_end_to_end_graph_returns_the_detections_of_the_predictor(exports, predictor, runtime):
    assert isinstance(predictor.metadata.get_layout((640, 185)), BandLayout)
    run_graph = RUNTIMES[runtime](exports["end_to_end"])
    assert run_graph(BLANK_IMAGE[None], ["detections"])[0].shape == (0, 6)
    assert_rows_match(run_graph(IMAGE[None], ["detections"])[0], predictor(IMAGE))


@pytest.mark.parametrize(
    ("image_size", "settings"),
    [
        ((640, 185), {"confidence": 0.1}),
        ((640, 185), {"confidence": 0.1, "class_confidence": {"car": 0.3}, "vote": False, "nms_iou": 0.3}),
        ((640, 185), {"confidence": 0.1, "band": False, "max_detections": 7}),
        ((1000, 411), {"confidence": 0.1}),  # one pass, after halving
    ],
)
def test_end_to_end_postprocessing_is_exact(exports, predictor, image_size, settings):
    """Only resizing is inexact, so the predictor's network receives the graph's resized image here."""
    predictor, image = predictor.with_settings(**settings), cv2.resize(IMAGE, image_size)
    metadata = predictor.metadata.model_copy(update={"detect": predictor.settings}).with_static_size(
        image_size
    )
    model = build_end_to_end_model(fix_shapes(onnx.load(exports["dynamic"]), metadata.static_size), metadata)
    resized_name = next(node.input[0] for node in model.graph.node if node.name.startswith("subgraph"))
    model.graph.output.add(name=resized_name)
    rows, resized = RUNTIMES["onnxruntime"](model.SerializeToString())(
        image[None], ["detections", resized_name]
    )

    def run_backend(images):
        assert np.abs(resized - images).max() <= 2
        return predictor.backend(resized.astype(np.uint8))

    assert_rows_match(rows, Predictor(run_backend, metadata)(image), box_tolerance=0.01, score_tolerance=1e-4)


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_the_cpp_example_prints_the_detections_of_the_predictor(exports, predictor, tmp_path):
    (library,) = OPENVINO_DIRECTORY.glob("libs/libopenvino.*")
    options = [f"-I{OPENVINO_DIRECTORY}/include", library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run(
        ["c++", "-std=c++17", ROOT / "examples/detect.cpp", *options, "-o", tmp_path / "detect"], check=True
    )
    frames = BLANK_IMAGE.tobytes() + IMAGE.tobytes()
    output = subprocess.check_output([tmp_path / "detect", exports["end_to_end"]], input=frames)
    rows = np.loadtxt(output.splitlines(), ndmin=2)
    assert set(rows[:, 0]) == {1}
    assert_rows_match(rows[:, 1:], predictor(IMAGE))


def test_a_static_export_has_no_symbolic_size(exports):
    graph = onnx.load(exports["static"]).graph
    assert all(
        size.dim_value for value in (*graph.input, *graph.output) for size in value.type.tensor_type.shape.dim
    )
    assert not {"Shape", "Range"} & {node.op_type for node in graph.node}


def test_an_fp16_export_is_about_half_the_size(exports):
    assert Path(exports["fp16"]).stat().st_size < 0.6 * Path(exports["dynamic"]).stat().st_size
    assert load_onnx_predictor(Path(exports["fp16"]), 1).metadata.precision == "fp16"


@pytest.mark.parametrize("form", ["static", "fp16"])
def test_load_runs_a_form(exports, predictor, form):
    detections = kerbsight.load(exports[form], threads=1)(IMAGE)
    assert_rows_match(np.c_[detections.boxes, detections.scores, detections.labels], predictor(IMAGE))


@pytest.mark.parametrize(("options", "image"), [({}, IMAGE[:, :200]), ({"imgsz": 320}, IMAGE)])
def test_a_static_model_rejects_another_input_size(exports, options, image):
    with pytest.raises(KerbsightError, match="static shapes, for 640x185 images"):
        kerbsight.load(exports["static"], threads=1, **options)(image)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_load_rejects_an_end_to_end_graph(exports, backend):
    with pytest.raises(KerbsightError, match="is an end-to-end graph"):
        kerbsight.load(exports["end_to_end"], backend=backend, threads=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"symmetric": True}, "`symmetric` needs `int8`"),
        ({"int8": True, "fp16": True, "data": "unused"}, "either `int8` or `fp16`"),
        ({"end_to_end": True}, "`end_to_end` needs `resolution`"),
        ({"resolution": "640"}, "`resolution` must be WIDTHxHEIGHT"),
        ({"resolution": "640x480", "settings": {"detect.tile": 320}}, "detect.tile=null"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, options, message):
    with pytest.raises(KerbsightError, match=message):
        kerbsight.export("kerb-n", out=tmp_path, **options)
    assert not list(tmp_path.iterdir())
