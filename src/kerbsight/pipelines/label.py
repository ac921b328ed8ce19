"""`label`: selecting the frames to label, and pre-labeling them."""

import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from kerbsight.config.presets import DEFAULT_MODEL
from kerbsight.data.class_mapping import ClassOption
from kerbsight.data.prelabel_manifest import MANIFEST_FILE
from kerbsight.data.similarity import ImageDescriptor, compute_descriptor
from kerbsight.inference.sources import list_input_files, try_read_image
from kerbsight.labeling.batch_writers import BATCH_FORMATS, write_batch
from kerbsight.labeling.candidate_cache import CandidateCache, open_cache
from kerbsight.labeling.candidates import Candidate, PoolScanner, pack_detections, unpack_detections
from kerbsight.labeling.contact_sheet import write_contact_sheet
from kerbsight.labeling.prelabeler import Prelabeler, is_hugging_face_model, load_prelabeler
from kerbsight.labeling.selection import select_frames
from kerbsight.storage.model_paths import find_model
from kerbsight.storage.run_directory import resolve_output_directory
from kerbsight.structures.detections import Detections
from kerbsight.utils.concurrency import map_with_prefetch, resolve_thread_count
from kerbsight.utils.errors import FileError, KerbsightError, create_unknown_name_error
from kerbsight.utils.file_io import PathLike, create_directory_atomically, require_empty_directory
from kerbsight.utils.image_io import is_image, read_image
from kerbsight.utils.progress import track_progress

logger = logging.getLogger(__name__)

MIN_POOL_SIZE, CANDIDATES_PER_FRAME = 2000, 10
CONTACT_SHEET_FILE = "contact-sheet.jpg"


class LabelResult(TypedDict):
    ok: bool
    """False if an input was not read completely."""
    out: str
    format: str
    contact_sheet: str
    frames: int
    """The number of selected frames."""
    candidates: int
    """The number of frames that they were selected from."""
    classes: dict[str, int]
    """The pre-label count of each class."""
    errors: list[dict[str, str]]
    """`file` and `reason` for each input that failed."""
    notes: list[str]
    seconds: float


def label(
    source: PathLike,
    model: PathLike = DEFAULT_MODEL,
    *,
    count: int = 200,
    to: str = "cvat",
    out: PathLike | None = None,
    exclude: PathLike | Sequence[PathLike] = (),
    classes: ClassOption = None,
    conf: float | None = None,
    imgsz: int | None = None,
    topic: str | None = None,
    threads: int | None = None,
    resume: bool = False,
) -> LabelResult:
    """Select the most informative frames of `source`, and write them with pre-labels to a new directory.

    Args:
        source: A video, a ROS bag, an image, or a directory of these.
        model: `kerb-n` (the bundled model), a run directory, an .onnx or a .safetensors file, or a
            Hugging Face detector as `hf:OWNER/NAME` or as a directory.
        count: The number of frames to select.
        to: `cvat`, `label-studio`, `coco` or `yolo`.
        out: The new directory. The default is one under `runs/`.
        exclude: Directories of images, such as earlier batches, whose near-duplicates are not selected.
        classes: The classes to keep, rename or drop, such as `"Car,person=Pedestrian,bus=ignore"`.
        conf: The confidence threshold for all classes. The default is the model's.
        imgsz: The input's long side, in pixels. The default is the model's.
        topic: The image topic of ROS bags. The default is the one with the most messages.
        threads: The number of CPU threads for the model. The default is every available core.
        resume: Whether to reuse the frames that an interrupted call with the same `out` has analyzed.

    Returns:
        What `kerbsight label --json` prints.

    Raises:
        KerbsightError: If an argument is invalid, if no frame can be selected, or if a write fails.
    """
    start_time, format_name, threads = time.monotonic(), to.lower(), resolve_thread_count(threads)
    if format_name not in BATCH_FORMATS:
        raise create_unknown_name_error("format", to, BATCH_FORMATS)
    if count < 1:
        raise KerbsightError(f"`count` must be at least 1, got {count}")
    if conf is not None and not 0 < conf <= 1:
        raise KerbsightError(f"`conf` must be in (0, 1], got {conf}")
    output_directory = resolve_output_directory(out, "label")
    require_empty_directory(output_directory)
    paths = _list_unlabeled_files(Path(source))
    pool_size = max(MIN_POOL_SIZE, CANDIDATES_PER_FRAME * count)
    prelabeler = scan_model = load_prelabeler(
        model, classes, conf=conf, imgsz=imgsz, threads=threads, image_count=pool_size
    )
    if is_hugging_face_model(model):  # too slow for the whole pool
        scan_model = load_prelabeler(
            DEFAULT_MODEL, prelabeler.classes, threads=threads, image_count=pool_size
        )
        model_version: object = str(model)
    else:
        model_version = _get_file_version(find_model(model, prefer_onnx=True))
    excluded = _describe_images([exclude] if isinstance(exclude, str | os.PathLike) else exclude, threads)
    request = {"source": list(map(_get_file_version, paths)), "model": model_version, "count": pool_size}
    request |= {"conf": conf, "imgsz": imgsz, "topic": topic}

    with open_cache(output_directory, request, resume) as cache:
        scanner = PoolScanner(paths, pool_size, topic, scan_model, cache)
        candidates = scanner.scan_frames()
        for error in scanner.errors:
            logger.warning(f"error: {error}")
        if selected := select_frames(candidates, excluded, scan_model, count) if candidates else []:
            detections = [candidate.detections for candidate in selected]
            if prelabeler is not scan_model:
                detections = _detect_selected(selected, prelabeler, cache)
            frames = list(zip(selected, map(prelabeler.select_prelabels, detections), strict=True))
            with create_directory_atomically(output_directory) as directory:
                write_batch(directory, frames, format_name, str(model), output_directory.resolve().name)
                write_contact_sheet(directory / CONTACT_SHEET_FILE, frames)
    if not selected:
        reason = "is a near-duplicate of an image in `exclude`" if candidates else "is unreadable"
        raise KerbsightError(f"every frame of {source} {reason}")

    notes = []
    if len(selected) < count:
        notes.append(f"Fewer frames than `count` ({count}): the source has no others but near-duplicates.")
    if undetectable := prelabeler.list_undetectable_classes():
        notes.append(f"Not pre-labeled, since the model has no such class: {', '.join(undetectable)}.")
    class_counts = Counter(name for _, prelabels in frames for name in prelabels.names)
    return LabelResult(
        ok=not scanner.errors,
        out=str(output_directory),
        format=format_name,
        contact_sheet=str(output_directory / CONTACT_SHEET_FILE),
        frames=len(selected),
        candidates=len(candidates),
        classes={name: class_counts[name] for name in prelabeler.classes},
        errors=[{"file": error.path, "reason": error.reason} for error in scanner.errors],
        notes=notes,
        seconds=round(time.monotonic() - start_time, 3),
    )


