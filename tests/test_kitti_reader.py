"""The KITTI reader: label rows, split lists, sequence mapping and images."""

import shutil

import cv2
import numpy as np
import pytest

import kerbsight
from kerbsight import KerbsightError
from kerbsight.config.schema import DataSettings
from kerbsight.data.formats.registry import load_dataset
from kerbsight.structures.class_map import BACKGROUND_LABEL, IGNORE_LABEL
from kerbsight.utils.image_io import read_image

CAR = "Car 0.25 1 -10 10.5 20 110 80.25 -1 -1 -1 -1000 -1000 -1000 -10"
CYCLIST = "Cyclist 0 0 -10 200 30 240 90 -1 -1 -1 -1000 -1000 -1000 -10"
CLEAN = f"{CAR}\n{CYCLIST}\n"
LABEL_VARIANTS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(" ", "\t"),
    "commas": CLEAN.replace(" ", ","),
    "semicolons and decimal commas": CLEAN.replace(" ", ";").replace(".", ","),
    "empty rows": f"\n{CAR}\n \n;;;\n{CYCLIST}",
    "lower case": CLEAN.lower(),
    "column names": "type truncated occluded alpha left top right bottom\n" + CLEAN,
    "title": "Labels of frame 0, exported 2024-05-01\n" + CLEAN,
}


def load_with_first_label(root, text):
    (root / "training/label_2/000000.txt").write_bytes(text.encode())
    return load_dataset(root)


def get_stems(samples):
    return [sample.path.stem for sample in samples]


@pytest.mark.parametrize("variant", LABEL_VARIANTS)
def test_label_text_variants_are_equivalent(writable_dataset, variant):
    sample = load_with_first_label(writable_dataset, LABEL_VARIANTS[variant]).samples[0]
    assert sample.names.tolist() == ["Car", "Cyclist"]
    assert sample.boxes.tolist() == [[10.5, 20, 110, 80.25], [200, 30, 240, 90]]
    assert (sample.truncation.tolist(), sample.occlusion.tolist()) == ([0.25, 0], [1, 0])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (CAR.replace("110", "5"), "inverted"),
        (CAR.replace("110", "10.5"), "empty"),
        (CAR.replace("110", "nan"), "finite"),
        (CAR.replace("10.5 20 110", "700 20 800"), "outside the 640x192 image"),
        (CAR.replace("110", "1l0"), "1l0"),
        ("Car 10 20 110 80", "5 fields"),
        ("0 0.5 0.5 0.1 0.1", "5 fields"),
    ],
)
@pytest.mark.parametrize("rows_before", [0, 1])
def test_invalid_row_error_has_its_location(writable_dataset, row, cause, rows_before):
    with pytest.raises(KerbsightError, match=rf"000000\.txt:{rows_before + 1}: .*{cause}"):
        load_with_first_label(writable_dataset, f"{CYCLIST}\n" * rows_before + row)


def test_empty_label_file_is_background(writable_dataset):
    assert len(load_with_first_label(writable_dataset, "").samples[0].boxes) == 0


def test_label_file_with_only_text_is_an_error(writable_dataset):
    with pytest.raises(KerbsightError, match=r"000000\.txt:1: text"):
        load_with_first_label(writable_dataset, "to be labeled")


def test_label_without_an_image_is_an_error(writable_dataset):
    (writable_dataset / "training/image_2/000001.jpg").unlink()
    with pytest.raises(KerbsightError, match=r"000001\.txt: no image"):
        load_dataset(writable_dataset)


def test_an_unlabeled_image_is_not_background(writable_dataset, capsys):
    image_directory = writable_dataset / "training/image_2"
    shutil.copy(image_directory / "000001.jpg", image_directory / "extra.jpg")
    assert "extra" not in get_stems(load_dataset(writable_dataset).samples)
    assert "extra.jpg" in capsys.readouterr().err


