import pytest

import kerbsight
from kerbsight.evaluation import bootstrap
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.protocols.registry import PROTOCOLS
from kerbsight.evaluation.protocols.wog_yolo import compute_compound_score
from kerbsight.structures.class_map import ClassMap
from support import make_detections, make_sample

CARS = ClassMap(("Car",))
# The official KITTI evaluator on Frustum PointNets' detections: R40, then R11, for easy, moderate and hard.
REFERENCE = {
    "Car": (99.2743, 96.2653, 93.6062, 98.2999, 90.6742, 90.1574),
    "Pedestrian": (84.0933, 75.8822, 71.6929, 83.5503, 74.3964, 71.8853),
    "Cyclist": (92.9309, 63.1993, 57.5811, 88.5187, 62.9141, 57.4834),
}


def make_box(index, height=50):
    return (200 * index, 0, 200 * index + 100, height)


def compute_metrics(protocol, objects, detections, classes=CARS):
    return Evaluation(
        PROTOCOLS[protocol], [make_sample(*objects)], [make_detections(*detections)], classes
    ).metrics


def evaluate_with_41_detected_cars(objects=(), detections=()):
    """41 true positives fill the recall positions. A higher-scoring false positive makes AP 41/42."""
    cars = [("Car", make_box(index)) for index in range(1, 42)]
    true_positives = [(*car, 0.5 - rank / 100) for rank, car in enumerate(cars)]
    return compute_metrics("kitti", [*cars, *objects], [*true_positives, *detections])["classes"]["Car"]


def test_kitti_equals_the_official_evaluator(find_real_data):
    metrics = kerbsight.eval(
        find_real_data("kitti"), predictions=find_real_data("kitti-results/frustum-pointnets")
    )
    for name, expected in REFERENCE.items():
        row = metrics["classes"][name]
        assert [*row["r40"].values(), *row["r11"].values()] == pytest.approx(expected, abs=0.001)
    assert metrics["map"] == pytest.approx((96.2653 + 75.8822 + 63.1993) / 3, abs=0.001)


@pytest.mark.parametrize(
    ("objects", "detection", "is_false_positive"),
    [
        ([], make_box(0), True),
        ([], make_box(0, height=24), False),
        ([("Van", make_box(0))], make_box(0), False),
        ([("Truck", make_box(0))], make_box(0), True),
        ([("Car", make_box(0), 2, 0)], make_box(0), False),
        ([("Car", make_box(0), 0, 0.31)], make_box(0), False),
        ([("DontCare", (0, 0, 71, 500))], make_box(0), False),
        ([("DontCare", (0, 0, 70, 500))], make_box(0), True),
        ([], make_box(1), True),
    ],
)
def test_kitti_false_positives(objects, detection, is_false_positive):
    ap = evaluate_with_41_detected_cars(objects, [("Car", detection, 0.9)])["ap"]
    # A duplicate with a higher score matches the car, and the original becomes the false positive.
    assert ap == pytest.approx(100 * 41 / 42 if is_false_positive else 100)


@pytest.mark.parametrize(
    ("name", "width", "is_match"), [("Car", 70, False), ("Car", 71, True), ("Cyclist", 51, True)]
)
def test_kitti_overlap_must_be_strictly_above_the_class_threshold(name, width, is_match):
    row = compute_metrics("kitti", [(name, make_box(0))], [(name, (0, 0, width, 50), 1)], ClassMap((name,)))[
        "classes"
    ][name]
    assert row["r11"]["moderate"] == pytest.approx(100 / 11 if is_match else 0)


def test_kitti_difficulties():
    objects = [
        ("Car", make_box(0, 41)),
        ("Car", make_box(1, 40)),
        ("Car", make_box(2), 2, 0),
        ("Car", make_box(3, 25)),
    ]
    assert compute_metrics("kitti", objects, [])["classes"]["Car"]["objects"] == {
        "easy": 1,
        "moderate": 2,
        "hard": 3,
    }


