"""Average the weights of models fine-tuned from one parent, and refit the confidence thresholds.

    python models/average.py DATA OUTPUT.safetensors MODEL MODEL ...

This is a uniform model soup (Wortsman et al., 2022). It has the first model's metadata, so that model must
have trained on all of the others' images.
"""

import argparse
from pathlib import Path

import torch

from kerbsight.data.formats.registry import load_dataset
from kerbsight.evaluation.operating_point import fit_thresholds
from kerbsight.exporters.onnx_export import create_onnx_predictor
from kerbsight.models.checkpoint import load_detector, save_weights
from kerbsight.pipelines.evaluate import evaluate_models
from kerbsight.storage.model_paths import find_weights
from kerbsight.utils.concurrency import get_available_cpu_count
from kerbsight.utils.file_io import require_new_path


def average_models(data: Path, output_path: Path, models: list[Path]) -> None:
    require_new_path(output_path)
    detectors, (metadata, *_) = zip(*(load_detector(find_weights(model)) for model in models), strict=True)
    states = [detector.state_dict() for detector in detectors]
    for name, weight in states[0].items():
        if weight.is_floating_point():
            weight.copy_(torch.stack([state[name] for state in states]).mean(0))
    dataset = load_dataset(data).match_split_to([metadata])
    predictor = create_onnx_predictor(detectors[0], metadata, get_available_cpu_count())
    (evaluation,), _ = evaluate_models(dataset, [predictor], "val", dataset.protocol)
    unfitted_settings = metadata.detect.model_copy(update={"class_confidence": {}})
    detect_settings = fit_thresholds(unfitted_settings, evaluation.match_results)
    save_weights(output_path, states[0], metadata.model_copy(update={"detect": detect_settings}))
    print(f"{output_path}: mAP {evaluation.metrics['map']:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    average_models(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
