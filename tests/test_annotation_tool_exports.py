"""The conventions of each labeling tool's export: coordinates, class declarations and background images."""

import json

import numpy as np
import pytest
import yaml

import kerbsight
from kerbsight import KerbsightError
from kerbsight.config.schema import DataSettings
from kerbsight.data.class_mapping import parse_class_option
from kerbsight.data.formats.registry import load_dataset
from kerbsight.structures.class_map import BACKGROUND_LABEL, IGNORE_LABEL
from kerbsight.structures.sample import CROWD, REGULAR
from kerbsight.utils.image_io import read_image
from label_files import (
    BOX,
    CSV_HEADER,
    STUDIO_REGION,
    YOLO_NAMES,
    YOLO_ROW,
    create_coco_json,
    create_cvat_xml,
    create_labelme_file,
    create_studio_task,
    create_voc_xml,
    list_objects,
)
from support import write_files, write_video

CVAT_ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
ROTATED_REGION = STUDIO_REGION | {"x": 30, "y": 10, "width": 15, "height": 40, "rotation": 90}
ELLIPSE_REGION = {"x": 20, "y": 25, "radiusX": 10, "radiusY": 15, "ellipselabels": ["traffic cone"]}
POLYGON_REGION = {"points": [[10, 10], [30, 20], [20, 40]], "polygonlabels": ["traffic cone"]}
POLYGON_PARTS = [
    {"shape_type": "polygon", "group_id": 0, "points": [[20, 10], [30, 10], [25, 20]]},
    {"shape_type": "polygon", "group_id": 0, "points": [[50, 30], [60, 30], [55, 40]]},
]


def create_yolo_rows(*class_ids):
    return "".join(f"{class_id} .5 .5 .2 .2\n" for class_id in class_ids)


@pytest.mark.parametrize(
    "files",
    [
        {
            "c.json": create_coco_json(
                "a.jpg", bbox=[25, 5, 30, 40], attributes={"occluded": False, "rotation": 90.0}
            )
        },
        {"a.xml": create_voc_xml(box=[24, 4, 55, 45], extra=CVAT_ROTATION)},
        {"a.json": create_labelme_file(*POLYGON_PARTS)},
        *(
            {"export.json": json.dumps([create_studio_task("a.jpg", region)])}
            for region in (ROTATED_REGION, ELLIPSE_REGION, POLYGON_REGION)
        ),
        {"boxes.csv": CSV_HEADER.replace(",", ";") + "a.jpg;200;100;traffic cone;20,0;10,0;60,0;40,0"},
        {"boxes.csv": (CSV_HEADER + "a.jpg,200,100,traffic cone,20,10,60,40").replace(",", ";")},
        *(
            {"d.yaml": YOLO_NAMES, "a.txt": f"1 {row}"}
            for row in (
                "0.2 0.25 0.2 0.3 0.87",
                "0.2 0.25 0.2 0.3 7",
                "0.2 0.25 0.2 0.3 0.87 1",
                "0.1 0.1 0.3 0.1 0.3 0.4 0.1 0.4 12",
            )
        ),
    ],
)
def test_shape_variants_load_as_the_same_box(tmp_path, files):
    (sample,) = load_dataset(write_files(tmp_path, {"a.jpg": None} | files)).samples
    assert list_objects(sample) == [("traffic cone", BOX)]


def test_voc_round_trip_uses_one_based_pixels(tmp_path):
    text = "<annotation><object><name>car</name><bndbox>{}</bndbox></object></annotation>"
    corners = "<xmin>1</xmin><ymin>1</ymin><xmax>10</xmax><ymax>1</ymax>"
    data = write_files(tmp_path / "data", {"a.jpg": None, "a.xml": text.format(corners)})
    assert load_dataset(data).samples[0].boxes.tolist() == [[0, 0, 10, 1]]
    kerbsight.convert(data, "voc", out=tmp_path / "out")
    assert corners in "".join((tmp_path / "out/Annotations/a.xml").read_text().split())


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [({"occluded": False}, REGULAR), ({"occluded": False, "is_crowd": True}, CROWD), (None, CROWD)],
)
def test_a_cvat_mask_in_coco_is_not_a_crowd(tmp_path, attributes, expected):
    labels = create_coco_json(
        "a.jpg", iscrowd=1, segmentation={"counts": [], "size": [100, 200]}, attributes=attributes
    )
    (sample,) = load_dataset(write_files(tmp_path, {"a.jpg": None, "c.json": labels})).samples
    assert sample.object_types == [expected]


