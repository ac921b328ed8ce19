"""`detect` keeps every result, and reports incomplete input and output."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

import kerbsight
from kerbsight import KerbsightError
from kerbsight.inference.predictor import Predictor
from kerbsight.utils.annotated_media import AnnotatedMediaGuard
from kerbsight.utils.concurrency import get_available_cpu_count
from kerbsight.utils.image_io import read_image
from kerbsight.utils.output_directory import OUTPUT_MANIFEST, OutputDirectory
from kerbsight.utils.video_io import VideoFile
from support import read_all_files, run_python, write_files, write_video

MODEL = Path(__file__).parent / "stored/format-3/model.onnx"
OPTIONS = {"threads": 1, "settings": {"detect.confidence": 0.001, "detect.max_detections": 5}}


def run_detect(source, output_directory, **options):
    return kerbsight.detect(source, MODEL, out=output_directory, **OPTIONS, **options)


def read_sources(path):
    return [json.loads(line)["source"] for line in path.read_text().splitlines()]


def read_coco_names(output_directory):
    document = json.loads((output_directory / "detections.json").read_text())
    return [image["file_name"] for image in document["images"]]


def create_video(path, frame_count=3):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    return write_video(path, [rng.integers(0, 256, (64, 96, 3), dtype=np.uint8) for _ in range(frame_count)])


@pytest.fixture
def images(tmp_path):
    return write_files(tmp_path / "in", {"a.jpg": None, "b.png": None, "c.jpg": None})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_unreadable_inputs_do_not_stop_the_others(images, out):
    write_files(images, {"b.png": "broken", "d.HEIC": "x", "e.mp4": "broken", "notes.txt": "x"})
    create_video(images / "sub/clip.avi")
    result = run_detect(images, out)
    assert (result["ok"], result["frames"], result["lost_frames"]) == (False, 5, 2)
    assert [Path(error["file"]).name for error in result["errors"]] == ["b.png", "d.HEIC", "e.mp4"]
    assert read_sources(out / "detections.jsonl") == ["a.jpg", "c.jpg", *["sub/clip.avi"] * 3]
    assert len(list(VideoFile(out / "sub/clip.mp4").read_frames())) == 3


def test_a_truncated_video_is_incomplete(tmp_path, out):
    video = create_video(tmp_path / "clip.avi", 20)
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    result = run_detect(video, out)
    assert not result["ok"] and result["frames"] + result["lost_frames"] == 20 > result["frames"]
    with pytest.raises(KerbsightError, match=r"clip\.avi: the video is damaged"):
        list(kerbsight.load(MODEL).stream(video))


def test_an_unreadable_source_leaves_earlier_results_unchanged(images, out):
    run_detect(images, out)
    before = read_all_files(out)
    write_files(images, {"a.jpg": "broken"})
    with pytest.raises(KerbsightError, match=r"a\.jpg: not a readable image"):
        run_detect(images / "a.jpg", out)
    assert read_all_files(out) == before


@pytest.mark.parametrize("format", ["jsonl", "coco"])
def test_results_survive_ctrl_c(tmp_path, out, monkeypatch, format):
    calls, predict = iter(range(9)), Predictor._detect_objects

    def interrupt_third_call(self, *arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return predict(self, *arguments)

    monkeypatch.setattr(Predictor, "_detect_objects", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        run_detect(create_video(tmp_path / "clip.avi"), out, format=format)
    assert len(read_coco_names(out) if format == "coco" else read_sources(out / "detections.jsonl")) == 2
    assert len(list(VideoFile(out / "clip.mp4").read_frames())) == 2


@pytest.mark.parametrize(
    ("format", "draw", "failing_file", "retained_file"),
    [
        ("jsonl", False, "detections.jsonl", "detections.jsonl"),
        ("jsonl", True, "clip.mp4", "detections.jsonl"),
        ("coco", False, "detections.json", "detections.journal.jsonl"),
    ],
)
def test_results_survive_a_full_disk(tmp_path, out, format, draw, failing_file, retained_file):
    video = create_video(tmp_path / "clip.avi", 100)
    code = f"""
import kerbsight, resource, sys
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
kerbsight.detect(sys.argv[1], sys.argv[2], out=sys.argv[3], format={format!r}, draw={draw}, **{OPTIONS})"""
    assert f"{failing_file}: cannot be written" in run_python(code, video, MODEL, out).stderr.splitlines()[-1]
    assert 5 < len(read_sources(out / retained_file)) < 100
    assert run_detect(video, out, format=format, draw=draw)["frames"] == 100


def test_results_of_a_killed_process_can_be_appended_to(images, out):
    code = f"""
