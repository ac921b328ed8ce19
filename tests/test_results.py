"""Matching result files with the labeled images."""

import json

import numpy as np
import pytest

import kerbsight
from kerbsight import KerbsightError
from kerbsight.data.formats.results import describe_score_cutoff
from label_files import BOX, CVAT_TRACK_XML, YOLO_NAMES, YOLO_ROW, create_coco_json, create_voc_xml
from support import make_detections, write_files, write_video

OTHER_BOX = [100, 50, 140, 90]
SAME_NAMES = {
    "train/1.xml": create_voc_xml(box=OTHER_BOX),
    "val/1.xml": create_voc_xml(),
    "train/2.xml": create_voc_xml(),
}
YOLO_DATA = {"d.yaml": YOLO_NAMES, "007.jpg": None, "007.txt": YOLO_ROW}


def create_json_line(source, box=BOX, frame=0, name="traffic cone"):
    detections = [{"class": name, "score": 0.9, "box": box}]
    return json.dumps({"source": source, "frame": frame, "detections": detections}) + "\n"


def create_coco_results(**fields):
    return json.dumps([{"bbox": [20, 10, 40, 30], "score": 0.9} | fields])


def evaluate_results(root, data, results):
    write_files(root / "results", results)
    return kerbsight.eval(write_files(root / "data", data), predictions=root / "results")["map"]


@pytest.mark.parametrize("images", [{}, dict.fromkeys(["train/1.jpg", "val/1.jpg", "train/2.jpg"])])
@pytest.mark.parametrize(
    "results",
    [
        {"r.jsonl": create_json_line("val/1.jpg") + create_json_line("train/1.jpg", OTHER_BOX)},
        {"r.jsonl": create_json_line("C:\\copy\\val\\1.jpg")},
        {"r.jsonl": create_json_line("1.jpg")},
    ],
)
def test_results_match_by_path(tmp_path, images, results):
    assert evaluate_results(tmp_path, SAME_NAMES | images, results) == 100


def test_text_results_match_by_path(tmp_path):
    data = {f"{split}/images/1.jpg": None for split in ("test", "train")}
    data |= {"test/labels/1.txt": YOLO_ROW, "train/labels/1.txt": "1 .7 .7 .1 .1"}
    results = {name: f"{row.strip()} 0.9" for name, row in data.items() if row}
    assert evaluate_results(tmp_path, data, results) == 100


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (create_json_line("train/1.jpg"), "no results for any image"),
        (create_json_line("other/1.jpg"), "no results for any image"),
        (create_json_line("1.jpg") + create_json_line("2.jpg"), "in several splits"),
        (create_json_line("a/val/1.jpg") + create_json_line("b/val/1.jpg", OTHER_BOX), "both 'a/val/1.jpg'"),
    ],
)
def test_conflicting_or_ambiguous_paths_are_rejected(tmp_path, lines, message):
    with pytest.raises(KerbsightError, match=message):
        evaluate_results(tmp_path, SAME_NAMES, {"r.jsonl": lines})


def test_results_of_a_video_match_its_labeled_frames(tmp_path):
    write_files(tmp_path, {"data/a.xml": CVAT_TRACK_XML})
    write_video(tmp_path / "data/clip.avi", [np.zeros((100, 200, 3), np.uint8)] * 6)
    lines = "".join(create_json_line("clip.avi", frame=frame, name="car") for frame in range(6))
    lines += create_json_line("other.avi", OTHER_BOX, frame=2, name="car")
    assert evaluate_results(tmp_path, {}, {"r.jsonl": lines}) == 100


def test_coco_results_use_the_ids_of_the_evaluated_file(tmp_path):
    swapped = (
        create_coco_json("a.jpg", category_id=7).replace('"id": 7', '"id": 9').replace('"id": 3', '"id": 7')
    )
    data = {"test.json": create_coco_json("b.jpg"), "train.json": swapped.replace('"id": 9', '"id": 3')}
    assert evaluate_results(tmp_path, data, {"r.json": create_coco_results(image_id=0, category_id=3)}) == 100
    with pytest.raises(KerbsightError, match="differ in meaning"):
        kerbsight.eval(tmp_path / "data", predictions=tmp_path / "results", split="all")


@pytest.mark.parametrize(
    ("data", "fields", "message"),
    [
        ({"c.json": create_coco_json("a.jpg")}, {"image_id": 1, "category_id": 3}, "has the id 1"),
        (
            {"c.json": create_coco_json("a.jpg")},
            {"image_id": 0, "category_id": 3, "file_name": "b.jpg"},
            "file_name is b",
        ),
        (YOLO_DATA, {"image_id": 7, "category_id": 1}, "from 0 or from 1"),
    ],
)
def test_coco_results_with_conflicting_or_ambiguous_ids_are_rejected(tmp_path, data, fields, message):
    with pytest.raises(KerbsightError, match=message):
        evaluate_results(tmp_path, data, {"r.json": create_coco_results(**fields)})


@pytest.mark.parametrize(
    ("class_id", "fields"),
    [
        (0, {"image_id": "007", "category_id": 0}),
        (1, {"image_id": 7, "category_id": 2}),
        (1, {"image_id": 0, "file_name": "007.jpg", "category_id": 1, "category_name": "traffic cone"}),
    ],
)
def test_coco_results_match_yolo_labels(tmp_path, class_id, fields):
    data = YOLO_DATA | {"007.txt": f"{class_id}{YOLO_ROW[1:]}"}
    assert evaluate_results(tmp_path, data, {"r.json": create_coco_results(**fields)}) == 100


def test_score_cutoff_adds_a_note():
    confident = [make_detections(("car", BOX, 0.41)), make_detections()]
    assert "below 0.41, so their AP is understated" in describe_score_cutoff(confident)[0]
    assert describe_score_cutoff([*confident, make_detections(("car", BOX, 0.02))]) == []
