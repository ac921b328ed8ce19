"""Oversized input is rejected within a memory limit, and corrupt input raises only KerbsightError."""

import contextlib
import struct
import sys
import tempfile
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerbsight import KerbsightError
from kerbsight.data.formats.registry import load_dataset
from kerbsight.pipelines.options import TrainOptions
from label_files import LAYOUTS, YOLO_ROW, create_voc_xml
from support import run_python, write_files

MEMORY_LIMITED_CHECK = """
import resource, sys
import kerbsight.pipelines.check
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 600 * 2**20,) * 2)
for data in sys.argv[1:]:
    try:
        print(kerbsight.check(data, threads=1)["problems"][0]["message"])
    except kerbsight.KerbsightError as error:
        print(error)
"""
XML_WITH_ENTITIES = (
    '<!DOCTYPE annotation [<!ENTITY a "ha"><!ENTITY b SYSTEM "secret.txt">]>' + create_voc_xml("&a;&b;")
)
YAML_WITH_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


def create_png_header(size):
    def create_chunk(chunk_type, data):
        return (
            struct.pack(">I", len(data))
            + chunk_type
            + data
            + struct.pack(">I", zlib.crc32(chunk_type + data))
        )

    header = create_chunk(b"IHDR", struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + create_chunk(b"IDAT", zlib.compress(bytes(999)))
        + create_chunk(b"IEND", b"")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_AS and /proc")
def test_input_beyond_the_limits_is_rejected(tmp_path):
    cases = [
        ({"a.xml": XML_WITH_ENTITIES}, "entities"),
        ({"a.xml": "<annotation>" + "<a>" * 10**5}, "nested more than 100"),
        ({"c.json": '{"images": ' + "[" * 10**5}, "nested more than 100"),
        ({"a.txt": YOLO_ROW, "d.yaml": "names: " + "[" * 500}, "nested more than 100"),
        ({"a.txt": YOLO_ROW, "d.yaml": YAML_WITH_ALIASES + "names: *a12"}, "aliases"),
        ({"a.txt": YOLO_ROW * 10_001}, "10,000 boxes"),
        ({"a.txt": YOLO_ROW}, "limit of 10 MB"),
        ({"c.json": '{"images": ['}, "limit of 2,000 MB"),
        ({"a.txt": YOLO_ROW}, "80 million pixels"),
        ({"a.txt": YOLO_ROW}, "80 million pixels"),
    ]
    directories = [
        write_files(tmp_path / str(index), {"a.jpg": None} | files) for index, (files, _) in enumerate(cases)
    ]
    for path in (directories[6] / "a.txt", directories[7] / "c.json"):
        with path.open("ab") as file:
            file.truncate(3 * 10**9)
    (directories[8] / "a.jpg").write_bytes(create_png_header(9000))
    (directories[9] / "a.jpg").write_bytes(create_png_header(60000))
    process = run_python(MEMORY_LIMITED_CHECK, *directories)
    assert process.returncode == 0, process.stderr
    for line, (_, cause) in zip(process.stdout.splitlines(), cases, strict=True):
        assert cause in line


def test_symlink_cycle_is_not_followed(tmp_path):
    data = write_files(tmp_path / "data", {"a.jpg": None, "a.txt": YOLO_ROW})
    (data / "loop").symlink_to(tmp_path)
    assert len(load_dataset(data).samples) == 1


def corrupt_text(text, data):
    start = data.draw(st.integers(0, len(text)))
    patch = data.draw(
        st.sampled_from(["", "-", "0", "1e999", "nan", "null", "[]", "{}", '"', "<", "\n", "\0", "²"])
    )
    return text[:start] + patch + text[start + data.draw(st.integers(0, 6)) :]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_corrupt_labels_yield_valid_boxes_or_kerbsight_error(layout):
    files, box_counts = LAYOUTS[layout], []

    @given(data=st.data())
    def check_corrupt_labels(data):
        name = data.draw(st.sampled_from([name for name, text in files.items() if text]))
        with tempfile.TemporaryDirectory() as directory, contextlib.suppress(KerbsightError):
            write_files(Path(directory), files | {name: corrupt_text(files[name], data)})
            for sample in load_dataset(directory).samples:
                assert (sample.boxes[:, :2] >= 0).all() and (sample.boxes[:, 2:] <= (200, 100)).all()
                assert (sample.boxes[:, :2] < sample.boxes[:, 2:]).all()
                box_counts.append(len(sample.boxes))

    check_corrupt_labels()
    assert sum(box_counts) > 0, "every input was rejected"


def test_corrupt_config_yields_valid_settings_or_kerbsight_error():
    text = "model: gyolo-n\ntrain:\n  lr: 0.01\n  time: 10m\ndata:\n  merge: {Van: Car}\n"
    learning_rates = []

    @given(data=st.data())
    def check_corrupt_settings(data):
        with tempfile.TemporaryDirectory() as directory, contextlib.suppress(KerbsightError):
            config = write_files(Path(directory), {"s.yaml": corrupt_text(text, data)}) / "s.yaml"
            learning_rates.append(TrainOptions(config=config).resolve_settings().train.lr)
            assert learning_rates[-1] > 0

    check_corrupt_settings()
    assert 0.01 in learning_rates, "every input was rejected"
