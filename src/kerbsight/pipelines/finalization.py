"""The last stage of a run: export, evaluation, confidence thresholds and the report."""

import math
import time
from dataclasses import dataclass
from typing import Any

import onnx

from kerbsight.data.dataset import subsample_evenly
from kerbsight.evaluation.band_evaluation import (
    SCREENING_IMAGE_COUNT,
    describe_band_coverage,
    select_pass_count,
)
from kerbsight.evaluation.operating_point import fit_thresholds
from kerbsight.evaluation.predictor_evaluation import evaluate_predictor
from kerbsight.evaluation.protocols.registry import PROTOCOLS
from kerbsight.evaluation.summary import summarize_evaluation
from kerbsight.exporters.onnx_export import (
    create_scoring_predictor,
    export_and_verify_onnx,
    serialize_detector,
    serialize_with_metadata,
)
from kerbsight.inference.backends.onnx_runtime import load_onnx_predictor
from kerbsight.inference.latency import ESTIMATE_MAX_ITERATIONS, ESTIMATE_SECONDS, estimate_latency
from kerbsight.models.base import Detector
from kerbsight.models.checkpoint import load_detector, save_weights
from kerbsight.pipelines.preparation import RunPlan
from kerbsight.pipelines.report import render_run_report
from kerbsight.storage.run_directory import INITIAL_STAGE, RunDirectory
from kerbsight.structures.sample import Sample
from kerbsight.training.checkpointing import Checkpointer
from kerbsight.training.training_data import TrainingData
from kerbsight.tuning.search_stage import EvaluationCost, TuningResult
from kerbsight.utils.concurrency import map_with_prefetch
from kerbsight.utils.file_io import write_atomically
from kerbsight.utils.image_io import read_image

COST_ESTIMATE_IMAGE_COUNT = 8
POSTPROCESSING_TIME_RATIO = 0.8
"""A trained model's detections add NMS and matching to the time that the initial model shows."""
MAX_POSTPROCESSING_SECONDS_PER_PIXEL = 1.5e-7
"""That time grows with the input's area, and not with the network's size."""
FINALIZATION_EXPORT_COUNT, FINALIZATION_IMAGE_COUNT = 4, 60
"""The last validation, the verified export, the report and the exit take as long as this many of each."""


@dataclass(frozen=True)
class TrainedModel:
    detector: Detector
    steps: int
    epochs: float
    diagnosis: list[str]
    curves: dict[str, dict[str, list[float]]]


def estimate_finalization_cost(
    run: RunDirectory, data: TrainingData, val_samples: list[Sample]
) -> tuple[EvaluationCost, float]:
    """Time an export and a few images. Return their cost, and the seconds that `finalize_run` needs."""
    start_time = time.monotonic()
    detector, _ = load_detector(run.get_checkpoint_path(INITIAL_STAGE))
    paths = [sample.path for sample in subsample_evenly(val_samples, COST_ESTIMATE_IMAGE_COUNT)]
    onnx_bytes = serialize_detector(detector, data.metadata)  # `finalize_run` exports on a GPU too
    predictor = create_scoring_predictor(detector, data.metadata, data.device, data.threads, onnx_bytes)
    predictor, worker_count = predictor.create_parallel_predictor(len(val_samples))
    list(map_with_prefetch(predictor, paths[: max(1, worker_count)], worker_count))
    export_end_time = time.monotonic()
    list(map_with_prefetch(predictor, paths, worker_count))
    image_seconds = (time.monotonic() - export_end_time) / len(paths)
    pixel_count = math.prod(data.metadata.get_layout(data.metadata.frame_size).size)
    image_seconds += min(
        POSTPROCESSING_TIME_RATIO * image_seconds, MAX_POSTPROCESSING_SECONDS_PER_PIXEL * pixel_count
    )
    cost = EvaluationCost(export_end_time - start_time, image_seconds)
    # Covers `select_pass_count`, which predicts a subset once and evaluates it twice.
    screening_count = 2 * SCREENING_IMAGE_COUNT if data.metadata.band else 0
    return cost, (
        FINALIZATION_EXPORT_COUNT * cost.export_seconds
        + image_seconds * (len(val_samples) + screening_count + FINALIZATION_IMAGE_COUNT)
        + min(ESTIMATE_SECONDS, image_seconds * ESTIMATE_MAX_ITERATIONS)
    )


def finalize_run(
    plan: RunPlan, data: TrainingData, checkpointer: Checkpointer, tuning: TuningResult, model: TrainedModel
) -> None:
    """Export and score `model`, and write the run's final files."""
    run, settings, protocol = checkpointer.run, tuning.settings, plan.dataset.protocol
    onnx_bytes = export_and_verify_onnx(model.detector, data.metadata, data.threads, plan.val_samples)
    predictor = create_scoring_predictor(model.detector, data.metadata, data.device, data.threads, onnx_bytes)
    evaluation = evaluate_predictor(predictor, plan.val_samples, PROTOCOLS[protocol])
    predictor, evaluation = select_pass_count(predictor, evaluation)
    metadata = predictor.metadata
    if settings.train.fit_thresholds:
        metadata = metadata.model_copy(
            update={"detect": fit_thresholds(metadata.detect, evaluation.match_results)}
        )
    save_weights(run.weights_path, model.detector.state_dict(), metadata)
    write_atomically(run.onnx_path, serialize_with_metadata(onnx.load_from_string(onnx_bytes), metadata))
    predictor = load_onnx_predictor(run.onnx_path, data.threads)

    summary, resamples = summarize_evaluation(evaluation, "val", protocol)
    thresholds = predictor.thresholds.astype(float).round(3).tolist()
    result: dict[str, Any] = {
        "model": settings.model.name,
        "input_size": metadata.input_size,
        "band": predictor.active_band and predictor.active_band.model_dump(),
        "steps": model.steps,
        "epochs": round(model.epochs, 2),
        "speed": {
            **estimate_latency(predictor, read_image(plan.val_samples[0].path)),
            "threads": data.threads,
        },
        "seconds": round(checkpointer.timer.get_elapsed_seconds(), 1),
        **summary,
        "notes": summary["notes"] + plan.notes + describe_band_coverage(predictor, evaluation),
        "init": settings.init.weights,
        "confidence": dict(zip(metadata.classes, thresholds, strict=True)),
        "diagnosis": model.diagnosis,
        **({"search": tuning.summary} if tuning.summary else {}),
    }
    analysis = {**model.curves, "resamples": resamples}
    page = render_run_report(run, result, analysis, evaluation, predictor, list(data.images.values()))
    write_atomically(run.report_path, page)
    run.write_final_results(
        result | {"seconds": round(checkpointer.timer.get_elapsed_seconds(), 1)}, analysis
    )
