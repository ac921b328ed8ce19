"""Conversion between annotation formats."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

import kerbsight
from kerbsight.data.formats.registry import load_dataset
from support import read_all_files, write_files

parametrize_formats = pytest.mark.parametrize("format", ["kitti", "voc", "yolo", "coco"])


def write_coco_dataset(root, rows, image="a.jpg"):
    """Write a COCO dataset of one image. `rows` are (name, [left, top, width, height], iscrowd)."""
    names = list(dict.fromkeys(row[0] for row in rows))
    content = {
        "images": [{"id": 1, "file_name": image}],
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(names)],
        "annotations": [
            {"image_id": 1, "category_id": names.index(name), "bbox": box, "iscrowd": is_crowd}
            for name, box, is_crowd in rows
        ],
    }
    return write_files(root / "source", {"labels.json": json.dumps(content), "a.jpg": None})


@parametrize_formats
def test_round_trip_preserves_the_dataset(synthetic_dataset, tmp_path, format):
    result = kerbsight.convert(synthetic_dataset, format, out=tmp_path / "converted")
    round_trip = load_dataset(kerbsight.convert(result["out"], "kitti", out=tmp_path / "round_trip")["out"])
    assert result["lost"] == {"images lose their drive": 30}
    original = load_dataset(synthetic_dataset)
    for split in ("train", "val"):
        for expected, actual in zip(original.get_split(split), round_trip.get_split(split), strict=True):
            assert (expected.path.name, expected.path.read_bytes()) == (
                actual.path.name,
                actual.path.read_bytes(),
            )
            assert (expected.names.tolist(), expected.boxes.tolist()) == (
                actual.names.tolist(),
                actual.boxes.tolist(),
            )


@parametrize_formats
def test_equal_image_names_stay_in_their_splits(tmp_path, format):
    files = {
        f"{split}/a{suffix}": text
        for split in ("train", "val", "test")
        for suffix, text in [(".jpg", None), (".txt", "0 .5 .5 .2 .2")]
    }
    result = kerbsight.convert(write_files(tmp_path / "source", files), format, out=tmp_path / "out")
    assert result["lost"] == {"images are renamed, to be unique and safe": 2}
    for split in ("train", "val", "test"):
        (sample,) = load_dataset(tmp_path / "out").get_split(split)
        assert sample.path.read_bytes() == (tmp_path / f"source/{split}/a.jpg").read_bytes()


coordinates = st.floats(1, 49).map(lambda value: round(value, 2))
names = st.text("aé猫<>&'=+:.-_[]", min_size=1, max_size=6).map(lambda text: f"x{text}")


@parametrize_formats
@settings(max_examples=12)
@given(rows=st.lists(st.tuples(names, st.lists(coordinates, min_size=4, max_size=4), st.just(0)), min_size=1))
def test_arbitrary_annotations_are_preserved(format, rows):
    with tempfile.TemporaryDirectory() as directory:
        kerbsight.convert(write_coco_dataset(Path(directory), rows), format, out=Path(directory, "out"))
        (sample,) = load_dataset(Path(directory, "out")).samples
    assert sample.names.tolist() == [row[0] for row in rows]
    corners = [[left, top, left + width, top + height] for _, (left, top, width, height), _ in rows]
    np.testing.assert_allclose(sample.boxes, corners, atol=0.006)


@pytest.mark.parametrize(
    ("format", "expected_losses"),
    [
        ("kitti", ["become DontCare", "get _"]),
        ("voc", ["crowds become"]),
        ("yolo", ["left out"]),
        ("coco", []),
    ],
)
def test_result_lists_what_the_format_cannot_represent(tmp_path, format, expected_losses):
    rows = [("traffic cone", [1, 1, 9, 9], 0), ("car", [20, 20, 50, 50], 1)]
    losses = kerbsight.convert(write_coco_dataset(tmp_path, rows), format, out=tmp_path / "out")["lost"]
    assert len(losses) == len(expected_losses)
    assert all(any(words in loss for loss in losses) for words in expected_losses)


def test_pycocotools_reads_the_coco_files(synthetic_dataset, tmp_path):
    kerbsight.convert(synthetic_dataset, "coco", out=tmp_path)
    written = COCO(tmp_path / "annotations/instances_val.json")
    samples = load_dataset(synthetic_dataset).get_split("val")
    assert len(written.getAnnIds()) == sum(len(sample.boxes) for sample in samples)
    assert all((tmp_path / "val" / image["file_name"]).exists() for image in written.imgs.values())


@parametrize_formats
def test_label_names_cannot_escape_the_output_directory(tmp_path, format):
    data = write_coco_dataset(tmp_path / "deep", [("../../class", [1, 1, 9, 9], 0)], image="../../../a.jpg")
    before = read_all_files(tmp_path)
    kerbsight.convert(data, format, out=tmp_path / "deep/out")
    after = read_all_files(tmp_path)
    assert {path: content for path, content in after.items() if "out" not in path.parts} == before


def test_existing_output_directory_is_not_overwritten(writable_dataset, tmp_path):
    with pytest.raises(kerbsight.KerbsightError, match="will not be overwritten"):
        kerbsight.convert(writable_dataset, "yolo", out=writable_dataset)
    assert list(tmp_path.iterdir()) == [writable_dataset]


def test_failed_conversion_writes_nothing(writable_dataset, tmp_path):
    (writable_dataset / "training/label_2/000003.txt").write_text("Car 1 2")
    with pytest.raises(kerbsight.KerbsightError, match=r"000003\.txt:1"):
        kerbsight.convert(writable_dataset, "yolo", out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == [writable_dataset]