def test_label_studio_yolo_export_is_loaded(tmp_path):
    files = {
        "images/rue_pave\u0301e 1.jpg": None,
        "labels/0a1b2c3d-rue_pav%C3%A9e%201.txt": "5" + YOLO_ROW[1:],
        "classes.txt": "car\ntraffic cone\n",
        "notes.json": '{"categories": [{"id": 0, "name": "car"}, {"id": 5, "name": "traffic cone"}]}',
    }
    assert list_objects(load_dataset(write_files(tmp_path, files)).samples[0]) == [("traffic cone", BOX)]


def test_label_studio_tasks_without_a_submitted_annotation_are_counted(tmp_path):
    tasks = [
        create_studio_task("a.jpg"),
        {"data": {"image": "b.jpg"}, "annotations": [{"result": []}]},
        {"data": {"image": "c.jpg"}, "annotations": [{"result": [], "was_cancelled": True}]},
    ]
    files = {"a.jpg": None, "b.jpg": None, "export.json": json.dumps(tasks)}
    dataset = load_dataset(write_files(tmp_path, files))
    assert [len(sample.boxes) for sample in dataset.samples] == [1, 0]
    assert dataset.skipped_counts == {"tasks without a submitted annotation": 1}


def test_kitti_format_is_detected_in_a_labels_directory(tmp_path):
    row = "car 0.00 0 0.00 20.00 10.00 60.00 40.00 0.00 0.00 0.00 0.00 0.00 0.00 0.00\r\n"
    files = {"train/labels/0.txt": "", "train/labels/a.txt": row, "val/labels/a.txt": row}
    images = dict.fromkeys(["train/images/0.png", "train/images/a.png", "val/images/a.png"])
    dataset = load_dataset(write_files(tmp_path, files | images))
    (val,) = dataset.get_split("val")
    assert (dataset.format, len(dataset.get_split("train"))) == ("kitti", 2)
    assert (val.path, list_objects(val)) == (tmp_path / "val/images/a.png", [("car", BOX)])


def test_empty_coco_box_is_counted_as_skipped(tmp_path):
    files = {
        "a.jpg": None,
        "b.jpg": None,
        "c.json": create_coco_json("a.jpg", "b.jpg").replace("40, 30]", "1.03, 0.0]", 1),
    }
    result = kerbsight.check(write_files(tmp_path, files))
    assert (result["ok"], result["images"], result["boxes"]) == (True, 2, 1)
    assert "Skipped: 1 boxes of zero width or height." in result["notes"]