def test_kitti_notes_when_few_objects_cap_the_ap():
    cars = [("Car", make_box(index)) for index in range(5)]
    metrics = compute_metrics("kitti", cars, [(*car, 0.9) for car in cars])
    assert metrics["map"] == pytest.approx(10)
    assert "10.0" in metrics["notes"][0]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_detections_score_0(protocol):
    cars = [("Car", make_box(index)) for index in range(150)]
    assert compute_metrics(protocol, cars, [])["map"] == 0


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_perfect_detections_score_100(protocol):
    cars = [("Car", make_box(index)) for index in range(150)]
    detections = [("Cyclist", make_box(-1), 1), *(("CAR", car_box, 0.9) for _, car_box in cars)]
    assert compute_metrics(protocol, cars, detections, ClassMap(("Car", "Cyclist")))["map"] == pytest.approx(
        100
    )


def test_paper_metrics_match_a_hand_computed_example():
    objects = [
        ("Car", make_box(0)),
        ("Van", make_box(1)),
        ("Truck", make_box(2)),
        ("Car", make_box(3)),
        ("Tram", make_box(4)),
    ]
    ranked = [(4, 0.95), (0, 0.9), (9, 0.8), (1, 0.7), (0, 0.6), (8, 0.3), (2, 0.1)]
    metrics = compute_metrics(
        "paper", objects, [("Car", make_box(index), confidence) for index, confidence in ranked]
    )
    # The tram is ignored. Then TP, FP, TP, FP, FP, TP; the last is below 0.25.
    ap, precision, recall, f1 = 100 * (1 + 2 / 3 + 3 / 6) / 4, 40, 50, 100 * 4 / 9
    assert [metrics[key] for key in ("map", "precision", "recall", "f1")] == pytest.approx(
        [ap, precision, recall, f1]
    )
    assert compute_compound_score(metrics) == pytest.approx(4 + 5 + 8.88889 + 32.5)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_interval_never_exceeds_the_perfect_score(protocol):
    cars = [("Car", make_box(0)), ("Car", make_box(1))]
    image_objects = 3 * [[*cars, ("Cyclist", make_box(2))]] + 9 * [cars]
    samples = [make_sample(*objects) for objects in image_objects]
    results = [
        make_detections(*((*gt, 0.9 - index / 100) for gt in objects))
        for index, objects in enumerate(image_objects)
    ]
    evaluation = Evaluation(PROTOCOLS[protocol], samples, results, ClassMap(("Car", "Cyclist")))
    deltas = bootstrap.compute_bootstrap_deltas(evaluation)
    upper_bound = bootstrap.compute_confidence_interval(evaluation.metrics["map"], deltas)[1]
    expected = (57.5 + 5) / 2 if protocol == "kitti" else 100
    assert [evaluation.metrics["map"], evaluation.max_achievable_map, upper_bound] == pytest.approx(
        [expected] * 3
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_labeled_classes_outside_the_score_are_named(protocol):
    metrics = compute_metrics(
        protocol, [("Car", make_box(0)), ("person", make_box(1)), ("person", make_box(2))], []
    )
    assert metrics["notes"][-1] == "Labeled objects outside the scored classes: person (2)."


def test_the_error_for_no_objects_names_both_sets_of_classes():
    evaluation = Evaluation(
        PROTOCOLS["coco"], [make_sample(("auto", make_box(0)))], [make_detections()], CARS
    )
    with pytest.raises(kerbsight.KerbsightError, match="classes are Car, and the labels have auto"):
        evaluation.require_objects()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_classes_that_differ_in_case_are_scored_separately(protocol):
    objects = [("Pp"[index % 2], make_box(index)) for index in range(100)]
    detections = [(*gt, 0.9) for gt in objects if gt[0] == "P"]
    rows = compute_metrics(protocol, objects, detections, ClassMap(("P", "p")))["classes"]
    assert [rows["P"]["ap"], rows["p"]["ap"]] == pytest.approx([100, 0])