import kerbsight, os, sys
from kerbsight.inference import annotated_writer
annotated_writer.draw_detections = lambda *arguments: os._exit(1)
kerbsight.detect(sys.argv[1], sys.argv[2], out=sys.argv[3], **{OPTIONS})"""
    run_python(code, images, MODEL, out)
    run_detect(images / "c.jpg", out)
    assert read_sources(out / "detections.jsonl") == ["a.jpg", "c.jpg"]


def test_a_repeated_source_replaces_only_its_results(images, out):
    for name in ("a.jpg", "b.png", "a.jpg"):
        run_detect(images / name, out)
        run_detect(images / name, out, format="coco")
    assert read_sources(out / "detections.jsonl") == ["b.png", "a.jpg"]
    assert read_coco_names(out) == ["a.jpg", "b.png"]
    assert len(json.loads((out / "detections.json").read_text())["annotations"]) == 10


@pytest.mark.parametrize("format", ["jsonl", "coco", "kitti", "yolo"])
def test_a_name_conflict_is_rejected_until_the_results_are_deleted(images, out, format):
    other = write_files(images.with_name("other"), {"a.jpg": None})
    run_detect(images, out, format=format, draw=False)
    before = read_all_files(out)
    with pytest.raises(KerbsightError, match="would both be named a"):
        run_detect(other, out, format=format, draw=False)
    assert read_all_files(out) == before
    for path in out.glob("[!.]*"):
        path.unlink()
    assert run_detect(other, out, format=format, draw=False)["ok"]


@pytest.mark.parametrize("format", ["coco", "kitti"])
def test_an_image_named_like_a_video_frame_is_rejected(tmp_path, out, format):
    create_video(write_files(tmp_path / "in", {"clip_000002.jpg": None}) / "clip.avi")
    with pytest.raises(KerbsightError, match="would both be named clip_000002"):
        run_detect(tmp_path / "in", out, format=format)


def test_yolo_classes_are_not_renumbered_under_other_results(images, out):
    run_detect(images, out, format="yolo")
    directory = OutputDirectory(out)
    with directory.lock([]), directory.open_atomic(Path("classes.txt")) as path:
        path.write_text("other\n")
    with pytest.raises(KerbsightError, match="lists other classes"):
        run_detect(images / "a.jpg", out, format="yolo")
    assert run_detect(images, out, format="yolo")["ok"]


def test_a_second_recording_gets_a_new_name(tmp_path, out, monkeypatch):
    video, capture = create_video(tmp_path / "clip.avi", 1), cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda index: capture(str(video)))
    for _ in range(2):
        run_detect(0, out, draw=False, reconnect_timeout=0)
    assert read_sources(out / "detections.jsonl") == ["camera0", "camera0-2"]


def test_a_locked_directory_is_rejected(images, out):
    with OutputDirectory(out).lock([]), pytest.raises(KerbsightError, match="another command is writing"):
        run_detect(images, out)


def test_a_directory_from_version_0_5_is_reused(images, out):
    write_files(out, {"detections.jsonl": '{"source": "old.jpg"}\n', "old.jpg": None})
    states = {path.name: path.stat() for path in out.iterdir()}
    manifest = "".join(f"{name} {state.st_size} {state.st_mtime_ns}\n" for name, state in states.items())
    write_files(out, {OUTPUT_MANIFEST: manifest})
    run_detect(images / "a.jpg", out)
    assert read_sources(out / "detections.jsonl") == ["old.jpg", "a.jpg"]
    with pytest.raises(KerbsightError, match="has boxes drawn"):
        AnnotatedMediaGuard().reject_annotated(out / "old.jpg")


def test_annotated_copies_are_recognized_after_renaming(images, out, tmp_path):
    write_files(images, dict.fromkeys(["d.bmp", "e.webp", "f.tif"]))
    create_video(images / "clip.avi")
    run_detect(images, out)
    for original in images.iterdir():
        AnnotatedMediaGuard().reject_annotated(original)
        annotated = out / original.name.replace(".avi", ".mp4")
        with pytest.raises(KerbsightError, match="has boxes drawn"):
            AnnotatedMediaGuard().reject_annotated(shutil.copyfile(annotated, tmp_path / "renamed"))
        if annotated.suffix != ".mp4":
            assert read_image(annotated).shape == (100, 200, 3)


@pytest.mark.parametrize("name", ["a.jpg", "clip.avi"])
def test_annotated_copies_never_become_training_data(images, out, tmp_path, name):
    create_video(images / "clip.avi")
    run_detect(images / name, out, format="coco")
    with pytest.raises(KerbsightError, match="has boxes drawn"):
        kerbsight.convert(out, to="yolo", out=tmp_path / "rejected")
    run_detect(images / name, images, format="coco", draw=False)
    kerbsight.convert(images, to="yolo", out=tmp_path / "draft")
    assert len(list((tmp_path / "draft").rglob("*.jpg"))) == (1 if name == "a.jpg" else 3)


def test_export_rejects_another_file_format(tmp_path):
    with pytest.raises(KerbsightError, match="export writes only ONNX"):
        kerbsight.export(MODEL.with_suffix(".safetensors"), out=tmp_path / "model.engine")


def test_an_unknown_format_is_rejected_before_any_work(out):
    with pytest.raises(KerbsightError, match="unknown format 'csv'"):
        kerbsight.detect("missing.jpg", "missing.onnx", out=out, format="csv")
    assert not out.exists()


def test_an_onnx_error_keeps_its_cause(tmp_path):
    with pytest.raises(KerbsightError, match=r"model\.onnx .*protobuf parsing failed"):
        kerbsight.load(write_files(tmp_path, {"model.onnx": "broken"}) / "model.onnx")


def test_the_core_count_obeys_the_cpu_quota(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    monkeypatch.setattr(cv2, "getNumberOfCPUs", lambda: 3)
    assert get_available_cpu_count() == 3
