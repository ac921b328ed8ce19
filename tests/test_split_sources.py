"""Splits that are defined by lists, directories and file names, and images in no split."""

import shutil

import pytest

import kerbsight
from kerbsight import KerbsightError
from kerbsight.config.schema import DataSettings
from kerbsight.data.formats.registry import load_dataset
from label_files import YOLO_NAMES, YOLO_ROW, create_coco_json, create_voc_xml
from support import write_files

LIST_CONFIG = YOLO_NAMES + "train: autosplit_train.txt\nval: autosplit_val.txt\n"


def write_listed_data(root, train, val):
    for split, names in (("train", train), ("val", val)):
        write_files(root, {f"autosplit_{split}.txt": "".join(f"./images/{name}.jpg\n" for name in names)})
        for name in names:
            write_files(root, {f"images/{name}.jpg": None, f"labels/{name}.txt": YOLO_ROW})
    return write_files(root, {"data.yaml": LIST_CONFIG})


def get_stems(dataset, split):
    return [sample.path.stem for sample in dataset.get_split(split)]


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize(
    ("train", "val"), [(["a", "night/b"], ["night/a"]), (["s1/img1/1", "s1/img1/2"], ["s2/img1/1"])]
)
def test_yolo_lists_match_by_path(tmp_path, train, val, is_external):
    data = write_listed_data(tmp_path / "data", train, val)
    write_files(tmp_path, {"config/data.yaml": f"path: {data}\n{LIST_CONFIG}"})
    dataset = load_dataset(tmp_path / "config/data.yaml" if is_external else data)
    for split, names in (("train", train), ("val", val)):
        expected_paths = [data / f"images/{name}.jpg" for name in names]
        assert [sample.path for sample in dataset.get_split(split)] == expected_paths


@pytest.mark.parametrize("name", ["./images/missing.jpg", "./images/night/b.jpg"])
def test_a_listed_image_that_is_missing_is_an_error(tmp_path, name):
    write_listed_data(tmp_path, ["a", "day/b"], ["c"])
    with pytest.raises(KerbsightError, match=r"autosplit_val\.txt:2: .*does not exist"):
        load_dataset(write_files(tmp_path, {"autosplit_val.txt": f"./images/c.jpg\n{name}"}))


@pytest.mark.parametrize(
    "files",
    [
        {"train/labels/a.txt": YOLO_ROW, "val/images/a.jpg": None},
        {"s1/a.txt": YOLO_ROW, "s1/b.txt": YOLO_ROW, "s1/b.jpg": None, "s2/a.jpg": None},
        {"c.json": create_coco_json("s1/a.jpg", "s2/b.jpg"), "s2/a.jpg": None, "s2/b.jpg": None},
    ],
)
def test_a_missing_image_is_not_replaced_by_one_of_the_same_name(tmp_path, files):
    with pytest.raises(KerbsightError, match=r"no image named (s1/)?a"):
        load_dataset(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["highway", "test_track", "train_station"], []),
        (["highway", "crash_test"], []),
        (["cars_train_day", "cars_val_day", "extra"], ["train", "val"]),
        (["north_train", "south_val"], ["train", "val"]),
        (["highway", "val2017"], ["val"]),
    ],
)
def test_a_split_is_inferred_only_where_the_layout_supports_it(tmp_path, directories, expected):
    for directory in directories:
        write_files(tmp_path, {f"{directory}/a.jpg": None, f"{directory}/a.xml": create_voc_xml()})
    assert list(load_dataset(tmp_path).predefined_splits) == expected


def test_unassigned_images_train_unless_similar_to_val(tmp_path):
    files = {
        "train.json": create_coco_json("a.jpg"),
        "val.json": create_coco_json("b.jpg"),
        "batch2.json": create_coco_json("c.jpg", "d.jpg"),
    }
    write_files(tmp_path, files | dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"]))
    shutil.copy(tmp_path / "b.jpg", tmp_path / "d.jpg")
    assert sorted(get_stems(load_dataset(tmp_path), "train")) == ["a", "c"]
    expected = "Not trained on: 1 labeled images in no split that look like an image of val or test."
    assert expected in kerbsight.check(tmp_path)["notes"]


def test_unlisted_kitti_images_train_unless_their_sequence_is_held_out(writable_dataset, tmp_path):
    lists = {"train": "000000", "val": "000012", "test": "000003"}
    write_files(writable_dataset, {f"ImageSets/{split}.txt": name for split, name in lists.items()})
    dataset = load_dataset(writable_dataset)
    assert set(range(30)) - set(map(int, get_stems(dataset, "train"))) == {3, 4, 5, 12, 13, 14}
    assert dataset.describe_training_omissions(dataset.build_class_map(DataSettings())) == [
        "Not trained on: 1 labeled images in the split 'test'.",
        "Not trained on: 4 labeled images in no split, from a sequence of val or test.",
    ]
    kerbsight.convert(writable_dataset, "coco", out=tmp_path / "out")
    assert get_stems(load_dataset(tmp_path / "out"), "train") == get_stems(dataset, "train")


def test_official_kitti_test_list_is_not_a_split(writable_dataset):
    write_files(writable_dataset, {"ImageSets/test.txt": "\n".join(f"{index:06d}" for index in range(32))})
    assert list(load_dataset(writable_dataset).predefined_splits) == ["train", "val"]


def test_voc2012_annotations_of_other_tasks_do_not_train(tmp_path):
    names = {"train": "2008_000001", "val": "2008_000002", "action": "2012_000003"}
    for split, name in names.items():
        files = {f"JPEGImages/{name}.jpg": None, f"Annotations/{name}.xml": create_voc_xml()}
        write_files(tmp_path / "VOC2012", files | {f"ImageSets/Main/{split}.txt": name})
    assert get_stems(load_dataset(tmp_path), "train") == [names["train"]]


def test_omitted_class_is_listed_in_the_training_notes(writable_dataset):
    write_files(writable_dataset, {"training/label_2/000000.txt": "Truck 0 0 0 20 10 60 40 0 0 0 0 0 0 0"})
    dataset = load_dataset(writable_dataset)
    (note,) = dataset.describe_training_omissions(dataset.build_class_map(DataSettings()))
    assert note.endswith(": Truck (1).")