def _list_unlabeled_files(source: Path) -> list[Path]:
    """Return the input files of `source`, except those of the batches in its subdirectories."""
    root, names = list_input_files(source)
    directories = {parent for name in names for parent in name.parents[:-1]}
    batches = {directory for directory in directories if (root / directory / MANIFEST_FILE).exists()}
    names = [name for name in names if batches.isdisjoint(name.parents) and name.name != CONTACT_SHEET_FILE]
    if not names:
        raise KerbsightError(f"{source} contains no images or recordings other than results of label")
    return [root / name for name in names]


def _get_file_version(path: Path) -> tuple[str, int, int]:
    file_stat = path.stat()
    return str(path.resolve()), file_stat.st_size, file_stat.st_mtime_ns


def _describe_images(directories: Sequence[PathLike], threads: int) -> list[tuple[str, ImageDescriptor]]:
    """Return the stem and the descriptor of every readable image in `directories`."""
    paths = []
    for directory in directories:
        root, names = list_input_files(Path(directory))
        if not any(map(is_image, names)):
            raise KerbsightError(f"`exclude` must be a directory of images, got {directory}")
        paths += [root / name for name in names if is_image(name) and name.name != CONTACT_SHEET_FILE]
    descriptors = []
    with track_progress("reading excluded images") as on_progress:
        for path, image in zip(paths, map_with_prefetch(try_read_image, paths, threads), strict=True):
            if isinstance(image, FileError):
                logger.warning(f"not excluded: {image}")
            else:
                descriptors.append((path.stem, compute_descriptor(image)))
            on_progress(len(descriptors) / len(paths), "")
    return descriptors


def _detect_selected(selected: list[Candidate], model: Prelabeler, cache: CandidateCache) -> list[Detections]:
    results = []
    with track_progress("pre-labeling") as on_progress:
        for candidate in selected:
            key = f"{candidate.frame.stem}.prelabels"
            if not (arrays := cache.read_arrays(key)):
                arrays = pack_detections(model.detect(read_image(candidate.image_path)))
                cache.write_arrays(key, **arrays)
            results.append(unpack_detections(arrays, model.model_classes))
            on_progress(len(results) / len(selected), "")
    return results
