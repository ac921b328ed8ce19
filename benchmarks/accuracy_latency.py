"""Plot mAP on KITTI against latency, for the given models and YOLO26n, in ONNX Runtime on every core."""

import argparse
import os
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from measure import convert_kitti_to_yolo, get_data_path, run_peer

import kerbsight
from kerbsight.reporting.charts import CHART_STYLE

PEER_SIZE = "640x192"
ROUND_COUNT, FRAME_COUNT = 3, 60


def measure_latencies(models: list[str], peer: Path, work_directory: Path) -> list[float]:
    """Return the lowest median milliseconds of each model and then the peer, over interleaved rounds."""
    dataset_yaml = convert_kitti_to_yolo(work_directory)
    images = dataset_yaml.parent / "images/val"
    peer_file = run_peer(peer, work_directory, "export", dataset_yaml, PEER_SIZE, "format=onnx")
    rounds = [
        [kerbsight.bench(model, source=images, frames=FRAME_COUNT)["milliseconds"]["p50"] for model in models]
        + [run_peer(peer, work_directory, "latency", peer_file, PEER_SIZE, images, FRAME_COUNT)]
        for _ in range(ROUND_COUNT)
    ]
    return list(map(min, zip(*rounds, strict=True)))


@rc_context(CHART_STYLE)
def plot_points(points: list[tuple[str, float, float]], path: Path) -> None:
    """Write (label, milliseconds, mAP) `points` to `path`."""
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for label, milliseconds, score in points:
        axes.plot(milliseconds, score, "o", markersize=8)
        axes.annotate(label, (milliseconds, score), (8, 0), textcoords="offset points", va="center")
    axes.set(xlabel="Latency, ms", ylabel="mAP on KITTI", xlim=(0, 1.35 * max(point[1] for point in points)))
    axes.margins(y=0.1)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a directory for converted data and the plot")
    parser.add_argument("peer", type=Path, help="a virtual environment with ultralytics")
    parser.add_argument("peer_map", type=float, help="from training.py")
    parser.add_argument("models", nargs="+", metavar="LABEL=MODEL")
    arguments = parser.parse_args()
    os.environ.pop("GOMP_SPINCOUNT", None)  # importing kerbsight sets it, and the peer would inherit it
    labels, models = zip(*(argument.split("=", 1) for argument in arguments.models), strict=True)
    latencies = measure_latencies(list(models), arguments.peer.absolute(), arguments.work.absolute())
    scores = [kerbsight.eval(get_data_path("kitti"), model)["map"] for model in models]
    points = list(
        zip([*labels, "YOLO26n, 10 minutes"], latencies, [*scores, arguments.peer_map], strict=True)
    )
    print("| Model | Latency, ms | mAP |\n|---|---|---|")
    for point in points:
        print("| {} | {:.1f} | {:.1f} |".format(*point))
    plot_points(points, arguments.work / "accuracy-latency.svg")


if __name__ == "__main__":
    main()
