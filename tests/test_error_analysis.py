"""Intervals, thresholds, comparisons and error types."""

import numpy as np
import pytest

import kerbsight
from kerbsight import KerbsightError
from kerbsight.evaluation import bootstrap, error_analysis
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.label_errors import rank_label_errors
from kerbsight.evaluation.operating_point import OperatingPointTarget
from kerbsight.evaluation.protocols.registry import PROTOCOLS
from kerbsight.structures.class_map import ClassMap
from support import make_detections, make_sample

CLASSES = ClassMap(("a", "b"), ignore=("DontCare",))


def make_box(index, width=50):
    return (100 * index, 0, 100 * index + width, 50)


def evaluate_voc(samples, results):
    return Evaluation(PROTOCOLS["voc"], samples, results, CLASSES)


@pytest.mark.parametrize(("sequence_count", "unit_count"), [(None, 400), (16, 16)])
def test_the_bootstrap_interval_matches_the_binomial_one(sequence_count, unit_count):
    # Every second image or sequence is detected perfectly, so AP is the fraction of those.
    samples = [
        make_sample(("a", make_box(0)), sequence_id=sequence_count and f"d{index % sequence_count}")
        for index in range(400)
    ]
    results = [make_detections(*[("a", make_box(0), 1)] * (index % 2)) for index in range(400)]
    deltas = bootstrap.compute_bootstrap_deltas(evaluate_voc(samples, results))
    low, high = bootstrap.compute_confidence_interval(50, deltas)
    assert (high - low) / 2 == pytest.approx(1.96 * 50 / np.sqrt(unit_count), rel=0.2)


@pytest.mark.parametrize(
    ("precision", "recall", "message"),
    [
        (0.9, 0.5, "either `precision` or `recall`"),
        (90, None, "`precision` .* 90"),
        (None, 0, "`recall` .* 0"),
    ],
)
def test_an_invalid_target_is_rejected(precision, recall, message):
    with pytest.raises(KerbsightError, match=message):
        OperatingPointTarget.from_options(precision, recall)


@pytest.mark.parametrize(
    ("target", "threshold"),
    [
        (("precision", 1), 0.9),
        (("precision", 0.7), 0.6),
        (("recall", 0.4), 0.6),
        (("recall", 0.8), 0.3),
        (("recall", 1), None),
    ],
)
def test_thresholds_match_a_hand_computed_example(target, threshold):
    # Precision runs 1, 1/2, 2/3, 3/4, then 4/6 after the tie; there are five objects.
    ranked = [(0, 0.9), (9, 0.8), (1, 0.7), (2, 0.6), (3, 0.3), (8, 0.3)]
    result = evaluate_voc(
        [make_sample(*(("a", make_box(index)) for index in range(5)))],
        [make_detections(*(("a", make_box(index), score) for index, score in ranked))],
    )
    assert OperatingPointTarget(*target).find_threshold(result.match_results["a"]) == threshold


SAMPLE = make_sample(
    ("a", make_box(0)), ("a", make_box(1)), ("a", make_box(2)), ("b", make_box(3)), ("DontCare", make_box(4))
)
DETECTIONS = make_detections(
    ("a", make_box(0), 0.95),
    ("a", make_box(0), 0.4),
    ("a", make_box(1, 20), 0.7),
    ("b", make_box(2), 0.8),
    ("a", make_box(4), 0.9),
    ("b", make_box(7), 0.85),
)


def test_errors_are_counted_by_type():
    image_errors = [error_analysis.classify_errors(SAMPLE, DETECTIONS, CLASSES)]
    assert error_analysis.count_errors(image_errors, CLASSES, np.full(2, 0.3)) == {
        "a": {"hit": 1, "missed": 0, "mislocated": 2, "wrong class": 0, "background": 0},
        "b": {"hit": 0, "missed": 1, "mislocated": 0, "wrong class": 1, "background": 1},
    }
    assert error_analysis.count_errors(image_errors, CLASSES, np.full(2, 0.9))["a"]["missed"] == 2


