"""Detection latency compared with Ultralytics' YOLO26n in the same runtime and precision, on every core."""

import argparse
import itertools
import json
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import cv2
from measure import KERBSIGHT_COMMAND, convert_kitti_to_yolo, get_data_path, measure_command, run_peer

from kerbsight.utils.image_io import read_image

PEER_FORMATS = {"onnxruntime": "onnx", "openvino": "openvino"}
LATENCY_TARGETS = {"640x192": 2, "1248x384": 7}
"""The target ratio of frame rates, by the peer's input size."""
PROCESS_TARGET = 3.5


def print_comparison(
    title: str,
    measure_kerbsight: Callable[[], float],
    measure_peer: Callable[[], float],
    round_count: int,
    target: float | None,
) -> None:
    """Print each detector's minimum time over the rounds, since the peer's times have a high variance."""
    times = [(measure_kerbsight(), measure_peer()) for _ in range(round_count)]
    kerbsight_time, peer_time = map(min, zip(*times, strict=True))
    ratio = peer_time / kerbsight_time
    verdict = f"{target}, {'met' if ratio >= target else 'MISSED'}" if target else ""
    print(f"| {title} | {kerbsight_time:.2f} | {peer_time:.2f} | {ratio:.2f} | {verdict} |", flush=True)


def write_video(image_directory: Path, video: Path) -> Path:
    size = (1242, 374)
    writer = cv2.VideoWriter(str(video), cv2.VideoWriter.fourcc(*"mp4v"), 10, size)
    for path in sorted(image_directory.iterdir()):
        writer.write(cv2.resize(read_image(path), size))
    writer.release()
    return video


def compare_detectors(
    model: Path, int8: Path, peer: Path, work_directory: Path, backends: list[str], rounds: int, frames: int
) -> None:
    dataset_yaml = convert_kitti_to_yolo(work_directory)
    image_directory = dataset_yaml.parent / "images/val"
    precisions = {
        "FP32": (model, ()),
        "INT8": (int8, ("int8=true", f"data={dataset_yaml}", "fraction=0.1")),
    }

    @cache
    def export_peer(backend: str, precision: str, size: str) -> Path:
        directory = work_directory / f"{backend}-{precision}-{size}"
        directory.mkdir(exist_ok=True)
        options = (f"format={PEER_FORMATS[backend]}", *precisions[precision][1])
        return directory / run_peer(peer, directory, "export", dataset_yaml, size, *options)

    def compare_latency(backend: str, precision: str, size: str) -> None:
        peer_file = export_peer(backend, precision, size)
        bench_options = ("--backend", backend, "--source", image_directory, "--frames", frames, "--json")
        bench_command = (*KERBSIGHT_COMMAND, "bench", precisions[precision][0], *bench_options)
        print_comparison(
            f"End-to-end latency, {backend}, {precision}, YOLO26n at {size}, ms",
            lambda: json.loads(measure_command(*bench_command).output)["milliseconds"]["p50"],
            lambda: run_peer(peer, work_directory, "latency", peer_file, size, image_directory, frames),
            rounds,
            LATENCY_TARGETS[size],
        )

    def compare_process(title: str, source: Path, round_count: int, target: float | None = None) -> None:
        peer_file = export_peer("onnxruntime", "FP32", "640x192")
        detect = (*KERBSIGHT_COMMAND, "detect", source, "--model", model, "--no-draw")
        predict = (f"model={peer_file}", f"source={source}", "imgsz=192,640", "save=False", "verbose=False")
        peer_command = (peer / "bin/yolo", "detect", "predict", *predict)
        print_comparison(
            f"{title}, whole process, s",
            lambda: measure_command(*detect, working_directory=work_directory).seconds,
            lambda: measure_command(*peer_command, working_directory=work_directory).seconds,
            round_count,
            target,
        )

    print("| Measure | kerbsight | YOLO26n | Ratio | Target |\n|---|---|---|---|---|")
    for case in itertools.product(backends, precisions, LATENCY_TARGETS):
        compare_latency(*case)
    compare_process("One image", min(image_directory.iterdir()), rounds)
    compare_process("A directory of the validation images", image_directory, 1, PROCESS_TARGET)
    compare_process(
        "A video of the validation images",
        write_video(image_directory, work_directory / "val.mp4"),
        1,
        PROCESS_TARGET,
    )
    compare_process("highway.mp4", get_data_path("video/highway.mp4"), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, description in [
        ("model", "an ONNX file"),
        ("int8", "the same model in INT8"),
        ("peer", "a virtual environment with ultralytics, onnx, onnxruntime, onnxslim, openvino and nncf"),
        ("work_directory", "a directory for converted data and results"),
    ]:
        parser.add_argument(name, type=lambda text: Path(text).absolute(), help=description)
    parser.add_argument("--backends", nargs="+", choices=PEER_FORMATS, default=list(PEER_FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=200, help="the number of timed iterations per round")
    os.environ.pop("GOMP_SPINCOUNT", None)  # importing kerbsight sets it, and the peer would inherit it
    compare_detectors(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
