"""A two-pass model's accuracy when the horizon moves, and its accuracy and latency in one pass.

The band moves instead of the scene, which is equivalent and leaves the images unchanged.
"""

import argparse
from pathlib import Path

from measure import get_data_path

import kerbsight
from kerbsight.data.formats.registry import load_dataset
from kerbsight.evaluation.predictor_evaluation import evaluate_predictor
from kerbsight.evaluation.protocols.registry import PROTOCOLS
from kerbsight.inference.latency import estimate_latency
from kerbsight.utils.image_io import read_image

HORIZON_SHIFTS = (0, -0.1, 0.1)
"""As fractions of the image's height. A positive shift lowers the horizon."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="runs or model files with a band")
    parser.add_argument("--data", type=Path, help="default: KITTI")
    arguments = parser.parse_args()
    dataset = load_dataset(arguments.data or get_data_path("kitti"))
    samples = dataset.get_split("val")
    print("| Model | Input | AP by class | mAP | Median latency, ms |\n|---|---|---|---|---|")
    for path in arguments.models:
        model = kerbsight.load(path)
        if not (band := model.metadata.band):
            parser.error(f"{path} has no band")
        bands = {f"Horizon {shift:+.0%}": band.adjust(-shift, 1) for shift in HORIZON_SHIFTS}
        for name, variant in (*bands.items(), ("One pass", None)):
            predictor = kerbsight.Predictor(
                model.backend, model.metadata.model_copy(update={"band": variant})
            )
            metrics = evaluate_predictor(predictor, samples, PROTOCOLS[dataset.protocol]).metrics
            class_aps = ", ".join(f"{row['ap']:.1f}" for row in metrics["classes"].values())
            latency = estimate_latency(predictor, read_image(samples[0].path))["milliseconds"]["p50"]
            print(
                f"| {path.name} | {name} | {class_aps} | {metrics['map']:.1f} | {latency:.1f} |", flush=True
            )


if __name__ == "__main__":
    main()
