"""`evaluate`, which the command line calls `eval`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired

from kerbsight.config.loader import flatten_sections
from kerbsight.config.schema import DataSettings
from kerbsight.data.class_mapping import ClassOption, parse_class_option, remap_classes
from kerbsight.data.dataset import Dataset
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.formats.results import describe_score_cutoff, needs_images, read_results
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.operating_point import OperatingPointTarget
from kerbsight.evaluation.protocols.registry import get_protocol
from kerbsight.evaluation.summary import EvaluationSummary, summarize_evaluation
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import PathLike, PathOrPaths, list_paths, require_new_path, write_atomically

if TYPE_CHECKING:
    from kerbsight.inference.predictor import Predictor


class EvaluateResult(EvaluationSummary):
    thresholds: NotRequired[dict[str, dict[str, float] | None]]
    """Each class's `confidence` for the target, with the metrics at it; None if the target is unreachable."""


def evaluate(
    data: PathOrPaths,
    model: PathLike | None = None,
    *,
    predictions: PathLike | None = None,
    split: str | None = None,
    protocol: str | None = None,
    classes: ClassOption = None,
    precision: float | None = None,
    recall: float | None = None,
    out: PathLike | None = None,
    imgsz: int | None = None,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> EvaluateResult:
    """Evaluate a model, or any detector's result files.

    Args:
        data: A directory of labeled images, or its label file; or a sequence of them.
        model: `kerb-n` (the bundled model), a run directory, an .onnx or a .safetensors file.
        predictions: A file or directory of detections, instead of `model`.
        split: `val` (the default), `train`, `test` or `all`. For `predictions` on a dataset without a
            predefined validation split, the default is `all`.
        protocol: `kitti`, `coco`, `voc`, `voc07` or `paper`. The default is the dataset format's.
        classes: The classes to keep, merge or ignore, such as `"Car,Van=Car,Tram=ignore"`.
        precision: A target precision in (0, 1], for which the result has `thresholds`.
        recall: A target recall in (0, 1], instead of `precision`.
        out: A new JSON file for the result.
        imgsz: The input's long side, in pixels. The default is the model's.
        backend: `auto`, `onnxruntime`, `openvino`, `cuda` or `torch`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        threads: The number of CPU threads. The default is every available core.
        config: A YAML file of settings, of which only `detect.*` apply.
        settings: `detect.*` settings by dotted path, which override `config`.

    Returns:
        What `kerbsight eval --json` prints.
    """
    if protocol:
        get_protocol(protocol)  # rejects an unknown name before the dataset is read
    target = OperatingPointTarget.from_options(precision, recall)
    if (model is None) == (predictions is None):
        raise KerbsightError("exactly one of `model` and `predictions` is required")
    for name, value in {
        "settings": settings,
        "config": config,
        "imgsz": imgsz,
        "backend": backend != "auto",
    }.items():
        if predictions and value:
            raise KerbsightError(f"`{name}` has no effect on `predictions`")
    if predictions and len(list_paths(data)) > 1:
        raise KerbsightError("`predictions` needs one dataset in `data`: its ids and names refer to one")
    if out:
        require_new_path(Path(out))
    dataset = load_dataset(data, use_images=not predictions or needs_images(Path(predictions)))
    protocol = protocol or dataset.protocol
    if model is not None:
        from kerbsight.evaluation.band_evaluation import describe_band_coverage

        split = split or "val"
        (predictor,) = load_predictors(
            [model],
            protocol,
            imgsz=imgsz,
            backend=backend,
            device=device,
            threads=threads,
            config=config,
            settings=settings,
        )
        dataset = dataset.match_split_to([predictor.metadata])
        (evaluation,), notes = evaluate_models(dataset, [predictor], split, protocol, classes)
        detector_notes = describe_band_coverage(predictor, evaluation)
    else:
        split = split or ("val" if dataset.predefined_val else "all")
        if split in ("train", "val") and not dataset.predefined_val:
            dataset = load_dataset(data)  # a grouped split may need the images
        samples = dataset.get_split(split)
        detections = read_results(Path(predictions or ""), dataset, samples)
        known_names = {*dataset.names, *(name for result in detections for name in result.classes)}
        class_map = dataset.build_class_map(DataSettings(**parse_class_option(classes, known_names)))
        evaluation, notes = Evaluation(get_protocol(protocol), samples, detections, class_map), []
        detector_notes = describe_score_cutoff(detections)
    result: EvaluateResult = {**summarize_evaluation(evaluation, split, protocol).summary}
    result["notes"] += notes + dataset.describe_unused_data()
    if split == "val":
        result["notes"] += dataset.describe_common_sequences()
    result["notes"] += detector_notes
    if target:
        result["thresholds"] = target.tabulate_thresholds(evaluation.match_results, evaluation.match_results)
    if out:
        write_atomically(Path(out), json.dumps(result, indent=2) + "\n")
    return result


def load_predictors(
    models: Sequence[PathLike],
    protocol: str,
    *,
    imgsz: int | None,
    backend: str = "auto",
    device: str,
    threads: int | None,
    config: PathLike | None,
    settings: Mapping[str, Any] | None,
) -> list[Predictor]:
    """Return a predictor for each of `models`. Raise if `settings` has one that `protocol` overrides."""
    # Evaluating result files should not wait for ONNX Runtime to load.
    from kerbsight.inference.loading import load

    for name in (*get_protocol(protocol).detect_settings, "class_confidence"):
        if f"detect.{name}" in flatten_sections(settings or {}):
            raise KerbsightError(f"setting detect.{name} is fixed by the {protocol} protocol")
    return [
        load(
            model,
            imgsz=imgsz,
            backend=backend,
            device=device,
            threads=threads,
            config=config,
            settings=settings,
        )
        for model in models
    ]


def evaluate_models(
    dataset: Dataset, predictors: Sequence[Predictor], split: str, protocol: str, classes: ClassOption = None
) -> tuple[list[Evaluation], list[str]]:
    """Return each predictor's evaluation on the same images, and the notes on the excluded images."""
    from kerbsight.evaluation.predictor_evaluation import evaluate_predictor

    scorable = dataset.select_scorable(split, [predictor.metadata for predictor in predictors])
    evaluations = []
    for predictor in predictors:
        data_settings = DataSettings(**parse_class_option(classes, [*dataset.names, *predictor.classes]))
        if predictor.metadata.general_purpose:
            class_map = dataset.build_class_map(data_settings)
        else:
            class_map = remap_classes(predictor.metadata.class_map, data_settings)
        evaluations.append(evaluate_predictor(predictor, scorable.samples, get_protocol(protocol), class_map))
    return evaluations, scorable.describe_exclusions()
