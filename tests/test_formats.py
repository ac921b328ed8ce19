"""Loading of one small dataset in the layout of each labeling tool."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

import kerbsight
from kerbsight import KerbsightError
from kerbsight.config.schema import DataSettings
from kerbsight.data.formats.registry import load_dataset
from kerbsight.structures.class_map import IGNORE_LABEL
from kerbsight.structures.sample import CROWD, DIFFICULT, REGULAR
from kerbsight.utils.image_io import read_image, write_image
from label_files import (
    BOX,
    CVAT_TRACK_XML,
    LAYOUTS,
    YOLO_NAMES,
    YOLO_ROW,
    create_coco_json,
    create_cvat_xml,
    create_voc_xml,
    list_objects,
)
from support import write_files, write_video


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_layouts_load_the_same_dataset(tmp_path, layout):
    dataset = load_dataset(write_files(tmp_path / "my data é", LAYOUTS[layout]))
    (train,), (val,) = dataset.get_split("train"), dataset.get_split("val")
    assert (len(dataset.samples), train.path.stem, val.path.stem) == (2, "a", "b")
    assert list_objects(train) == list_objects(val) == [("traffic cone", BOX)]
    assert train.path.exists() and "val" not in train.path.parent.name and "train" not in val.path.parent.name


@pytest.mark.parametrize(
    ("layout", "relative_path"),
    [
        ("roboflow", "data.yaml"),
        ("darknet", "obj.names"),
        ("coco", "annotations"),
        ("cvat", "annotations.xml"),
        ("bdd100k", "labels"),
    ],
)
def test_images_are_resolved_from_a_label_path(tmp_path, layout, relative_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, LAYOUTS[layout]))
    assert [list_objects(sample) for sample in load_dataset(relative_path).samples] == [
        [("traffic cone", BOX)]
    ] * 2


def test_real_dataset_has_equal_boxes_in_five_formats(find_real_data):
    copies = {
        copy.name: {sample.path.name: list_objects(sample) for sample in load_dataset(copy).samples}
        for copy in find_real_data("formats/same-100-images/gts").iterdir()
    }
    # The other four were converted from the VOC files without subtracting 1 from xmin and ymin.
    expected = {
        image: [(name, [left + 1, top + 1, right, bottom]) for name, (left, top, right, bottom) in rows]
        for image, rows in copies.pop("pascalvoc_format").items()
    }
    assert (len(expected), sum(map(len, expected.values()))) == (100, 273)
    assert list(copies.values()) == [expected] * 4


def test_two_formats_in_one_directory_require_a_label_path(tmp_path):
    files = {"a.xml": create_voc_xml("from xml"), "a.txt": YOLO_ROW, "classes.txt": "car\nfrom text"}
    write_files(tmp_path, {"a.jpg": None} | files)
    with pytest.raises(KerbsightError, match=r"(?s)2 ways.*voc: .*a\.xml.*yolo: .*classes\.txt"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path / "a.xml").names == ("from xml",)
    assert load_dataset(tmp_path / "classes.txt").names == ("from text",)


def test_detect_output_in_the_dataset_is_not_read_as_labels(writable_dataset, one_epoch_run):
    for name, draw in (("annotated", True), ("training", False)):
        out = writable_dataset / name
        kerbsight.detect(writable_dataset, one_epoch_run, out=out, format="coco", draw=draw)
    assert len(load_dataset(writable_dataset).samples) == 30


def test_sequences_may_reuse_image_names(tmp_path):
    files = {f"clip{index}/images/0.jpg": None for index in range(12)}
    files |= {f"clip{index}/labels/0.txt": f"{index} .5 .5 .1 .1" for index in range(12)}
    samples = load_dataset(write_files(tmp_path, files)).samples
    assert [f"clip{sample.names[0]}" for sample in samples] == [sample.path.parts[-3] for sample in samples]


def test_out_of_bounds_box_is_clipped_with_a_warning(tmp_path, capsys):
    write_files(tmp_path, {"a.jpg": None, "a.txt": YOLO_ROW + "0 0.93 0.5 0.2 0.2"})
    assert list_objects(load_dataset(tmp_path).samples[0]) == [("0", [166, 40, 200, 60]), ("1", BOX)]
    assert "a.txt:2" in capsys.readouterr().err


def test_keypoints_are_read_when_the_yaml_declares_them(tmp_path):
    write_files(
        tmp_path, {"a.jpg": None, "a.txt": "1 0.2 0.25 0.2 0.3 0.9 0.9 2 0.8 0.8 0", "d.yaml": YOLO_NAMES}
    )
    with pytest.raises(KerbsightError, match=r"a\.txt:1: .*kpt_shape"):
        load_dataset(tmp_path)
    write_files(tmp_path, {"d.yaml": "names: [007, no]\nkpt_shape: [2, 3]"})
    assert list_objects(load_dataset(tmp_path).samples[0]) == [("no", BOX)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "\n1 40 25 40 30"}, r"a\.txt:2: .*in pixels"),
        ({"a.txt": "2 0.5 0.5 0.1 0.1", "d.yaml": YOLO_NAMES}, r"a\.txt:1: class 2"),
        ({"a.txt": "car 0.5 0.5 0.1 0.1"}, r"a\.txt:1: 'car' is not a class id"),
        ({"a.txt": "0 0.5 0.5 0.1 0.1 45.5"}, r"a\.txt:1: 6 fields"),
        ({"a.txt": "0 0.5 0.5 0 0.1"}, r"a\.txt:1: .*empty"),
        ({"a.txt": YOLO_ROW, "b.txt": YOLO_ROW}, r"b\.txt: no image"),
        ({"a.txt": YOLO_ROW, "a.png": None}, r"a\.txt: it may label .*a\.jpg or .*a\.png"),
        ({"a.txt": YOLO_ROW, "d.yaml": YOLO_NAMES + "val: missing"}, r"d\.yaml: `val` is missing"),
        ({"a.txt": YOLO_ROW, "val.txt": ""}, r"val\.txt: lists no images"),
        ({"a.xml": create_voc_xml(box=[60, 10, 20, 40])}, r"a\.xml:2: .*inverted"),
        ({"a.xml": create_voc_xml().replace(">21<", "><")}, r"a\.xml:2: .*bndbox/xmin"),
        ({"a.xml": create_voc_xml(size=(100, 100))}, r"a\.xml: .*labeled as 100x100, but is 200x100"),
        ({"a.xml": create_voc_xml().replace(">21<", ">1,234<")}, r"a\.xml:2: invalid value.*1,234"),
        ({"c.json": create_coco_json("a.jpg", bbox=["1,234", 2, 3, 4])}, r"c\.json: .*invalid value.*1,234"),
        ({"a.xml": create_voc_xml()[:-5]}, r"a\.xml:2: not valid XML"),
        ({"a.xml": create_voc_xml(), "b.xml": ""}, r"b\.xml:1: not valid XML"),
        (
            {"c.json": create_coco_json("a.jpg", category_id=1)},
            r"c\.json: annotations\[0\]: no category has the id 1",
        ),
        ({"c.json": create_coco_json("a.jpg"), "d.json": ""}, r"d\.json: is empty"),
        ({"c.json": create_coco_json("a.jpg").replace('"car"', "null")}, r"c\.json: .*no name"),
        ({"c.json": create_coco_json("a.jpg", bbox=[1, 2])}, r"c\.json: annotations\[0\]"),
        ({"c.json": create_coco_json("a.jpg")[:-9]}, r"c\.json:1: not valid JSON"),
        (
            {"c.json": create_coco_json("a.jpg"), "d.json": create_coco_json("a.jpg", category_id=7)},
            r"d\.json: .*other boxes in",
        ),
    ],
)
def test_invalid_labels_raise_an_error_with_their_location(tmp_path, files, message):
    with pytest.raises(KerbsightError, match=message):
        load_dataset(write_files(tmp_path, {"a.jpg": None} | files))


@pytest.mark.parametrize(
    ("files", "object_type"),
    [
        ({"c.json": create_coco_json("a.jpg", iscrowd=1)}, CROWD),
        ({"a.xml": create_voc_xml(extra="<difficult>1</difficult>")}, DIFFICULT),
        ({"a.xml": create_voc_xml(extra="<difficult>0</difficult><part><name>tip</name></part>")}, REGULAR),
    ],
)
def test_non_regular_objects_are_encoded_as_ignore_regions(tmp_path, files, object_type):
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None} | files))
    (sample,) = dataset.samples
    assert sample.object_types.tolist() == [object_type]
    class_map = dataset.build_class_map(DataSettings(classes=["traffic cone"]))
    assert sample.encode_labels(class_map) == [0 if object_type == REGULAR else IGNORE_LABEL]


@pytest.mark.parametrize(
    "shape",
    [
        'box xtl="25" ytl="5" xbr="55" ybr="45" rotation="90"',
        'polygon points="20,20;60,10;30,40"',
        'ellipse cx="40" cy="25" rx="20" ry="15"',
        'mask left="20" top="10" width="40" height="30"',
    ],
)
def test_cvat_shapes_are_converted_to_bounding_boxes(tmp_path, shape):
    write_files(tmp_path, LAYOUTS["cvat"] | {"annotations.xml": create_cvat_xml(shape)})
    assert list_objects(load_dataset(tmp_path).samples[0]) == [("traffic cone", BOX)]


CVAT_AS_YOLO = {
    f"obj_train_data/frame_{index:06d}.txt": YOLO_ROW if index in (2, 5) else "" for index in range(8)
}


@pytest.mark.parametrize("files", [{"annotations.xml": CVAT_TRACK_XML}, CVAT_AS_YOLO])
def test_only_the_annotated_frames_of_a_video_are_used(tmp_path, files):
    write_video(tmp_path / "clip.avi", [np.full((100, 200, 3), 30 * index, np.uint8) for index in range(8)])
    samples = load_dataset(write_files(tmp_path, files)).samples
    assert [read_image(sample.path).mean() for sample in samples] == pytest.approx([60, 150], abs=4)
    assert [sample.boxes.round().tolist() for sample in samples] == [[BOX]] * 2
    frame_path = samples[0].path
    del samples
    assert not frame_path.exists()


def test_frame_index_beyond_the_video_is_an_error(tmp_path):
    write_video(tmp_path / "clip.avi", [np.zeros((100, 200, 3), np.uint8)] * 4)
    with pytest.raises(KerbsightError, match=r"annotations\.xml:3: .*no frame 5"):
        load_dataset(write_files(tmp_path, {"annotations.xml": CVAT_TRACK_XML}))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("tool_applies_exif", [True, False])
def test_boxes_match_the_image_in_every_exif_orientation(tmp_path, orientation, tool_applies_exif):
    def find_bright_box(image):
        left, top, width, height = cv2.boundingRect((image[..., 0] > 128).astype(np.uint8))
        return [left, top, left + width, top + height]

    stored = np.zeros((100, 200, 3), np.uint8)
    stored[10:40, 20:60] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif, quality=95)
    upright = read_image(tmp_path / "a.jpg")
    # Only a transposed image's size shows that a tool did not apply the orientation.
    labeled_image = upright if tool_applies_exif or orientation < 5 else stored
    write_files(
        tmp_path,
        {"a.xml": create_voc_xml(box=find_bright_box(labeled_image), size=labeled_image.shape[1::-1])},
    )
    assert load_dataset(tmp_path).samples[0].boxes.tolist() == [find_bright_box(upright)]
    assert (find_bright_box(upright) == BOX) == (orientation == 1)


def test_convert_remaps_classes(synthetic_dataset, tmp_path):
    def count_classes(classes, name):
        kerbsight.convert(synthetic_dataset, "coco", out=tmp_path / name, classes=classes)
        return kerbsight.check(tmp_path / name)["names"]

    car, cyclist, pedestrian = count_classes(None, "original").values()
    merged_counts = count_classes("pedestrian=person, Cyclist=person", "merged")
    assert merged_counts == {"Car": car, "person": cyclist + pedestrian}
    assert count_classes("Cyclist,Car=ignore", "ignored") == {"Cyclist": cyclist, "DontCare": car}


def test_unknown_class_error_suggests_the_nearest_name(synthetic_dataset, tmp_path):
    with pytest.raises(KerbsightError, match="nearest is 'Cyclist'"):
        kerbsight.train(synthetic_dataset, classes="Ciclist", out=tmp_path / "run")


def test_training_accepts_mixed_image_formats(tmp_path, one_epoch_run):
    write_files(tmp_path, LAYOUTS["roboflow"] | {"train/labels/c.txt": ""})
    write_image(tmp_path / "train/images/c.png", np.zeros((90, 40), np.uint8))
    result = kerbsight.train(tmp_path, model=one_epoch_run, out=tmp_path / "run", epochs=1, threads=1)
    assert (result["protocol"], list(result["classes"])) == ("coco", ["traffic cone"])


@pytest.mark.parametrize("name", ["instances.json", "annotations.xml"])
def test_empty_export_file_is_an_error(tmp_path, name):
    with pytest.raises(KerbsightError, match=f"{name} is empty"):
        load_dataset(write_files(tmp_path, {name: ""}))


def test_utf16_json_error_names_the_encoding(tmp_path):
    (tmp_path / "c.json").write_text(create_coco_json("a.jpg"), encoding="utf-16")
    with pytest.raises(KerbsightError, match=r"c\.json.*UTF-8"):
        load_dataset(tmp_path)


def test_utf16_xml_is_loaded(tmp_path):
    (write_files(tmp_path, {"a.jpg": None}) / "a.xml").write_text(create_voc_xml(), encoding="utf-16")
    assert list_objects(load_dataset(tmp_path).samples[0]) == [("traffic cone", BOX)]


def test_resolved_yaml_split_paths_are_logged(tmp_path, capsys):
    load_dataset(write_files(tmp_path, LAYOUTS["roboflow"]))
    log = capsys.readouterr().err
    assert f"is resolved to {tmp_path / 'train/images'}" in log
    assert f"is resolved to {tmp_path / 'valid/images'}" in log


def test_unnamed_coco_category_error_has_its_index(tmp_path):
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "car"}, {"id": 2}]}
    with pytest.raises(KerbsightError, match=r"categories\[1\]: 'name' is missing"):
        load_dataset(write_files(tmp_path, {"instances.json": json.dumps(content)}))


def test_an_unambiguous_decimal_comma_is_read_in_xml(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "a.xml": create_voc_xml().replace(">21<", ">21,5<")})
    assert load_dataset(tmp_path).samples[0].boxes[0, 0] == 20.5
