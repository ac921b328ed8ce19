"""The age of a frame when `detect URL --track --out -` prints its boxes, and memory over many frames.

python benchmarks/live.py [--model kerb-n] [--age-frames 300] [--memory-frames 100000]

The stream is MJPEG over HTTP on the loopback interface. Age runs from sending a frame to reading its line.
"""

import argparse
import itertools
import json
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import psutil
from measure import KERBSIGHT_COMMAND

from kerbsight.data.synthetic import render_street_scene

WARMUP_FRAME_COUNT = 30
MEMORY_SAMPLE_COUNT = 10


def stream_results(
    size: tuple[int, int], frame_rate: float, count: int, *options: str
) -> Iterator[tuple[dict, float, psutil.Process]]:
    """Yield `count` records of `detect`, each with its age in seconds and the process."""
    scene, send_times, parts = render_street_scene(*size), [], []
    for shift in range(0, size[0], size[0] // 64):  # objects move, so that tracks start and end
        jpeg = cv2.imencode(".jpg", np.roll(scene, shift, axis=1))[1].tobytes()
        parts.append(
            b"--f\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)
        )

    class StreamHandler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self.send_response_only(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=f")
            self.end_headers()
            start_time = time.monotonic()
            with suppress(ConnectionError):
                for index, part in enumerate(itertools.cycle(parts)):
                    time.sleep(max(0, start_time + index / frame_rate - time.monotonic()))
                    send_times.append(time.monotonic())
                    self.wfile.write(part)

    with ThreadingHTTPServer(("127.0.0.1", 0), StreamHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        command = [*KERBSIGHT_COMMAND, "detect", url, "--track", "--out=-", "--reconnect-timeout=0", *options]
        with psutil.Popen(
            command, stdout=subprocess.PIPE, env=os.environ | {"no_proxy": "127.0.0.1"}
        ) as process:
            for record in map(json.loads, itertools.islice(process.stdout, WARMUP_FRAME_COUNT + count)):
                yield record, time.monotonic() - send_times[record["frame"]], process
        server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="kerb-n")
    parser.add_argument("--age-frames", type=int, default=300)
    parser.add_argument("--memory-frames", type=int, default=100_000)
    arguments = parser.parse_args()
    model_option = f"--model={arguments.model}"
    for frame_rate in (10, 30, 240):
        results = list(stream_results((1280, 720), frame_rate, arguments.age_frames, model_option))
        records, ages, _ = zip(*results[WARMUP_FRAME_COUNT:], strict=True)
        median, p99 = 1000 * np.percentile(ages, [50, 99])
        dropped = 1 - len(records) / (records[-1]["frame"] - records[0]["frame"] + 1)
        print(f"1280x720 at {frame_rate} fps: age {median:.1f} ms (p99 {p99:.1f}), {dropped:.0%} dropped")
    options = (model_option, "--imgsz=64", "--conf=0.15", "--threads=1")
    max_track_id = 0
    for index, (record, _, process) in enumerate(
        stream_results((128, 64), 500, arguments.memory_frames, *options), 1 - WARMUP_FRAME_COUNT
    ):
        max_track_id = max([max_track_id, *(item["track_id"] for item in record["detections"])])
        if index >= 0 and index % (arguments.memory_frames // MEMORY_SAMPLE_COUNT) == 0:
            print(
                f"{index} frames, {max_track_id} tracks: {process.memory_info().rss / 1e6:.1f} MB", flush=True
            )


if __name__ == "__main__":
    main()
