"""The accuracy and latency of each exported form, and how well the end-to-end graph matches the predictor.

Targets for INT8: at most 0.5 below the mAP of FP32, at 1.5 times its frame rate.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from timeit import repeat

import numpy as np
from measure import get_data_path

import kerbsight
from kerbsight.data.dataset import subsample_evenly
from kerbsight.data.formats.registry import load_dataset
from kerbsight.structures.boxes import compute_pairwise_iou
from kerbsight.utils.arrays import Array
from kerbsight.utils.image_io import read_image

FORMS = {
    "fp32": {},
    "fp16": {"fp16": True},
    "int8": {"int8": True},
    "symmetric": {"int8": True, "symmetric": True},
}
BACKENDS = ("onnxruntime", "openvino")


def measure_milliseconds(function: Callable[[Array], object], image: Array) -> str:
    return f"{1000 * np.median(repeat(lambda: function(image), number=1, repeat=50)):.1f}"


def compare_end_to_end(model: Path, images: list[Array], out: str) -> None:
    import onnxruntime  # after kerbsight, which turns its telemetry off

    height, width, _ = images[0].shape
    path = kerbsight.export(model, out=out, resolution=f"{width}x{height}", end_to_end=True)["onnx"]
    session, predictor = onnxruntime.InferenceSession(path), kerbsight.load(model)
    differences, unmatched_count = [], 0
    for image in (images := [image for image in images if image.shape == images[0].shape]):
        (rows,), expected = session.run(None, {"image": image[None]}), predictor(image)
        ious = compute_pairwise_iou(expected.boxes, rows[:, :4]) * (expected.labels[:, None] == rows[:, 5])
        indices, row_indices = np.nonzero(ious > 0.7)
        differences.append(np.c_[expected.boxes, expected.scores][indices] - rows[row_indices, :5])
        unmatched_count += len(rows) + len(expected) - 2 * len(indices)
    errors = np.abs(np.concatenate(differences))
    box_errors = np.percentile(errors[:, :4].max(axis=1), [50, 99, 100]).round(2)
    print(
        f"End to end, on {len(images)} images: {len(errors)} matched boxes and {unmatched_count} unmatched.\n"
        f"Median, 99th percentile and maximum: {box_errors} px, "
        f"{np.percentile(errors[:, 4], [50, 99, 100]).round(4)} in score.\n"
        f"{measure_milliseconds(lambda image: session.run(None, {'image': image[None]}), images[0])} ms, "
        f"against the predictor's {measure_milliseconds(predictor, images[0])}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="runs or .safetensors files")
    parser.add_argument("--data", type=Path, help="default: KITTI")
    parser.add_argument("--forms", nargs="*", choices=FORMS, default=list(FORMS))
    parser.add_argument("--images", type=int, default=200, help="for the end-to-end comparison")
    arguments = parser.parse_args()
    data = arguments.data or get_data_path("kitti")
    samples = subsample_evenly(load_dataset(data).get_split("val"), arguments.images)
    images = [read_image(sample.path) for sample in samples]
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as out:
            print(f"\n| {model.name} | mAP | ONNX Runtime, ms | OpenVINO, ms |\n|---|---|---|---|")
            for form in arguments.forms:
                result = kerbsight.export(model, out=out, data=data, **FORMS[form])
                score = (result.get("int8") or kerbsight.eval(data, result["onnx"]))["map"]
                predictors = (kerbsight.load(result["onnx"], backend=backend) for backend in BACKENDS)
                latencies = " | ".join(measure_milliseconds(predictor, images[0]) for predictor in predictors)
                print(f"| {form} | {score:.2f} | {latencies} |", flush=True)
            compare_end_to_end(model, images, out)


if __name__ == "__main__":
    main()
