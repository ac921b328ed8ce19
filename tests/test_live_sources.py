"""Cameras, and an MJPEG stream that is served over HTTP on the loopback interface."""

import io
import itertools
import json
import logging
import os
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import av
import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

import kerbsight
from kerbsight import KerbsightError
from kerbsight.cli.main import app
from kerbsight.inference.predictor import Predictor
from kerbsight.inference.sources import list_input_files
from support import read_all_files, write_video
from test_stream import BLACK, METADATA, detect_white_regions

MODEL = Path(__file__).parent / "stored/format-3/model.onnx"
PREDICTOR = Predictor(detect_white_regions, METADATA)
JPEG = cv2.imencode(".jpg", np.pad(BLACK[:32, :32] + 255, [(16, 16), (16, 48), (0, 0)]))[1].tobytes()
AUTHORIZATION = "Basic U0VDUkVUMTpTRUNSRVQyQA=="
"""SECRET1:SECRET2@"""


def create_part(jpeg):
    return b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)


class StreamHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.headers["Authorization"] != AUTHORIZATION or self.path != "/SECRET3?token=SECRET4":
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.end_headers()
            return
        self.send_response(200)
        if server.file_content:
            self.send_header("Content-Length", str(len(server.file_content)))
            self.end_headers()
            self.wfile.write(server.file_content)
            return
        self.send_header("Content-Type", server.content_type)
        self.end_headers()
        with suppress(ConnectionError):
            while not server.stop_event.wait(0.005):
                if server.sent_count == server.max_frame_count:
                    if server.stalls:
                        continue
                    break
                self.wfile.write(next(server.parts))
                server.sent_count += 1
        server.disconnect_event.set()

    def log_message(self, *arguments):
        pass


class StreamServer(ThreadingHTTPServer):
    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), StreamHandler)
        self.stop_event, self.disconnect_event = threading.Event(), threading.Event()
        self.sent_count, self.max_frame_count, self.stalls, self.file_content = 0, None, False, None
        self.content_type = "multipart/x-mixed-replace;boundary=frame"
        self.parts = itertools.repeat(create_part(JPEG))
        self.url = f"http://SECRET1:SECRET2%40@127.0.0.1:{self.server_port}/SECRET3?token=SECRET4"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.stop_event.set()
        self.shutdown()
        self.server_close()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("kerbsight.inference.live_sources.RECONNECT_INTERVAL_SECONDS", 0.02)
    with closing(StreamServer()) as server:
        yield server


def wait_until(predicate):
    deadline = time.monotonic() + 20
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_restarted_stream_continues_with_new_track_ids(server, caplog):
    with closing(PREDICTOR.stream(server.url, track=True)) as stream:
        first = next(stream)
        server.close()
        wait_until(lambda: "disconnected" in caplog.text)
        with closing(StreamServer(server.server_port)):
            wait_until(lambda: "reconnected" in caplog.text)
            *_, last = itertools.islice(stream, 3)
    assert (first.detections.track_ids.tolist(), last.detections.track_ids.tolist()) == ([1], [2])
    assert first.frame < last.frame and first.seconds < last.seconds
    assert first.source == last.source == f"http-127-0-0-1-{server.server_port}"


def test_a_slow_caller_gets_the_newest_frame(server, caplog):
    server.max_frame_count = 100
    stream = PREDICTOR.stream(server.url, reconnect_timeout=0)
    first = next(stream)
    wait_until(lambda: "disconnected" in caplog.text)
    assert first.frame == 99 or next(stream).frame == 99
    with pytest.raises(KerbsightError, match="`reconnect_timeout` of 0 s expired"):
        next(stream)


def test_a_stalled_stream_is_disconnected(server, monkeypatch):
    monkeypatch.setattr("kerbsight.utils.live_capture.READ_TIMEOUT_SECONDS", 0.2)
    server.max_frame_count, server.stalls = 20, True
    with pytest.raises(KerbsightError, match="timed out"):
        list(PREDICTOR.stream(server.url, reconnect_timeout=0))


def test_a_corrupt_frame_is_skipped(server):
    server.parts = itertools.cycle([create_part(JPEG), create_part(JPEG[:100] + JPEG[-2:])])
    results = list(itertools.islice(PREDICTOR.stream(server.url), 10))
    assert {(result.frame % 2, len(result.detections)) for result in results} == {(0, 1)}


def test_a_stream_with_inter_frame_compression_is_decoded(server):
    with av.open(content := io.BytesIO(), "w", format="mpegts") as container:
        stream = container.add_stream("mpeg2video", 25, width=64, height=64)
        for index in range(30):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(BLACK + 8 * index, format="bgr24")))
        container.mux(stream.encode())
    server.content_type, server.parts, server.max_frame_count = "video/mp2t", iter([content.getvalue()]), 1
    results = []
    with pytest.raises(KerbsightError, match="expired"):
        results.extend(PREDICTOR.stream(server.url, reconnect_timeout=0))
    last = results[-1]
    assert last.frame > 20 and last.image.mean() == pytest.approx(8 * last.frame, abs=4)


