"""`report`: a run's HTML report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from kerbsight.config.loader import override_settings, resolve_settings
from kerbsight.data.dataset import subsample_evenly
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.loading.batch_loader import BatchLoader
from kerbsight.data.loading.training_images import TrainingImage, load_training_images
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.evaluation.summary import summarize_evaluation
from kerbsight.inference.loading import load
from kerbsight.inference.predictor import Predictor
from kerbsight.pipelines.evaluate import evaluate_models
from kerbsight.reporting.html_report import render_report
from kerbsight.storage.run_directory import RunDirectory, get_selected_settings
from kerbsight.utils.concurrency import resolve_thread_count
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import PathLike, PathOrPaths, list_paths, require_new_path, write_atomically

PREVIEW_SOURCE_IMAGE_COUNT = 200
AUGMENTATION_PREVIEW_COUNT = 12


class ReportResult(TypedDict):
    files: list[str]
    """The HTML file, as the only item."""


def report(
    run: PathLike, *, data: PathOrPaths | None = None, out: PathLike | None = None, threads: int | None = None
) -> ReportResult:
    """Locate a run's HTML report. Regenerate it if it is missing, or if `data` or `out` is passed.

    Args:
        run: A finished run's directory.
        data: The dataset or datasets to evaluate on. The default is the run's.
        out: A new .html file, or a directory. The default is `report.html` in the run directory.
        threads: The number of CPU threads. The default is every available core.

    Returns:
        What `kerbsight report --json` prints.
    """
    run_directory = RunDirectory(Path(run))
    analysis, stored_result = run_directory.read_analysis(), run_directory.read_result() or {}
    path = Path(out or run_directory.report_path)
    if path.suffix.lower() not in (".html", ".htm"):
        path /= run_directory.report_path.name
    if out or data or not path.exists():
        require_new_path(path)
        manifest, predictor = run_directory.read_manifest(), load(run, threads=threads)
        for data_path in [] if data else list_paths(manifest.data):
            if not data_path.exists():
                raise KerbsightError(f"the run's dataset is no longer at {data_path}; pass `data`")
        metadata, threads = predictor.metadata, resolve_thread_count(threads)
        dataset = load_dataset(data or manifest.data).match_split_to([metadata])
        (evaluation,), notes = evaluate_models(dataset, [predictor], "val", dataset.protocol)
        samples = subsample_evenly(dataset.get_split("train"), PREVIEW_SOURCE_IMAGE_COUNT)
        images = load_training_images(
            samples, metadata.class_map, metadata.input_size, 0, threads, metadata.band
        )
        summary = summarize_evaluation(evaluation, "val", dataset.protocol).summary
        summary["notes"] += notes + dataset.describe_common_sequences()
        result = {**stored_result, **summary}
        page = render_run_report(run_directory, result, analysis, evaluation, predictor, [*images.values()])
        write_atomically(path, page)
    return {"files": [str(path)]}


def render_run_report(
    run: RunDirectory,
    result: Mapping[str, Any],
    analysis: Mapping[str, Any],
    evaluation: Evaluation,
    predictor: Predictor,
    images: list[TrainingImage],
) -> str:
    """Return the report's HTML, with a preview batch of `images` augmented as in the final training."""
    overrides = get_selected_settings(result.get("search", {})) | {"train.batch": AUGMENTATION_PREVIEW_COUNT}
    settings = override_settings(resolve_settings(run.read_manifest().settings), overrides)
    batch = BatchLoader(images, settings).get_batch(0)
    return render_report(run.path.resolve().name, result, analysis, evaluation, predictor.metadata, batch)
