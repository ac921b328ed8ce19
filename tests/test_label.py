import json
import shutil
import sys

import av
import cv2
import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore
from typer.testing import CliRunner

import kerbsight
from kerbsight import KerbsightError
from kerbsight.cli.main import app
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.frame_names import parse_frame_name
from kerbsight.data.prelabel_manifest import describe_unedited_labels, read_manifest
from kerbsight.inference.sources import open_source
from kerbsight.labeling import prelabeler
from kerbsight.structures.detections import Detections
from kerbsight.utils.image_io import read_image, write_image
from kerbsight.utils.video_io import VideoFile
from support import read_all_files, write_video

BOX = [10.25, 8, 40, 30.5]


class FakeModel:
    """Detects a car in every image. The red value of the first pixel selects other results."""

    RARE, UNCERTAIN = 100, 200
    classes, thresholds = ("car", "person"), np.array([0.5, 0.5])

    def __init__(self):
        self.call_count, self.max_call_count = 0, np.inf

    def with_settings(self, **settings):
        return self

    def create_parallel_predictor(self, image_count):
        return self, 0

    def __call__(self, pixels):
        if self.call_count == self.max_call_count:
            raise KeyboardInterrupt
        self.call_count += 1
        is_rare, is_uncertain = (pixels[0, 0].tolist() == [0, 0, red] for red in (self.RARE, self.UNCERTAIN))
        score, label = 0.51 if is_uncertain else 0.9, int(is_rare)
        return Detections(np.float32([BOX]), np.float32([score]), np.array([label]), self.classes)


def make_scene(seed, marker=None):
    pixels = cv2.resize(np.random.default_rng(seed).integers(0, 256, (6, 12, 3), dtype=np.uint8), (96, 48))
    if marker:
        pixels[0, 0] = 0, 0, marker
    return pixels


def write_images(directory, images):
    directory.mkdir()
    for index, image in enumerate(images):
        write_image(directory / f"{index}.png", image)
    return directory


def write_h264(path, frame_count, keyframe_interval):
    with av.open(path, "w", container_options={"movflags": "faststart"}) as container:
        options = {"x264-params": f"keyint={keyframe_interval}:scenecut=0:threads=1", "preset": "veryfast"}
        stream = container.add_stream("libx264", 10, options=options, width=96, height=48)
        for seed in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(make_scene(seed), format="bgr24")))
        container.mux(stream.encode())
    return path


def write_bag(path, encoding="rgb8"):
    """Write scenes 0 to 2, one a second, to /raw, and scene 0 to /compressed."""
    is_ros1 = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.LATEST)
    types, serialize = store.types, store.serialize_ros1 if is_ros1 else store.serialize_cdr
    header = types["std_msgs/msg/Header"](*[0] * is_ros1, types["builtin_interfaces/msg/Time"](0, 0), "")
    image_type, compressed_type = types["sensor_msgs/msg/Image"], types["sensor_msgs/msg/CompressedImage"]
    topics = {
        "/raw": [
            image_type(header, 48, 96, encoding, 0, 288, make_scene(seed)[..., ::-1].flatten())
            for seed in range(3)
        ],
        "/compressed": [compressed_type(header, "png", cv2.imencode(".png", make_scene(0))[1])],
    }
    plugin = rosbag2.StoragePlugin.MCAP if path.name == "mcap" else rosbag2.StoragePlugin.SQLITE3
    with (
        rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=9, storage_plugin=plugin) as writer
    ):
        for topic, messages in topics.items():
            connection = writer.add_connection(topic, messages[0].__msgtype__, typestore=store)
            for index, message in enumerate(messages):
                writer.write(connection, (50 + index) * 10**9, serialize(message, message.__msgtype__))
    return path


def list_sources(batch):
    return sorted(frame.source.rpartition("/")[2] for frame in read_manifest(batch).frames.values())