def test_each_class_is_counted_at_its_own_threshold():
    sample = make_sample(("a", [0, 0, 10, 10]), ("b", [20, 0, 30, 10]))
    detections = make_detections(("a", [0, 0, 10, 10], 0.5), ("b", [20, 0, 30, 10], 0.5))
    image_errors, thresholds = (
        [error_analysis.classify_errors(sample, detections, CLASSES)],
        np.array([0.7, 0.4]),
    )
    counts = error_analysis.count_errors(image_errors, CLASSES, thresholds)
    assert (counts["a"]["missed"], counts["b"]["hit"]) == (1, 1)
    assert error_analysis.compute_confusion_matrix(image_errors, CLASSES, thresholds)[:2].tolist() == [
        [0, 0, 1],
        [0, 1, 0],
    ]


def test_the_confusion_matrix_matches_a_hand_computed_example():
    image_errors = [error_analysis.classify_errors(SAMPLE, DETECTIONS, CLASSES)]
    assert error_analysis.compute_confusion_matrix(image_errors, CLASSES, np.full(2, 0.3)).tolist() == [
        [1, 1, 1],
        [0, 0, 1],
        [0, 1, 0],
    ]


def test_a_detection_whose_best_object_is_matched_takes_the_next_best():
    sample = make_sample(("a", make_box(0, 40)), ("a", make_box(0, 50)))
    detections = make_detections(*(("a", make_box(0, 50), score) for score in (0.9, 0.8, 0.7)))
    errors = error_analysis.classify_errors(sample, detections, CLASSES)
    assert errors.error_types.tolist() == ["hit", "hit", "mislocated"]
    assert errors.matched_gt_indices.tolist() == [1, 0, 1]


def test_label_errors_are_ranked():
    ranked = [
        (error["kind"], error["box"][0]) for error in rank_label_errors(evaluate_voc([SAMPLE], [DETECTIONS]))
    ]
    assert ranked == [
        ("missing label", 700),
        ("wrong class", 200),
        ("misplaced box", 100),
        ("nothing there", 300),
    ]


@pytest.fixture(scope="module")
def model_map(synthetic_dataset, converged_run):
    return kerbsight.eval(synthetic_dataset, converged_run, protocol="coco")["map"]


@pytest.mark.parametrize("format", ["jsonl", "kitti", "coco", "yolo"])
def test_written_detections_score_the_same_as_the_model(
    synthetic_dataset, converged_run, model_map, tmp_path, format
):
    options = {"format": format, "draw": False, "settings": {"detect.confidence": 0.01}}
    kerbsight.detect(synthetic_dataset / "training/image_2", converged_run, out=tmp_path, **options)
    actual = kerbsight.eval(synthetic_dataset, predictions=tmp_path, protocol="coco")["map"]
    assert actual == pytest.approx(model_map, abs=0.3)
    assert model_map > 10


def test_export_stores_per_class_thresholds(synthetic_dataset, converged_run, tmp_path):
    result = kerbsight.export(converged_run, data=synthetic_dataset, recall=0.5, out=tmp_path)
    stored = kerbsight.load(result["onnx"])
    expected = [result["thresholds"][name]["confidence"] for name in stored.classes]
    assert stored.thresholds.tolist() == expected
    image = synthetic_dataset / "training/image_2/000000.jpg"
    all_detections = kerbsight.load(result["onnx"], settings={"detect.confidence": 0.01})(image)
    confident = all_detections[all_detections.scores >= np.array(expected)[all_detections.labels]]
    assert len(confident) < len(all_detections)
    assert stored(image).boxes.tolist() == confident.boxes.tolist()


def test_compare_distinguishes_a_gain_from_noise(one_epoch_run, converged_run):
    result = kerbsight.compare([one_epoch_run, converged_run, one_epoch_run])
    assert [row["verdict"] for row in result["runs"]] == ["baseline", "better", "within noise"]


def test_compare_evaluates_models_on_new_data(synthetic_dataset, one_epoch_run, converged_run):
    result = kerbsight.compare(
        [converged_run / "model.onnx", one_epoch_run], data=synthetic_dataset, protocol="coco"
    )
    assert result["runs"][1]["verdict"] == "worse"


def test_compare_rejects_runs_evaluated_on_different_images(writable_dataset, one_epoch_run, tmp_path):
    (writable_dataset / "ImageSets/val.txt").write_text("000012")
    kerbsight.train(writable_dataset, model=one_epoch_run, out=tmp_path / "run", epochs=0.1, threads=1)
    with pytest.raises(KerbsightError, match=r"differ in the (frames|images).*`data`"):
        kerbsight.compare([one_epoch_run, tmp_path / "run"])
