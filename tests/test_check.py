import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import kerbsight
from kerbsight.cli.main import app
from kerbsight.data import similarity
from kerbsight.utils.image_io import read_image, write_image


def get_issue_types(result):
    return {issue["kind"] for issue in result["problems"]}


def write_random_split(root):
    stems = [path.stem for path in sorted((root / "training/label_2").iterdir())]
    val_stems = set(np.random.default_rng(0).permutation(stems)[: len(stems) // 5])
    (root / "ImageSets").mkdir(exist_ok=True)
    (root / "ImageSets/train.txt").write_text("\n".join(sorted(set(stems) - val_stems)))
    (root / "ImageSets/val.txt").write_text("\n".join(sorted(val_stems)))


@pytest.fixture(scope="module")
def clean_result(synthetic_dataset):
    return kerbsight.check(synthetic_dataset)


def test_a_dataset_is_counted(synthetic_dataset, clean_result):
    label_paths = (synthetic_dataset / "training/label_2").iterdir()
    box_count = sum(len(path.read_text().splitlines()) for path in label_paths)
    assert (clean_result["images"], clean_result["boxes"], clean_result["drives"]) == (30, box_count, 10)
    assert clean_result["splits"] == {"train": 24, "val": 6}


def test_a_clean_dataset_passes(clean_result):
    assert (clean_result["problems"], clean_result["ok"]) == ([], True)


def test_object_sizes_use_the_stride_of_the_model(synthetic_dataset):
    assert kerbsight.check(synthetic_dataset, "yolo5-s")["sizes"]["stride"] == 8


def test_every_invalid_file_is_listed(writable_dataset):
    images, labels = writable_dataset / "training/image_2", writable_dataset / "training/label_2"
    row = "Car 0 0 0 {} 10 20 30 0 0 0 0 0 0 0\n"
    (labels / "000001.txt").write_text(row.format(19.5) + row.format(50))
    (labels / "000002.txt").write_text("\nCar 1 2")
    (images / "000003.jpg").unlink()
    (images / "000004.jpg").write_bytes((images / "000004.jpg").read_bytes()[:3000])
    (images / "000005.jpg").write_text("no image")
    invocation = CliRunner().invoke(app, ["check", str(writable_dataset), "--json"])
    result = json.loads(invocation.stdout)
    assert invocation.exit_code == 1
    assert sorted((p["file"][-10:], p["line"], p["kind"]) for p in result["problems"]) == [
        ("000001.txt", 2, "box"),
        ("000002.txt", 2, "label"),
        ("000003.txt", None, "missing image"),
        ("000004.jpg", None, "image"),
        ("000005.jpg", None, "image"),
    ]
    assert result["sizes"]["classes"]["Car"]["below_stride"] == 1
    assert "000002.txt:2" in CliRunner().invoke(app, ["check", str(writable_dataset)]).stdout


@pytest.mark.parametrize(("copy", "issue_type"), [("000009", "duplicate"), ("000012", "leak")])
def test_a_reencoded_copy_is_detected(writable_dataset, copy, issue_type):
    images = writable_dataset / "training/image_2"
    (images / f"{copy}.jpg").unlink()
    write_image(images / f"{copy}.png", read_image(images / "000000.jpg"))
    result = kerbsight.check(writable_dataset)
    assert (get_issue_types(result), result["ok"]) == ({issue_type}, issue_type == "duplicate")


@pytest.mark.parametrize("evidence", ["sequence ids", "pixels", "pixels in buckets"])
def test_a_random_split_is_a_leak(writable_dataset, evidence, monkeypatch):
    if evidence != "sequence ids":
        shutil.rmtree(writable_dataset / "mapping")
    if evidence == "pixels in buckets":
        monkeypatch.setattr(similarity, "MAX_EXHAUSTIVE_IMAGES", 10)
        monkeypatch.setattr(similarity, "IMAGES_PER_PIVOT", 3)
    assert kerbsight.check(writable_dataset)["ok"]
    write_random_split(writable_dataset)
    assert get_issue_types(kerbsight.check(writable_dataset)) == {"leak"}


@pytest.fixture
def cached_kitti_descriptors(kitti_descriptors, monkeypatch):
    """Make `check` reuse the descriptors of KITTI's images, instead of decoding the images again."""
    monkeypatch.setattr(
        "kerbsight.data.validation.statistics.compute_readable_descriptors",
        lambda samples, *_: {sample: kitti_descriptors[sample.path.name] for sample in samples},
    )


@pytest.mark.usefixtures("cached_kitti_descriptors")
def test_the_predefined_kitti_split_passes(find_real_data):
    assert kerbsight.check(find_real_data("kitti"))["problems"] == []


@pytest.mark.usefixtures("cached_kitti_descriptors")
def test_a_random_kitti_split_is_a_leak_by_similarity(find_real_data, tmp_path):
    (tmp_path / "training").symlink_to(find_real_data("kitti/training"))
    write_random_split(tmp_path)
    assert get_issue_types(kerbsight.check(tmp_path)) == {"leak"}


def test_a_model_detects_a_missing_label(writable_dataset, converged_run):
    labels = writable_dataset / "training/label_2/000000.txt"
    labels.write_text("")
    suspects = kerbsight.check(writable_dataset, converged_run)["suspects"]
    first = next(suspect for suspect in suspects if suspect["kind"] == "missing label")
    assert first["image"].endswith("000000.jpg")
