"""`fetch`, against a loopback HTTP server in place of the official hosts."""

import hashlib
import io
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import kerbsight
from kerbsight import KerbsightError
from kerbsight.data.download import DATASET_SOURCES
from kerbsight.data.formats.registry import load_dataset


class RangeRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.files[self.path[1:]]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.range_starts.append(start)
        self.send_response(416 if start == len(content) else 206 if start else 200)
        self.send_header("Content-Length", len(content) - start)
        self.end_headers()
        self.wfile.write(content[start : self.server.truncation_offsets.pop(self.path[1:], None)])


@pytest.fixture
def serve_archives(monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), RangeRequestHandler)
    server.range_starts, server.truncation_offsets, server.url = (
        [],
        {},
        f"http://127.0.0.1:{server.server_port}",
    )
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish_archives(name, *contents):
        pairs = list(zip(DATASET_SOURCES[name].archives, contents, strict=True))
        server.files = {archive.name: content for archive, content in pairs}
        archives = [
            archive._replace(checksum=f"md5:{hashlib.md5(content).hexdigest()}") for archive, content in pairs
        ]
        monkeypatch.setitem(DATASET_SOURCES, name, DATASET_SOURCES[name]._replace(archives=archives))
        return server

    yield publish_archives
    server.shutdown()
    server.server_close()


def create_zip(root, pattern, extra_member=None):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in root.glob(pattern):
            archive.write(path, path.relative_to(root))
        if extra_member:
            archive.writestr(extra_member, "text")
    return buffer.getvalue()


def create_kitti_archives(synthetic_dataset, extra_member="readme.txt"):
    return (
        create_zip(synthetic_dataset, "*/label_2/*"),
        create_zip(synthetic_dataset, "mapping/*", extra_member),
        create_zip(synthetic_dataset, "*/image_2/*"),
    )


def test_interrupted_kitti_download_resumes_to_a_complete_dataset(
    serve_archives, synthetic_dataset, tmp_path
):
    server = serve_archives("kitti", *create_kitti_archives(synthetic_dataset))
    server.truncation_offsets["data_object_image_2.zip"] = 5000
    with pytest.raises(KerbsightError, match="retry to resume"):
        kerbsight.fetch("kitti", out=tmp_path / "kitti", mirror=server.url)
    kerbsight.fetch("kitti", out=tmp_path / "kitti", mirror=server.url)
    assert server.range_starts[-1] == 5000
    assert [path.name for path in tmp_path.iterdir()] == ["kitti"]
    train, val = (load_dataset(tmp_path / "kitti").get_split(name) for name in ("train", "val"))
    assert len(train) + len(val) == 30
    assert val and {sample.sequence_id for sample in train}.isdisjoint(sample.sequence_id for sample in val)


def test_checksum_mismatch_leaves_no_output(serve_archives, synthetic_dataset, tmp_path):
    server = serve_archives("kitti", *create_kitti_archives(synthetic_dataset))
    server.files["data_object_image_2.zip"] += b"!"
    with pytest.raises(KerbsightError, match="checksum"):
        kerbsight.fetch("kitti", out=tmp_path / "kitti", mirror=server.url)
    assert not (tmp_path / "kitti").exists()


@pytest.mark.parametrize("name", ["mapping/../../escaped", "mapping\\..\\..\\escaped", "{}/mapping/escaped"])
def test_member_path_outside_the_output_directory_is_rejected(
    serve_archives, synthetic_dataset, tmp_path, name
):
    server = serve_archives("kitti", *create_kitti_archives(synthetic_dataset, name.format(tmp_path)))
    with pytest.raises(KerbsightError, match="outside the output directory"):
        kerbsight.fetch("kitti", out=tmp_path / "deep/kitti", mirror=server.url)
    assert not list(tmp_path.rglob("escaped"))


def test_voc_archives_are_merged_without_symlinks(serve_archives, synthetic_dataset, tmp_path):
    source = tmp_path / "source"
    kerbsight.convert(synthetic_dataset, "voc", out=source)
    (source / "JPEGImages/link.jpg").symlink_to(source / "JPEGImages/000000.jpg")

    def create_tar(year, *directories):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for directory in directories:
                archive.add(source / directory, f"VOCdevkit/VOC{year}/{directory}")
        return buffer.getvalue()

    subdirectories = ("Annotations", "JPEGImages", "ImageSets")
    server = serve_archives(
        "voc",
        create_tar(2007, *subdirectories[:2]),
        create_tar(2007, subdirectories[2]),
        create_tar(2012, *subdirectories),
    )
    shutil.rmtree(source)
    kerbsight.fetch("voc", out=tmp_path / "voc", mirror=server.url)
    assert len(load_dataset(tmp_path / "voc").get_split("train")) == 48
    assert not list(tmp_path.rglob("link.jpg"))
