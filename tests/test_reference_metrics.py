"""COCO's and VOC's protocols against reference evaluators and hand-computed examples."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import kerbsight
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.protocols.registry import PROTOCOLS
from kerbsight.structures.class_map import ClassMap
from kerbsight.structures.sample import DIFFICULT
from support import make_detections, make_sample, write_files


def assert_equals_pycocotools(ground_truth, results):
    reference = COCO(ground_truth)
    evaluator = COCOeval(reference, reference.loadRes(str(results)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    scores = kerbsight.eval(ground_truth, predictions=results)
    sizes = [-100 if row["ap"] is None else row["ap"] for row in scores["sizes"].values()]
    actual = [*map(scores.get, ("map", "ap50", "ap75")), *sizes, *map(scores.get, ("ar1", "ar10", "ar"))]
    assert actual == pytest.approx(100 * evaluator.stats[:9], abs=1e-6)
    return scores["map"]


@pytest.mark.parametrize("seed", range(6))
def test_coco_equals_pycocotools_on_random_data(tmp_path, seed):
    """The data has crowds, tied scores, and over 100 detections in one image."""
    rng = np.random.default_rng(seed)
    annotations, results = [], []
    for item_id in range(1, 120):
        box = np.concatenate([rng.integers(0, 80, 2), rng.integers(8, rng.choice([40, 160]), 2)])
        ids = {"image_id": int(rng.integers(1, 12)), "category_id": int(rng.choice([7, 3]))}
        area, crowd = float(box[2] * box[3] * rng.uniform(0.5, 1)), int(rng.random() < 0.1)
        annotations.append(ids | {"id": item_id, "bbox": box.tolist(), "area": area, "iscrowd": crowd})
        for _ in range(130 if item_id == 1 else rng.integers(3)):
            results.append(
                ids | {"bbox": (box + rng.integers(-4, 5, 4)).tolist(), "score": round(rng.random(), 1)}
            )
    images = [{"id": item_id, "file_name": f"{item_id}.jpg"} for item_id in range(12, 0, -1)]
    categories = [{"id": 7, "name": "seven"}, {"id": 3, "name": "three"}, {"id": 9, "name": "absent"}]
    content = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
    (tmp_path / "gt.json").write_text(json.dumps(content))
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert assert_equals_pycocotools(tmp_path / "gt.json", tmp_path / "results.json") > 5


def test_coco_equals_its_published_score(find_real_data):
    directory = find_real_data("formats/coco-eval")
    ground_truth, results = (
        directory / f"instances_val2014_{name}.json" for name in ("100", "fakebbox100_results")
    )
    assert assert_equals_pycocotools(ground_truth, results) == pytest.approx(50.5, abs=0.05)


def test_voc_matches_a_hand_computed_example():
    first, second, third, difficult = (0, 0, 10, 10), (2, 0, 12, 10), (50, 0, 60, 10), (80, 0, 90, 10)
    ground_truth = make_sample(("a", first), ("a", second), ("a", third), ("a", difficult, 0, 0, DIFFICULT))
    # A difficult object matches any number of detections. A duplicate is a false positive, even though
    # it overlaps an unmatched object enough. The last detection has an IoU of exactly 0.5.
    ranked = [difficult, difficult, first, first, (50, 0, 55, 10)]
    results = [make_detections(*(("a", box, 1 - rank / 10) for rank, box in enumerate(ranked)))]
    voc, voc07 = (
        Evaluation(PROTOCOLS[name], [ground_truth], results, ClassMap(("a",))) for name in ("voc", "voc07")
    )
    assert voc.metrics["map"] == pytest.approx(100 * (1 + 2 / 3) / 3)
    assert voc07.metrics["map"] == pytest.approx(100 * (4 + 3 * 2 / 3) / 11)


BOXES = st.tuples(st.integers(0, 9), st.integers(0, 3)).map(
    lambda cell: (9 * cell[0], 9 * cell[1], 9 * cell[0] + 60, 90)
)
IMAGES = st.lists(st.tuples(st.lists(BOXES, max_size=4), st.lists(BOXES, max_size=4)), min_size=1, max_size=4)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@given(images=IMAGES)
def test_map_depends_only_on_the_order_of_scores(protocol, images):
    expected = compute_map(protocol, images)
    assert 0 <= expected <= 100
    assert compute_map(protocol, images, transform=lambda score: 7 * score - 3) == expected
    assert compute_map(protocol, images, step=-1) == expected


@pytest.mark.parametrize("protocol", PROTOCOLS)
@given(images=IMAGES)
def test_a_false_positive_never_increases_map(protocol, images):
    false_positive = ("a", (900, 0, 990, 90), 0.5)
    assert compute_map(protocol, images, extra_detections=[false_positive]) <= compute_map(protocol, images)


def compute_map(protocol, images, transform=float, step=1, extra_detections=()):
    """Return the mAP of (ground-truth boxes, detected boxes) pairs, with seeded random scores."""
    scores = iter(np.random.default_rng(0).random(16))
    samples = [make_sample(*(("a", box) for box in gt_boxes)) for gt_boxes, _ in images]
    results = [
        make_detections(*(("a", box, transform(next(scores))) for box in detected_boxes), *extra_detections)
        for _, detected_boxes in images
    ]
    return Evaluation(PROTOCOLS[protocol], samples[::step], results[::step], ClassMap(("a",))).metrics["map"]


@pytest.mark.parametrize(("protocol", "expected"), [("voc", 61.09129), ("voc07", 59.89686)])
def test_voc_equals_a_reference_evaluator(find_real_data, tmp_path, protocol, expected):
    # From the object-detection-metrics package, for the same boxes with their edge pixels.
    directory = find_real_data("formats/same-100-images")
    results = json.loads((directory / "dets/coco_format/coco_dets.json").read_text())
    for annotation in results["annotations"]:
        # These are in VOC's 1-based inclusive pixels, like the XML files.
        annotation["bbox"] = np.add(annotation["bbox"], (-1, -1, 1, 1)).tolist()
    (tmp_path / "results.json").write_text(json.dumps(results))
    # The reference evaluator scores difficult objects like any other.
    for path in (directory / "gts/pascalvoc_format").iterdir():
        write_files(
            tmp_path, {f"labels/{path.name}": path.read_text().replace("<difficult>1", "<difficult>0")}
        )
    scores = kerbsight.eval(tmp_path / "labels", predictions=tmp_path / "results.json", protocol=protocol)
    assert scores["map"] == pytest.approx(expected, abs=1e-4)


def test_bdd100k_equals_scalabel(find_real_data):
    directory = find_real_data("formats/bdd100k")
    scores = kerbsight.eval(
        directory / "track_sample_anns.json", predictions=directory / "bbox_predictions.json"
    )
    assert scores["map"] == pytest.approx(34.029392668401016, abs=1e-9)