@pytest.mark.parametrize(
    "files",
    [
        {
            "annotations.xml": create_cvat_xml().replace(
                "</annotations>", '<image name="c.jpg"/></annotations>'
            )
        },
        {"_annotations.csv": CSV_HEADER + "a.jpg,200,100,car,1,1,9,9\nb.jpg,200,100,car,1,1,9,9"},
        {"d.yaml": YOLO_NAMES + "train: .", "a.txt": YOLO_ROW, "b.txt": YOLO_ROW},
        {"train.txt": "a.jpg\nb.jpg\nc.jpg", "a.txt": YOLO_ROW, "b.txt": YOLO_ROW},
    ],
)
def test_an_image_that_an_export_includes_without_boxes_is_background(tmp_path, files):
    samples = load_dataset(write_files(tmp_path, dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"]) | files)).samples
    assert {sample.path.stem: len(sample.boxes) for sample in samples} == {"a": 1, "b": 1, "c": 0}


def test_cvat_task_frames_come_from_the_task_video(tmp_path):
    tasks, images = "", ""
    for task_id, gray_level in enumerate((20, 230)):
        write_video(tmp_path / f"{gray_level}.avi", [np.full((100, 200, 3), gray_level, np.uint8)] * 3)
        tasks += f"<task><id>{task_id}</id><source>{gray_level}.avi</source></task>"
        images += f'<image name="frame_000002" task_id="{task_id}">'
        images += '<box label="car" xtl="1" ytl="1" xbr="9" ybr="9"/></image>'
    text = f"<annotations><meta><project><tasks>{tasks}</tasks></project></meta>{images}</annotations>"
    samples = load_dataset(write_files(tmp_path, {"annotations.xml": text})).samples
    assert [read_image(sample.path).mean() for sample in samples] == pytest.approx([20, 230], abs=4)
    (tmp_path / "230.avi").unlink()
    with pytest.raises(KerbsightError, match=r"its video, 230\.avi"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("files", "class_ids", "expected"),
    [
        ({"classes.txt": "# road classes\ncar\nperson"}, (0, 1), ["car", "person"]),
        ({"classes.txt": "car\n\nperson"}, (0, 2), ["car", "person"]),
        ({"classes.txt": "\ncar\n\nperson"}, (0, 1), ["car", "person"]),
        ({"d.yaml": "names: [P, p, K]"}, (0, 1, 2), ["P", "p", "K"]),
        ({"d.yaml": "names: [crane, bird, crane, bus]"}, (0, 2, 3), ["crane", "crane_2", "bus"]),
        ({"d.yaml": "names: {0: car, 5: bus}"}, (0, 5), ["car", "bus"]),
        ({}, (2, 10), ["2", "10"]),
    ],
)
def test_conversion_preserves_declared_class_ids(tmp_path, files, class_ids, expected):
    data = write_files(tmp_path / "data", {"a.jpg": None, "a.txt": create_yolo_rows(*class_ids)} | files)
    assert list(load_dataset(data).default_classes) == expected
    kerbsight.convert(data, "yolo", out=tmp_path / "out")
    names = yaml.safe_load((tmp_path / "out/data.yaml").read_text())["names"]
    assert np.loadtxt(tmp_path / "out/labels/train/a.txt")[:, 0].tolist() == list(class_ids)
    assert [names[class_id] for class_id in class_ids] == expected


def test_conversion_preserves_coco_category_ids(tmp_path):
    data = write_files(tmp_path / "data", {"a.jpg": None, "c.json": create_coco_json("a.jpg")})
    kerbsight.convert(data, "coco", out=tmp_path / "out")
    written = json.loads((tmp_path / "out/annotations/instances_all.json").read_text())
    assert written["categories"] == [{"id": 7, "name": "car"}, {"id": 3, "name": "traffic cone"}]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"classes.txt": "Classes\ncar\nbus\nvan"}, r"classes\.txt:1: 'Classes' may be a title"),
        ({"classes.txt": "car\n\nbus\nvan"}, r"classes\.txt:2: .*ambiguous"),
        ({"d.yaml": "nc: 4\nnames: [car, bus, van]"}, r"d\.yaml: `nc` is 4"),
    ],
)
def test_ambiguous_class_declarations_are_rejected(tmp_path, files, message):
    with pytest.raises(KerbsightError, match=message):
        load_dataset(write_files(tmp_path, {"a.jpg": None, "a.txt": create_yolo_rows(0, 2)} | files))


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (None, [0, 1, 2]),
        ("P,p", [0, 1, BACKGROUND_LABEL]),
        ("P,k", [0, BACKGROUND_LABEL, 1]),
        ("p=P", [0, 0, 1]),
        ("p=ignore", [0, IGNORE_LABEL, 1]),
    ],
)
def test_classes_that_differ_in_case_are_selected_separately(tmp_path, option, expected):
    files = {"a.jpg": None, "a.txt": create_yolo_rows(0, 1, 2), "d.yaml": "names: [P, p, K]"}
    dataset = load_dataset(write_files(tmp_path, files))
    classes = dataset.build_class_map(DataSettings(**parse_class_option(option, dataset.names)))
    assert dataset.samples[0].encode_labels(classes).tolist() == expected