def test_predefined_split_has_sequence_ids(synthetic_dataset):
    for root in (synthetic_dataset, synthetic_dataset / "training"):
        val = load_dataset(root).get_split("val")
        assert get_stems(val) == ["000012", "000013", "000014", "000027", "000028", "000029"]
        assert {sample.sequence_id for sample in val} == {"drive_0004", "drive_0009"}


def test_sequence_mapping_is_permuted_by_train_rand(writable_dataset):
    (writable_dataset / "mapping/train_rand.txt").write_text(",".join(map(str, range(30, 0, -1))))
    assert load_dataset(writable_dataset).samples[0].sequence_id == "drive_0009"


def test_image_list_accepts_spreadsheet_formatting(writable_dataset):
    list_text = "\ufeffframe\r\n12\r\n\r\nimage_2/000013.jpg\r\n000014,\r\n"
    (writable_dataset / "ImageSets/val.txt").write_text(list_text)
    assert get_stems(load_dataset(writable_dataset).get_split("val")) == ["000012", "000013", "000014"]


@pytest.mark.parametrize(
    ("list_text", "message"),
    [("000012\n000099\n", r"val\.txt:2: '000099'"), ("000099\n000012\n", r"val\.txt:1"), ("0\n", "both")],
)
def test_invalid_image_list_is_rejected(writable_dataset, list_text, message):
    (writable_dataset / "ImageSets/val.txt").write_text(list_text)
    with pytest.raises(KerbsightError, match=message):
        load_dataset(writable_dataset).get_split("train")


def test_inferred_train_split_excludes_val_sequences(writable_dataset):
    (writable_dataset / "ImageSets/train.txt").unlink()
    (writable_dataset / "ImageSets/val.txt").write_text("000012\n")
    assert {"000012", "000013", "000014"}.isdisjoint(
        get_stems(load_dataset(writable_dataset).get_split("train"))
    )


def test_default_class_map_follows_the_kitti_protocol(synthetic_dataset):
    classes = load_dataset(synthetic_dataset).build_class_map(DataSettings())
    labels = classes.encode(["cyclist", "Van", "Person_sitting", "DontCare", "Truck"])
    assert labels.tolist() == [2, IGNORE_LABEL, IGNORE_LABEL, IGNORE_LABEL, BACKGROUND_LABEL]


def test_custom_class_names_are_accepted(writable_dataset):
    dataset = load_with_first_label(writable_dataset, CAR.replace("Car", "Cône"))
    assert dataset.build_class_map(DataSettings()).classes == ("Car", "Cyclist", "Cône", "Pedestrian")
    merged = dataset.build_class_map(DataSettings(merge={"Cyclist": "person", "Pedestrian": "person"}))
    assert merged.classes == ("Car", "Cône", "person")


def test_result_files_require_scores(synthetic_dataset):
    with pytest.raises(KerbsightError, match=r"000012\.txt:1: 15 fields.*score"):
        kerbsight.eval(synthetic_dataset, predictions=synthetic_dataset / "training/label_2")


@pytest.mark.parametrize(
    "pixels",
    [np.full((4, 6), 200, np.uint8), np.full((4, 6, 4), 200, np.uint8), np.full((4, 6), 51400, np.uint16)],
)
def test_image_modes_are_converted_to_8_bit_color(tmp_path, pixels):
    path = tmp_path / "rue é.JPG"
    cv2.imencode(".png", pixels)[1].tofile(path)
    assert read_image(path).tolist() == np.full((4, 6, 3), 200).tolist()


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("byte_fraction", [0, 0.5])
def test_truncated_image_is_rejected(synthetic_dataset, tmp_path, suffix, byte_fraction):
    encoded = cv2.imencode(suffix, read_image(synthetic_dataset / "training/image_2/000000.jpg"))[1]
    encoded[: int(byte_fraction * len(encoded))].tofile(tmp_path / f"partial{suffix}")
    with pytest.raises(KerbsightError, match=r"partial\..*truncated"):
        read_image(tmp_path / f"partial{suffix}")