@pytest.fixture
def model(monkeypatch):
    fake = FakeModel()
    monkeypatch.setattr(prelabeler, "load", lambda *arguments, **options: fake)
    return fake


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Two videos of the same name, each with four candidate frames. Read-only."""
    root = tmp_path_factory.mktemp("recordings")
    for day in range(2):
        (root / f"day{day}").mkdir()
        write_video(root / f"day{day}/front cam.avi", [make_scene(20 * day + seed) for seed in range(20)])
    return root


@pytest.fixture
def batch(tmp_path):
    return tmp_path / "batch"


@pytest.mark.parametrize("to", ["cvat", "coco", "yolo"])
def test_batch_reads_back_with_sequence_ids(model, recordings, batch, to):
    result = kerbsight.label(recordings, count=6, to=to, out=batch)
    samples = load_dataset(batch).samples
    assert result.keys() == kerbsight.LabelResult.__annotations__.keys()
    assert result["frames"] == len(samples) == 6
    assert len({sample.sequence_id for sample in samples} - {None}) == 2
    assert all(np.allclose(sample.boxes, [BOX], atol=0.01) for sample in samples)
    assert "6 of the 6" in describe_unedited_labels(samples)[0]
    assert read_image(batch / "contact-sheet.jpg").any()
    assert list(batch.parent.iterdir()) == [batch]


def test_label_studio_export_reads_back_with_sequence_ids(model, recordings, batch):
    kerbsight.label(recordings, to="label-studio", out=batch)
    tasks = json.loads((batch / "tasks.json").read_text())
    export = [{"annotations": task["predictions"], **task} for task in tasks]
    (batch / "export.json").write_text(json.dumps(export))
    samples = load_dataset(batch).samples
    assert len({sample.sequence_id for sample in samples} - {None}) == 2
    assert "8 of the 8" in describe_unedited_labels(samples)[0]


@pytest.mark.parametrize("name", ["{}.jpg", "0a1b2c3d-{}.jpg", "{}_jpg.rf.0123.jpg"])
def test_origin_survives_renaming_by_a_tool(name):
    assert parse_frame_name(name.format("cam_1-0123abcd-t000001500ms")) == ("cam_1-0123abcd", 1500)


def test_eval_counts_only_unedited_images(model, recordings, batch):
    kerbsight.label(recordings, count=4, out=batch)
    text = (batch / "annotations.xml").read_text()
    text = text.replace('xtl="10.25"', 'xtl="12"', 1).replace('30.5" label="car"', '30.5" label="person"', 2)
    (batch / "annotations.xml").write_text(text)
    notes = kerbsight.evaluate(batch, "kerb-n", split="all", threads=1)["notes"]
    assert any("2 of the 4 scored images are identical" in note for note in notes)


def test_near_duplicates_are_not_selected(model, tmp_path, batch):
    scene = make_scene(0) // 2
    source = write_images(tmp_path / "images", [scene, scene + 30, scene + 1, make_scene(1)])
    result = kerbsight.label(source, count=4, out=batch)
    assert result["frames"] == 2 and "3.png" in list_sources(batch)
    assert "Fewer frames than `count`" in result["notes"][0]


@pytest.mark.parametrize("marker", [FakeModel.RARE, FakeModel.UNCERTAIN])
def test_rare_or_uncertain_frame_is_preferred(model, tmp_path, batch, marker):
    images = [make_scene(seed, marker if seed == 5 else None) for seed in range(9)]
    kerbsight.label(write_images(tmp_path / "images", images), count=3, out=batch)
    assert "5.png" in list_sources(batch)


def test_a_common_scene_is_preferred_to_outliers(model, tmp_path, batch):
    variants = [cv2.addWeighted(make_scene(0), 0.7, make_scene(seed), 0.3, 0) for seed in range(10, 16)]
    source = write_images(tmp_path / "images", [*map(make_scene, range(1, 4)), *variants])
    kerbsight.label(source, count=1, out=batch)
    assert set(list_sources(batch)) <= {f"{index}.png" for index in range(3, 9)}


def test_excluded_frames_are_not_selected_again(model, recordings, tmp_path, batch):
    kerbsight.label(recordings, count=5, out=batch)
    assert kerbsight.label(recordings, exclude=batch, out=tmp_path / "second")["frames"] == 3
    with pytest.raises(KerbsightError, match="near-duplicate of an image in `exclude`"):
        kerbsight.label(recordings, exclude=[batch, tmp_path / "second"], out=tmp_path / "third")


def test_earlier_batch_within_the_source_is_not_an_input(model, recordings, tmp_path):
    source = shutil.copytree(recordings, tmp_path / "source")
    kerbsight.label(source, out=source / "first")
    assert kerbsight.label(source, out=source / "second")["candidates"] == 8


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ("Automobile,Cone", {"Automobile": 2, "Cone": 0}),
        ("car=Vehicle", {"person": 0, "Vehicle": 2}),
        ("car=ignore", {"person": 0}),
    ],
)
def test_classes_map_the_model_names(model, recordings, batch, classes, expected):
    assert kerbsight.label(recordings, count=2, classes=classes, out=batch)["classes"] == expected


def test_pool_size_is_bounded(model, tmp_path, batch, monkeypatch):
    monkeypatch.setattr("kerbsight.pipelines.label.MIN_POOL_SIZE", 10)
    result = kerbsight.label(write_h264(tmp_path / "long.mp4", 200, 10), count=1, out=batch)
    assert result["ok"] and result["candidates"] == model.call_count == 10


@pytest.mark.parametrize(("max_keyframe_seconds", "is_keyframes_only"), [(2, True), (0.5, False)])
def test_sampled_frames_have_their_true_timestamps(tmp_path, max_keyframe_seconds, is_keyframes_only):
    path = write_h264(tmp_path / "video.mp4", 30, 10)
    expected = {seconds: pixels for _, seconds, pixels in VideoFile(path).read_frames()}
    frames = dict(VideoFile(path).sample_frames(lambda seconds: True, max_keyframe_seconds))
    assert (list(frames) == [0, 1, 2]) == is_keyframes_only
    assert all(np.array_equal(pixels, expected[seconds]) for seconds, pixels in frames.items())


def test_resume_analyzes_only_the_remaining_frames(model, recordings, tmp_path, batch):
    model.max_call_count = 6
    with pytest.raises(KeyboardInterrupt):
        kerbsight.label(recordings, count=5, out=batch)
    with pytest.raises(KerbsightError, match="`conf` has changed"):
        kerbsight.label(recordings, count=5, conf=0.2, out=batch, resume=True)
    model.max_call_count = np.inf
    kerbsight.label(recordings, count=5, out=batch, resume=True)
    assert model.call_count == 8
    kerbsight.label(recordings, count=5, out=tmp_path / "uninterrupted")
    assert read_manifest(batch) == read_manifest(tmp_path / "uninterrupted")


def test_command_names_and_skips_damaged_files(recordings, tmp_path, batch):
    source = shutil.copytree(recordings, tmp_path / "source")
    for name in ("invalid.mp4", "invalid.jpg", "invalid.bag", "invalid.db3", "invalid.mcap"):
        (source / name).write_text(name)
    content = write_h264(source / "truncated.mp4", 40, 10).read_bytes()
    (source / "truncated.mp4").write_bytes(content[: len(content) // 2])
    process = CliRunner().invoke(app, ["label", str(source), "--threads=1", f"--out={batch}"])
    assert process.exit_code == 1 and "Inputs with errors: 6" in process.stdout
    assert all(path.name in process.stderr for path in source.glob("*.*"))
    assert set(list_sources(batch)) == {"front cam.avi", "truncated.mp4"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "`count` must be at least 1"),
        ({"conf": 2}, "`conf` must be in"),
        ({"to": "cvta"}, "nearest is 'cvat'"),
        ({"exclude": "missing"}, "no such file"),
        ({"classes": "cra=Car"}, "unknown class 'cra'"),
        ({"model": "owner/detector"}, "use hf:owner/detector"),
    ],
)
def test_invalid_argument_writes_nothing(model, recordings, batch, options, message):
    with pytest.raises(KerbsightError, match=message):
        kerbsight.label(recordings, out=batch, **options)
    assert not any(batch.parent.iterdir())


@pytest.mark.parametrize("resume", [False, True])
def test_existing_batch_is_not_overwritten(model, recordings, batch, resume):
    kerbsight.label(recordings, count=1, out=batch)
    files = read_all_files(batch)
    with pytest.raises(KerbsightError, match="will not be overwritten"):
        kerbsight.label(recordings, out=batch, resume=resume)
    assert read_all_files(batch) == files


@pytest.mark.parametrize("name", ["ros1.bag", "sqlite", "mcap"])
def test_bag_yields_pixels_with_timestamps(tmp_path, name):
    path = write_bag(tmp_path / name)
    frames = list(open_source(path))
    assert [frame.seconds for frame in frames] == [0, 1, 2]
    assert all(np.array_equal(frame.pixels, make_scene(frame.index)) for frame in frames)
    (frame,) = open_source(path, topic="/compressed")
    assert np.array_equal(frame.pixels, make_scene(0))


def test_label_reads_a_bag(model, tmp_path, batch):
    assert kerbsight.label(write_bag(tmp_path / "ros1.bag"), out=batch)["frames"] == 3


def test_detect_reads_a_bag(tmp_path, batch):
    assert kerbsight.detect(write_bag(tmp_path / "ros1.bag"), out=batch, threads=1)["frames"] == 3
    assert len(list(VideoFile(batch / "ros1.mp4").read_frames())) == 3


@pytest.mark.parametrize(
    ("topic", "message"), [("/rear", "only /compressed, /raw"), ("/raw", "encoding 32FC1 is not supported")]
)
def test_unusable_topic_is_an_error(tmp_path, topic, message):
    with pytest.raises(KerbsightError, match=message):
        list(open_source(write_bag(tmp_path / "ros1.bag", "32FC1"), topic=topic))


def test_bag_without_rosbags_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rosbags.highlevel", None)
    with pytest.raises(KerbsightError, match=r"install kerbsight\[rosbags\]"):
        list(open_source(write_bag(tmp_path / "ros1.bag")))


def test_hugging_face_detector_loads_only_from_safetensors(recordings, tmp_path, batch):
    transformers = pytest.importorskip("transformers")
    import torch

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.YolosConfig(**sizes, num_detection_tokens=2, id2label={0: "truck"})
    network, directory = transformers.YolosForObjectDetection(config), tmp_path / "model"
    network.save_pretrained(directory)
    transformers.YolosImageProcessor(do_resize=False).save_pretrained(directory)
    result = kerbsight.label(recordings, directory, count=2, conf=0.01, classes="Lorry", out=batch)
    assert result["classes"]["Lorry"] > 0
    (directory / "model.safetensors").unlink()
    torch.save(network.state_dict(), directory / "pytorch_model.bin")
    with pytest.raises(KerbsightError, match="cannot be loaded as a safetensors detector"):
        kerbsight.label(recordings, directory, out=tmp_path / "second")