def test_a_stream_is_scaled_and_released(server):
    with closing(PREDICTOR.stream(server.url, resolution="48x32")) as stream:
        assert next(stream).image.shape == (32, 48, 3)
    assert server.disconnect_event.wait(20)


def test_credentials_reach_no_log_or_file(server, tmp_path, caplog, capfd):
    server.max_frame_count = 60
    caplog.set_level(logging.DEBUG)
    av.logging.set_level(av.logging.TRACE)
    try:
        result = kerbsight.detect(server.url, MODEL, out=tmp_path, threads=1, reconnect_timeout=0.1)
    finally:
        av.logging.set_level(None)
    assert result["frames"] and not result["ok"]
    assert result["errors"][0]["file"] == f"http://127.0.0.1:{server.server_port}"
    text = repr((result, read_all_files(tmp_path), caplog.text, capfd.readouterr()))
    assert "SECRET" not in text and AUTHORIZATION not in text


def test_a_recording_keeps_the_timing_of_its_frames(server, tmp_path):
    server.max_frame_count = 80
    kerbsight.detect(server.url, MODEL, out=tmp_path, threads=1, reconnect_timeout=0)
    seconds = [
        json.loads(line)["seconds"] for line in (tmp_path / "detections.jsonl").read_text().splitlines()
    ]
    with av.open(next(tmp_path.glob("*.mp4"))) as container:
        actual = [frame.time for frame in container.decode()]
    assert actual == pytest.approx(np.subtract(seconds, seconds[0]), abs=0.01)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("SECRET2", "SECRET5", "401 Unauthorized"),
        ("SECRET2", "1/SECRET2", "percent-encode"),
        ("SECRET2", "SECRET2#", "percent-encode"),
        ("SECRET2", "[SECRET2", "percent-encode"),
        ("http://", "htp://", "valid URL"),
        ("http://", "http:/", "valid URL"),
        ("http://", "", "valid URL"),
    ],
)
def test_an_invalid_url_fails_without_its_credentials(server, tmp_path, old, new, message):
    url = server.url.replace(old, new)
    with pytest.raises(KerbsightError, match=message) as error:
        kerbsight.detect(url, MODEL, out=tmp_path / "output", threads=1)
    assert "SECRET" not in "".join(traceback.format_exception(error.value)) + repr(error.value.__context__)
    assert not (tmp_path / "output").exists()
    with pytest.raises(KerbsightError, match=r"^expected a file or directory, got a URL$"):
        list_input_files(Path(url))


def test_a_file_over_http_is_rejected(server, tmp_path):
    server.file_content = write_video(tmp_path / "clip.avi", [BLACK] * 3).read_bytes()
    with pytest.raises(KerbsightError, match="not a live stream"):
        next(PREDICTOR.stream(server.url))


def test_results_stream_to_stdout_until_the_pipe_closes(server, tmp_path):
    command = [
        sys.executable,
        "-m",
        "kerbsight",
        "detect",
        server.url,
        "--model",
        MODEL,
        "--out=-",
        "--track",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first, second = (json.loads(process.stdout.readline()) for _ in range(2))
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)
    assert first["frame"] < second["frame"] and first["width"] == 96
    assert not any(tmp_path.iterdir())


def test_the_summary_stays_out_of_the_streamed_results(tmp_path):
    video = write_video(tmp_path / "clip.avi", [BLACK] * 3)
    arguments = ["detect", str(video), f"--model={MODEL}", "--out=-", "--json"]
    result = CliRunner().invoke(app, arguments)
    assert [json.loads(line)["frame"] for line in result.stdout.splitlines()] == [0, 1, 2]
    assert json.loads(result.stderr)["frames"] == 3
    assert "--format must be jsonl" in CliRunner().invoke(app, [*arguments, "--format=coco"]).stderr


@pytest.mark.skipif(os.name != "posix", reason="needs a character device")
def test_a_device_path_is_opened_with_the_resolution(monkeypatch):
    open_camera = Mock()
    open_camera.return_value.read.side_effect = lambda: time.sleep(0.005) or (True, BLACK)
    monkeypatch.setattr(cv2, "VideoCapture", open_camera)
    assert next(PREDICTOR.stream(os.devnull, resolution="64x64")).source == "null"
    open_camera.assert_called_once_with(os.devnull, cv2.CAP_V4L2)
    open_camera.return_value.set.assert_any_call(cv2.CAP_PROP_FRAME_WIDTH, 64)
    with pytest.raises(KerbsightError, match="it selected 64x64"):
        next(PREDICTOR.stream(os.devnull, resolution="128x64"))


@pytest.mark.parametrize(
    "options",
    [{"resolution": "720p"}, {"resolution": "0x9"}, {"resolution": "9x9"}, {"reconnect_timeout": -1}],
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(KerbsightError, match=f"`{next(iter(options))}`"):
        next(PREDICTOR.stream([BLACK], **options))
