"""`check`: dataset statistics and validation."""

from dataclasses import asdict
from operator import attrgetter
from typing import Any, Literal, NotRequired, TypedDict, cast

from kerbsight.config.loader import flatten_sections, resolve_settings
from kerbsight.config.presets import MODELS
from kerbsight.config.schema import DataSettings
from kerbsight.data.band_fitting import fit_band
from kerbsight.data.class_mapping import ClassOption, parse_class_option, remap_classes
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.issues import IssueCollector
from kerbsight.data.loading.training_images import choose_input_size, select_samples_with_objects
from kerbsight.data.validation import statistics
from kerbsight.evaluation import label_errors
from kerbsight.evaluation.protocols.registry import SELECTION_PROTOCOL
from kerbsight.pipelines.options import TrainOptions
from kerbsight.utils.concurrency import resolve_thread_count
from kerbsight.utils.errors import FileError
from kerbsight.utils.file_io import PathLike, PathOrPaths


class IssueSummary(TypedDict):
    severity: Literal["error", "warning"]
    kind: str
    file: str
    line: int | None
    message: str


class CheckResult(TypedDict):
    format: str
    images: int
    boxes: int
    empty_images: int
    drives: int
    """The number of sequences."""
    splits: dict[str, int]
    """The image count of each predefined split."""
    names: dict[str, int]
    """The box count of each label name."""
    notes: list[str]
    band: dict[str, float] | None
    """`top`, `bottom` and `zoom` of the high-resolution band, or None for a single pass."""
    sizes: NotRequired[dict[str, Any]]
    """`input_size`, `stride` and, in `classes`, percentiles of the boxes' shorter sides in input pixels."""
    suspects: NotRequired[list[dict[str, Any]]]
    """Likely label errors, in descending order of `suspicion`. Only with a trained model."""
    problems: list[IssueSummary]
    ok: bool
    """False if any of `problems` is an error."""


def check(
    data: PathOrPaths,
    model: PathLike | None = None,
    *,
    classes: ClassOption = None,
    threads: int | None = None,
) -> CheckResult:
    """Compute a dataset's statistics, and find invalid files, duplicates and leakage between splits.

    Args:
        data: A directory of labeled images, or its label file; or a sequence of them.
        model: An architecture's name, whose stride the object sizes are compared with, or a trained model,
            which also ranks likely label errors.
        classes: The classes to keep, merge or ignore, such as `"Car,Van=Car,Tram=ignore"`.
        threads: The number of CPU threads. The default is every available core.

    Returns:
        What `kerbsight check --json` prints.
    """
    predictor = None
    if model is None or str(model) in MODELS:
        architecture = TrainOptions(model=model).resolve_settings().model
    else:
        from kerbsight.inference.loading import load

        predictor = load(model, threads=threads)
        architecture = resolve_settings(flatten_sections({"model": predictor.metadata.model})).model
    collector = IssueCollector(collect_errors=True)
    dataset = load_dataset(data, collector)
    known_names = [*dataset.names, *(predictor.classes if predictor else ())]
    data_settings = DataSettings(**parse_class_option(classes, known_names))
    descriptors = statistics.compute_readable_descriptors(
        dataset.samples, collector, resolve_thread_count(threads)
    )
    notes = statistics.check_splits(dataset, descriptors, collector)
    result: dict[str, Any] = {**statistics.summarize_dataset(dataset), "notes": notes, "band": None}
    if not dataset.default_classes:
        collector.add_error("label", FileError(dataset.path, None, "has no labeled objects"))
    elif readable_samples := list(descriptors):
        if predictor:
            class_map = remap_classes(predictor.metadata.class_map, data_settings)
        else:
            class_map = dataset.build_class_map(data_settings)
        # Unreadable images have no descriptor, and must not affect the input size or the band.
        train_samples = [s for s in dataset.select_training(descriptors).samples if s in descriptors]
        notes += dataset.describe_unused_classes(class_map, train_samples)
        if labeled_samples := select_samples_with_objects(train_samples, class_map):
            if predictor:
                input_size, band = predictor.metadata.input_size, predictor.metadata.band
            else:
                input_size = choose_input_size(labeled_samples, class_map)
                band = fit_band(train_samples, class_map, input_size)
            result["band"] = band.model_dump() if band else None
            result["sizes"] = statistics.summarize_object_sizes(
                readable_samples, class_map, input_size, architecture.finest_stride
            )
        if predictor:
            from kerbsight.evaluation.predictor_evaluation import evaluate_predictor

            evaluation = evaluate_predictor(predictor, readable_samples, SELECTION_PROTOCOL, class_map)
            result["suspects"] = label_errors.rank_label_errors(evaluation)
    result["problems"] = [asdict(issue) for issue in sorted(collector.issues, key=attrgetter("severity"))]
    result["ok"] = all(issue.severity != "error" for issue in collector.issues)
    return cast(CheckResult, result)
