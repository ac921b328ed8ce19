import json
import pickle
import shutil

import cv2
import numpy as np
import pytest

import kerbsight
from kerbsight import KerbsightError
from kerbsight.utils.image_io import read_image
from support import read_all_files, write_video


@pytest.fixture
def images(writable_dataset):
    return writable_dataset / "training/image_2"


def read_records(directory):
    return [json.loads(text) for text in (directory / "detections.jsonl").read_text().splitlines()]


def test_an_array_gives_the_same_detections_as_its_path(one_epoch_run, images):
    predictor, image = kerbsight.load(one_epoch_run), images / "000000.jpg"
    detections = predictor(image)
    assert len(detections) == 5
    assert predictor(read_image(image)).boxes.tolist() == detections.boxes.tolist()


def test_detect_writes_the_predictors_detections(one_epoch_run, images, tmp_path):
    image = images / "000000.jpg"
    detections = kerbsight.load(one_epoch_run)(image)
    kerbsight.detect(image, one_epoch_run, out=tmp_path / "output")
    (record,) = read_records(tmp_path / "output")
    assert (record["source"], record["width"], record["height"]) == ("000000.jpg", 640, 192)
    assert [row["class"] for row in record["detections"]] == detections.names
    np.testing.assert_allclose([row["box"] for row in record["detections"]], detections.boxes, atol=0.01)
    assert cv2.absdiff(read_image(tmp_path / "output/000000.jpg"), read_image(image)).max() > 50


def test_all_formats_contain_the_same_boxes(one_epoch_run, images, tmp_path):
    for name in ("coco", "kitti", "yolo"):
        kerbsight.detect(images / "000000.jpg", one_epoch_run, out=tmp_path / name, format=name, draw=False)
    detections = kerbsight.load(one_epoch_run)(images / "000000.jpg")
    top_left, size = detections.boxes[:, :2], detections.boxes[:, 2:] - detections.boxes[:, :2]

    coco = json.loads((tmp_path / "coco/detections.json").read_text())["annotations"]
    np.testing.assert_allclose([row["bbox"] for row in coco], np.hstack([top_left, size]), atol=0.02)
    kitti = np.loadtxt(tmp_path / "kitti/000000.txt", usecols=(4, 5, 6, 7, 15))
    np.testing.assert_allclose(kitti, np.column_stack([detections.boxes, detections.scores]), atol=0.01)
    yolo = np.loadtxt(tmp_path / "yolo/000000.txt")
    np.testing.assert_allclose(
        yolo[:, 1:5] * (640, 192, 640, 192), np.hstack([top_left + size / 2, size]), atol=0.01
    )
    assert yolo[:, 0].tolist() == detections.labels.tolist() == [row["category_id"] - 1 for row in coco]
    assert not list(tmp_path.glob("[cky]*/*.jpg"))


def test_every_video_frame_is_written_with_its_timestamp(one_epoch_run, images, tmp_path):
    write_video(tmp_path / "clip.avi", [read_image(frame) for frame in sorted(images.iterdir())[:4]])
    assert kerbsight.detect(tmp_path / "clip.avi", one_epoch_run, out=tmp_path / "output")["frames"] == 4
    assert [record["seconds"] for record in read_records(tmp_path / "output")] == [0, 0.1, 0.2, 0.3]
    annotated = cv2.VideoCapture(str(tmp_path / "output/clip.mp4"))
    assert (annotated.get(cv2.CAP_PROP_FRAME_COUNT), annotated.get(cv2.CAP_PROP_FPS)) == (4, 10)


def test_results_inside_the_source_are_not_read_again(one_epoch_run, images):
    for _ in range(2):
        assert kerbsight.detect(images, one_epoch_run, out=images / "output")["frames"] == 30


def test_several_sources_can_use_one_output_directory(one_epoch_run, images, tmp_path):
    for source in (images / "000000.jpg", images, images / "000001.jpg"):
        kerbsight.detect(source, one_epoch_run, out=tmp_path / "output")
    assert len(list((tmp_path / "output").glob("*.jpg"))) == 30


@pytest.mark.parametrize(("out", "format"), [("label_2", "kitti"), ("label_2", "yolo"), ("image_2", "jsonl")])
def test_user_files_are_never_overwritten(one_epoch_run, writable_dataset, images, out, format):
    before = read_all_files(writable_dataset)
    with pytest.raises(KerbsightError, match="will not be overwritten"):
        kerbsight.detect(images, one_epoch_run, out=writable_dataset / "training" / out, format=format)
    assert read_all_files(writable_dataset) == before


def test_an_edited_result_is_not_overwritten(one_epoch_run, images, tmp_path):
    kerbsight.detect(images, one_epoch_run, out=tmp_path / "output", format="kitti", draw=False)
    (tmp_path / "output/000003.txt").write_text("corrected")
    with pytest.raises(KerbsightError, match=r"000003\.txt"):
        kerbsight.detect(images, one_epoch_run, out=tmp_path / "output", format="kitti", draw=False)


def test_a_pickle_is_rejected_without_executing_it(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for name in ("model.pt", "model.safetensors", "model.onnx"):
        (tmp_path / name).write_bytes(pickle.dumps(Touch()))
        with pytest.raises(KerbsightError, match=name):
            kerbsight.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_export_stores_thresholds_in_a_new_file_only(one_epoch_run, tmp_path):
    run = shutil.copytree(one_epoch_run, tmp_path / "moved")
    assert kerbsight.export(run)["onnx"] == str(run / "model.onnx")
    with pytest.raises(KerbsightError, match="will not be overwritten"):
        kerbsight.export(run, settings={"detect.confidence": 0.6})
    kerbsight.export(run, out=tmp_path / "strict.onnx", settings={"detect.confidence": 0.6})
    assert kerbsight.load(tmp_path / "strict.onnx").settings.confidence == 0.6


def test_eval_rejects_a_threshold_that_its_protocol_fixes(synthetic_dataset, one_epoch_run):
    with pytest.raises(KerbsightError, match="fixed by the kitti protocol"):
        kerbsight.eval(synthetic_dataset, one_epoch_run, settings={"detect.confidence": 0.5})


@pytest.mark.parametrize("size", [(1242, 375), (375, 1242)])
def test_onnx_matches_torch_at_any_aspect_ratio(converged_run, images, size):
    image = cv2.resize(read_image(images / "000000.jpg"), size)
    options = {"device": "cpu", "settings": {"detect.confidence": 0.1}}
    exported, reference = (
        kerbsight.load(converged_run / name, **options)(image) for name in ("model.onnx", "model.safetensors")
    )
    assert exported.names == reference.names != []
    np.testing.assert_allclose(exported.boxes, reference.boxes, atol=0.5)
