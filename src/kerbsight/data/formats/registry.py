"""Detection of a dataset's annotation format, and loading in that format."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from kerbsight.data.dataset import Dataset, IdTable
from kerbsight.data.formats.bdd import BDD
from kerbsight.data.formats.coco import COCO
from kerbsight.data.formats.csv_table import CSV
from kerbsight.data.formats.cvat import CVAT
from kerbsight.data.formats.file_index import FileIndex, get_parent_directory
from kerbsight.data.formats.kitti import KITTI, LABEL_DIRECTORY
from kerbsight.data.formats.label_studio import LABEL_STUDIO
from kerbsight.data.formats.labelme import LABELME
from kerbsight.data.formats.records import DatasetFormat, ImageRecord, ParsedAnnotations
from kerbsight.data.formats.sample_builder import build_samples
from kerbsight.data.formats.voc import VOC
from kerbsight.data.formats.yolo import YOLO
from kerbsight.data.issues import IssueCollector
from kerbsight.data.joined_dataset import JoinedDataset
from kerbsight.structures.sample import Sample
from kerbsight.utils.errors import FileError, KerbsightError
from kerbsight.utils.file_io import PathOrPaths, list_paths

FORMATS = (KITTI, VOC, YOLO, COCO, CVAT, BDD)
SECONDARY_FORMATS = (LABELME, LABEL_STUDIO, CSV)
"""These often accompany a conversion of the same labels, so any of FORMATS takes precedence."""
SKIP_REASONS_BY_ISSUE_TYPE = {
    "unlabelled": "images without labels",
    "unannotated task": "tasks without a submitted annotation",
    "empty box": "boxes of zero width or height",
    "shape": "shapes that have no box",
    "results": "files of a detector's results",
}
FORMATS_BY_SUFFIX = {
    ".xml": (CVAT, VOC),
    ".json": (COCO, BDD, LABELME, LABEL_STUDIO),
    ".csv": (CSV,),
    **dict.fromkeys((".yaml", ".yml", ".data", ".names", ".labels", ".txt"), (YOLO,)),
}


def load_dataset(data: PathOrPaths, issues: IssueCollector | None = None, use_images: bool = True) -> Dataset:
    """Return the dataset at `data`: a directory, or a label file that selects one format in its directory.

    Several paths give a `JoinedDataset`.
    Errors and warnings go to `issues`; by default, the first error is raised. With `use_images=False`, images
    may be missing and are not opened, unless the boxes are normalized.
    """
    paths, issues = list_paths(data), issues or IssueCollector()
    if len(paths) == 1:
        return _read_dataset(paths[0], issues, use_images)
    if not paths or len({path.resolve() for path in paths}) < len(paths):
        raise KerbsightError(f"`data` must name one or more distinct datasets, got {list(map(str, paths))}")
    members = []
    for path in paths:
        member_issues = IssueCollector(issues.collect_errors)
        members.append(_read_dataset(path, member_issues, use_images))
        issues.issues += member_issues.issues
    return JoinedDataset(members)


def _read_dataset(path: Path, issues: IssueCollector, use_images: bool) -> Dataset:
    file_index, dataset_format, files = _detect_format(path, issues)
    if path.is_dir() and files[0].suffix.lower() in (".xml", ".json"):
        for file in set(file_index.list_files(files[0].suffix.lower())) - set(files):
            if not file.stat().st_size:
                issues.add_error("label", FileError(file, None, "is empty; its export may have failed"))
    labels = dataset_format.read_labels(file_index, files, issues)
    if not labels.records and not issues.collect_errors:
        raise KerbsightError(f"{path} is in the {dataset_format.name} format, but has no labeled images")
    samples = build_samples(file_index, labels, issues, use_images) if labels.records else {}
    splits: dict[Sample, set[str]] = defaultdict(set)
    for record, sample in samples.items():
        splits[sample] |= record.splits
    if not issues.collect_errors:
        issues.log_summary()
    skip_reasons = (SKIP_REASONS_BY_ISSUE_TYPE.get(issue.kind) for issue in issues.issues)
    skipped_counts = Counter(filter(None, skip_reasons))
    id_tables = _build_id_tables(labels, samples)
    name, protocol = dataset_format.name, dataset_format.protocol
    return Dataset(path, splits, name, protocol, labels.class_names, id_tables, skipped_counts)


def _build_id_tables(labels: ParsedAnnotations, samples: dict[ImageRecord, Sample]) -> list[IdTable]:
    tables = {source: IdTable(source, {}, categories) for source, categories in labels.category_ids.items()}
    for record, sample in samples.items():
        if record.image_id is not None:
            tables[record.source].images[record.image_id] = sample
    return list(tables.values())


def _detect_format(path: Path, issues: IssueCollector) -> tuple[FileIndex, DatasetFormat, list[Path]]:
    if not path.exists():
        raise KerbsightError(f"{path}: no such file or directory")
    if path.is_file():
        file_index = FileIndex(path.parent)
        for dataset_format in FORMATS_BY_SUFFIX.get(path.suffix.lower(), ()):
            files = dataset_format.find_files(file_index)
            # A per-image label file selects all files of its format; any other selects only itself.
            if files and (dataset_format is VOC or (dataset_format is YOLO and path not in files)):
                return file_index, dataset_format, files
            if path in files:
                return file_index, dataset_format, files if dataset_format is LABELME else [path]
        raise FileError(path, None, f"not a label file of {_describe_known_formats()}")
    if path.resolve().name.lower() == LABEL_DIRECTORY:
        root = get_parent_directory(path)
        return FileIndex(root), KITTI, [root / path.resolve().name]
    file_index = FileIndex(path)
    matches = _match_formats(file_index, FORMATS)
    secondary_matches = _match_formats(file_index, SECONDARY_FORMATS)
    for dataset_format, files in secondary_matches if matches else ():
        message = f"these {dataset_format.name} labels are read only if this file is the dataset path"
        issues.add_warning("format", files[0], None, message)
    matches = matches or secondary_matches
    if len(matches) > 1:
        choices = "".join(
            f"\n  {dataset_format.name}: {file}"
            for dataset_format, files in matches
            for file in (files if len(files) <= 4 else files[:1])
        )
        raise KerbsightError(f"{path} can be read in {len(matches)} ways. Pass one of these paths:{choices}")
    if not matches:
        empty_files = [file for file in file_index.list_files(".json", ".xml") if not file.stat().st_size]
        cause = f"; {empty_files[0]} is empty" if empty_files else ""
        raise KerbsightError(f"{path} contains no labels of {_describe_known_formats()}{cause}")
    return file_index, *matches[0]


def _match_formats(
    file_index: FileIndex, formats: Iterable[DatasetFormat]
) -> list[tuple[DatasetFormat, list[Path]]]:
    return [(candidate, files) for candidate in formats if (files := candidate.find_files(file_index))]


def _describe_known_formats() -> str:
    return f"a known format ({', '.join(known.name for known in (*FORMATS, *SECONDARY_FORMATS))})"
