"""WOG-YOLO's ablation and comparison, with the controls that the paper lacks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from kerbsight.config.presets import MODELS, PRESETS, YOLO_BASELINE_OVERRIDES
from kerbsight.config.schema import YoloSettings
from kerbsight.data.dataset import Dataset, subsample_evenly
from kerbsight.experiments.runner import Variant, VariantResult
from kerbsight.experiments.tables import (
    OutputFiles,
    Table,
    create_figure,
    encode_png,
    get_class_aps,
    group_by_column,
)
from kerbsight.inference.backends.onnx_runtime import load_onnx_predictor
from kerbsight.models.checkpoint import load_detector
from kerbsight.pipelines.evaluate import evaluate
from kerbsight.storage.run_directory import get_selected_settings
from kerbsight.structures.drawing import draw_detections
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.image_io import read_image

BASELINE, FOURTH_HEAD, G_YOLO, WOG_YOLO = ABLATION = ("YOLOv5s-style", "+ fourth head", "+ G-C3", "+ MWOA")
CONTROLS = ("YOLOv5s-style + MWOA", "+ G-C3 + random search")
COMPARISON_MODELS = ("faster-rcnn", "brpn-lite", "kerb-n")
BASELINE_WIDTH_RATIO = 0.5 / 0.59
EXAMPLE_COUNT, EXAMPLE_WIDTH = 4, 800


def build_variants(model: str | None, is_kitti: bool) -> list[Variant]:
    """Return the ablation, controls and comparison models. `is_kitti` applies the paper's class map."""
    preset = PRESETS["wog-yolo"] | ({"model.name": model} if model else {})
    # The search space includes the warm-up, so each trial starts at step 0, as the final runs do.
    preset["search.shared_checkpoint"] = False
    settings_class, architecture = MODELS.get(preset["model.name"], (None, {}))
    if settings_class is not YoloSettings or "model.width" not in architecture:
        raise KerbsightError(f"`model` must be gyolo-s or gyolo-n for the wog-yolo study, got {model!r}")
    preset = {path: value for path, value in preset.items() if is_kitti or not path.startswith("data.")}
    class_settings = {path: value for path, value in preset.items() if path.startswith("data.")}
    baseline_width = round(BASELINE_WIDTH_RATIO * architecture["model.width"], 3)
    baseline = preset | YOLO_BASELINE_OVERRIDES | {"model.width": baseline_width}
    return [
        Variant(G_YOLO, "g-yolo", preset),
        Variant(BASELINE, "baseline", baseline),
        Variant(FOURTH_HEAD, "fourth-head", baseline | {"model.fourth_head": True}),
        Variant(WOG_YOLO, "wog-yolo", preset, is_tuned=True),
        Variant(CONTROLS[0], "baseline-mwoa", baseline, is_tuned=True),
        Variant(CONTROLS[1], "g-yolo-random", preset | {"search.method": "random"}, is_tuned=True),
        *(
            Variant(name, name, class_settings | {"model.name": name}, match_epochs=False)
            for name in COMPARISON_MODELS
        ),
    ]


def analyze_results(
    results: Mapping[str, VariantResult],
    data: Path,
    dataset: Dataset,
    threads: int,
    external_metrics: Mapping[str, Mapping[str, Any]],
) -> tuple[dict[str, Table], OutputFiles]:
    """Return the tables by title, and the figures by file name.

    `dataset` is loaded from `data`. `external_metrics` has the `evaluate` results of other detectors by name.
    """
    rows: Table = {}
    for title, result in results.items():
        detector, _ = load_detector(result.get_run_directory().weights_path)
        evaluations = [evaluate(data, run["run"], protocol="paper", threads=threads) for run in result.runs]
        rows[title] = group_by_column([_get_table_metrics(metrics) for metrics in evaluations]) | {
            "Parameters, M": sum(weight.numel() for weight in detector.parameters()) / 1e6,
            "Frames a second": [run["speed"]["fps"] for run in result.runs],
            "Epochs": result.runs[-1]["epochs"],
        }
    external_rows = {
        f"Results in {name}": _get_table_metrics(metrics) for name, metrics in external_metrics.items()
    }
    tables = {
        "The ablation and its controls": {title: rows[title] for title in (*ABLATION, *CONTROLS)},
        "Other detectors": {title: rows[title] for title in (WOG_YOLO, *COMPARISON_MODELS)} | external_rows,
        "Hyperparameters": _tabulate_hyperparameters(results),
    }
    examples = _render_examples([results[BASELINE], results[WOG_YOLO]], dataset, threads)
    return tables, {"detections.jpg": examples, "losses.png": _plot_losses(results)}


def _get_table_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {"P": metrics["precision"], "R": metrics["recall"], "F1": metrics["f1"]} | get_class_aps(metrics)


def _tabulate_hyperparameters(results: Mapping[str, VariantResult]) -> Table:
    searches = {title: result.search for title, result in results.items() if result.search}
    defaults = searches[WOG_YOLO]["default"]["settings"]
    columns = {"Default": defaults}
    columns |= {title: defaults | get_selected_settings(search) for title, search in searches.items()}
    table = {path: {title: settings[path] for title, settings in columns.items()} for path in defaults}
    return table | {"Trials": {title: len(search["trials"]) for title, search in searches.items()}}


def _plot_losses(results: Mapping[str, VariantResult]) -> bytes:
    curves = {title: results[title].get_run_directory().read_analysis()["curves"] for title in ABLATION}
    terms = [term for term in curves[BASELINE] if term not in ("epoch", "lr")]
    figure = create_figure(len(terms))
    for axes, term in zip(figure.axes, terms, strict=True):
        axes.set(xlabel="Epoch", ylabel=f"Weighted {term} loss")
        for title, curve in curves.items():
            axes.plot(curve["epoch"], curve[term], label=title)
    figure.axes[0].legend()
    return encode_png(figure)


def _render_examples(results: list[VariantResult], dataset: Dataset, threads: int) -> bytes:
    """Return a JPEG of detections, with a row per validation image and a column per variant."""
    predictors = [load_onnx_predictor(result.get_run_directory().onnx_path, threads) for result in results]
    rows = []
    for sample in subsample_evenly(dataset.get_split("val"), EXAMPLE_COUNT):
        image = read_image(sample.path)
        row = np.hstack([draw_detections(image, predictor(image)) for predictor in predictors])
        width = len(results) * EXAMPLE_WIDTH
        rows.append(cv2.resize(row, (width, max(1, width * row.shape[0] // row.shape[1]))))
    return cv2.imencode(".jpg", np.vstack(rows))[1].tobytes()
