"""Conversion of a dataset to the KITTI, VOC, YOLO or COCO format."""

import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import yaml

from kerbsight.data.dataset import OTHER_TASKS_SPLIT, Dataset
from kerbsight.data.formats import kitti, voc, yolo
from kerbsight.data.formats.coco import CocoDocument
from kerbsight.data.formats.records import BoxAnnotation
from kerbsight.structures.class_map import BACKGROUND_LABEL, IGNORE_LABEL, ClassMap, find_case_variants
from kerbsight.structures.kitti_classes import DONT_CARE
from kerbsight.structures.sample import CROWD, DIFFICULT, REGULAR, Sample
from kerbsight.utils.image_io import read_image_header
from kerbsight.utils.progress import track_progress

SPLITS = ("train", "val", "test")
UNSPLIT = "all"


class ExportRecord(NamedTuple):
    """One image to write. `stem` is unique in the output; `size` is (width, height)."""

    sample: Sample
    stem: str
    size: tuple[int, int]
    split: str
    annotations: list[BoxAnnotation]

    @property
    def file_name(self) -> str:
        return self.stem + self.sample.path.suffix


class DatasetWriter:
    """Writes files below `root`, and counts in `loss_counts` what the format cannot represent."""

    def __init__(self, root: Path, names: list[str], category_ids: dict[str, int] | None) -> None:
        self.root, self.names, self.category_ids = root, names, category_ids
        self.loss_counts: Counter[str] = Counter()

    def prepare_path(self, relative_path: str) -> Path:
        """Create the parent directories of `relative_path`, and return its path below the root."""
        (self.root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        return self.root / relative_path

    def write_text(self, relative_path: str, text: str) -> None:
        self.prepare_path(relative_path).write_text(text, encoding="utf-8", newline="\n")

    def copy_images(
        self, records: list[ExportRecord], get_directory: Callable[[ExportRecord], str]
    ) -> Iterator[ExportRecord]:
        """Copy the image of each record into its directory, and yield the record."""
        with track_progress("writing") as on_progress:
            for index, record in enumerate(records):
                output_path = self.prepare_path(f"{get_directory(record)}/{record.file_name}")
                shutil.copyfile(record.sample.path, output_path)
                on_progress(index / len(records), "")
                yield record

    def write_split_lists(self, directory: str, records: list[ExportRecord]) -> None:
        for split in SPLITS:
            if stems := [record.stem for record in records if record.split == split]:
                self.write_text(f"{directory}/{split}.txt", "\n".join(stems) + "\n")


def write_dataset(
    dataset: Dataset, classes: ClassMap, format_name: str, root: Path
) -> tuple[int, int, dict[str, int]]:
    """Write `dataset` below `root`. Return the image count, the box count and a count of each loss."""
    records = _build_export_records(dataset, classes)
    annotations = [annotation for record in records for annotation in record.annotations]
    names = list(classes.classes)
    if any(annotation.name == DONT_CARE for annotation in annotations):
        names.append(DONT_CARE)
    writer = DatasetWriter(root, names, _find_category_ids(dataset, names))
    WRITERS[format_name](records, writer)
    losses = writer.loss_counts
    if format_name != "kitti":
        occluded = (annotation.occlusion + annotation.truncation > 0 for annotation in annotations)
        losses["boxes lose their occlusion and truncation"] = sum(occluded)
    if format_name != "coco":
        losses["boxes lose the area of their outline"] = sum(map(_has_outline_area, annotations))
    if format_name in ("kitti", "voc"):
        case_variants = find_case_variants(annotation.name for annotation in annotations)
        losses["class names that differ only in case will be read as one class"] = len(case_variants)
    losses["images lose their drive"] = sum(record.sample.sequence_id is not None for record in records)
    partial_count = sum(bool(record.sample.find_unlabeled_classes(classes)) for record in records)
    losses["images will count as background for classes that their dataset does not label"] = partial_count
    renamed_count = sum(record.stem != record.sample.path.stem for record in records)
    losses["images are renamed, to be unique and safe"] = renamed_count
    omitted_count = len(dataset.samples) - len(records)
    losses["images are left out, since they must not train and no split can hold them"] = omitted_count
    return len(records), len(annotations), {loss: count for loss, count in losses.items() if count}


def _has_outline_area(annotation: BoxAnnotation) -> bool:
    left, top, right, bottom = annotation.box
    return abs(annotation.area - (right - left) * (bottom - top)) > 1


def _find_category_ids(dataset: Dataset, names: list[str]) -> dict[str, int] | None:
    """Return the source's COCO ids of `names`, if its files agree on a distinct integer for each."""
    pairs = {pair for table in dataset.id_tables for pair in table.categories.items()}
    ids = {name: int(category_id) for category_id, name in sorted(pairs) if category_id.isdecimal()}
    is_consistent = len(pairs) == len(ids) == len(set(ids.values()))
    return {name: ids[name] for name in names} if is_consistent and ids.keys() >= set(names) else None


def _build_export_records(dataset: Dataset, classes: ClassMap) -> list[ExportRecord]:
    split_samples = dict(dataset.predefined_splits)
    if dataset.predefined_val or len({sample.sequence_id for sample in dataset.samples}) > 1:
        # Sequence ids are not written, so the split by sequence is written explicitly.
        split_samples |= {name: dataset.get_split(name) for name in ("train", "val")}
    else:
        split_samples.pop("val", None)
    splits = {sample: name for name in ("test", "train", "val") for sample in split_samples.get(name, [])}
    records, used_stems = [], {"classes", *SPLITS}
    # Without their sequence id or their original split, these would be read back as training images.
    other_tasks = set(dataset.predefined_splits.get(OTHER_TASKS_SPLIT, []))
    named_splits = (samples for name, samples in dataset.predefined_splits.items() if name != "trainval")
    listed = {sample for samples in named_splits for sample in samples}
    has_val = "val" in split_samples
    for sample in dataset.samples:
        is_excluded = sample in other_tasks or (has_val and (sample.sequence_id or sample in listed))
        if is_excluded and sample not in splits:
            continue
        stem = base_stem = re.sub(r'[\x00-\x1f\\/:*?<>|,;"\'#]|^\s|\s$', "_", sample.path.stem)
        while stem.casefold() in used_stems:
            stem = f"{base_stem}_{len(used_stems)}" if stem == base_stem else f"{stem}_"
        used_stems.add(stem.casefold())
        columns = (sample.boxes, sample.object_types, sample.truncation, sample.occlusion, sample.areas)
        rows = zip(classes.encode(sample.names), *(column.tolist() for column in columns), strict=True)
        annotations = [
            BoxAnnotation(DONT_CARE, box, object_type=CROWD)
            if label == IGNORE_LABEL
            else BoxAnnotation(classes.classes[label], box, None, *attributes)
            for label, box, *attributes in rows
            if label != BACKGROUND_LABEL
        ]
        size = read_image_header(sample.path).size
        records.append(ExportRecord(sample, stem, size, splits.get(sample, UNSPLIT), annotations))
    return records


def _write_kitti(records: list[ExportRecord], writer: DatasetWriter) -> None:
    for record in writer.copy_images(records, lambda record: "training/image_2"):
        annotations = [
            annotation if annotation.object_type == REGULAR else annotation._replace(name=DONT_CARE)
            for annotation in record.annotations
        ]
        lines = list(map(kitti.format_annotation, annotations))
        writer.write_text(f"training/label_2/{record.stem}.txt", "".join(lines))
        for original, written, line in zip(record.annotations, annotations, lines, strict=True):
            if original.name != written.name:
                writer.loss_counts["difficult objects and crowds become DontCare"] += 1
            if line.split()[0] != written.name:
                writer.loss_counts["class names get _ for spaces and separators"] += 1
    # KITTI's official test.txt lists other images under the same names, so that name is avoided.
    writer.write_split_lists("ImageSets", records)
    if (test_list := writer.root / "ImageSets/test.txt").exists():
        test_list.rename(test_list.with_name(kitti.LABELED_TEST_LIST))


def _add_children(parent: Element, **children: object) -> Element:
    for tag, text in children.items():
        SubElement(parent, tag).text = re.sub(r"[\x00-\x1f]", "_", str(text))
    return parent


def _write_voc(records: list[ExportRecord], writer: DatasetWriter) -> None:
    for record in writer.copy_images(records, lambda record: "JPEGImages"):
        root = _add_children(Element("annotation"), filename=record.file_name)
        _add_children(SubElement(root, "size"), width=record.size[0], height=record.size[1], depth=3)
        for annotation in record.annotations:
            element, difficult = SubElement(root, "object"), int(annotation.object_type != REGULAR)
            _add_children(element, name=annotation.name, pose="Unspecified", truncated=0, difficult=difficult)
            left, top, right, bottom = annotation.box
            corners = (f"{value:.2f}".removesuffix(".00") for value in (left + 1, top + 1, right, bottom))
            _add_children(SubElement(element, "bndbox"), **dict(zip(voc.CORNERS, corners, strict=True)))
            if annotation.object_type == CROWD and annotation.name != DONT_CARE:
                writer.loss_counts["crowds become difficult objects"] += 1
        indent(root)
        writer.write_text(f"Annotations/{record.stem}.xml", tostring(root, "unicode") + "\n")
    writer.write_split_lists("ImageSets/Main", records)


def _write_yolo(records: list[ExportRecord], writer: DatasetWriter) -> None:
    labels = {name: label for label, name in enumerate(writer.names) if name != DONT_CARE}
    if all(record.split == UNSPLIT for record in records):
        records = [record._replace(split="train") for record in records]
    for record in writer.copy_images(records, lambda record: f"images/{record.split}"):
        lines = (
            yolo.format_annotation(labels[annotation.name], annotation.box, record.size)
            for annotation in record.annotations
            if annotation.object_type != CROWD
        )
        writer.write_text(f"labels/{record.split}/{record.stem}.txt", "".join(lines))
        object_types = [annotation.object_type for annotation in record.annotations]
        writer.loss_counts["crowds and ignore regions are left out"] += object_types.count(CROWD)
        writer.loss_counts["difficult objects become plain ones"] += object_types.count(DIFFICULT)
    used_splits = {record.split for record in records}
    split_paths = {split: f"images/{split}" for split in SPLITS if split in used_splits}
    config = {**split_paths, "names": {label: name for name, label in labels.items()}}
    writer.write_text("data.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def _write_coco(records: list[ExportRecord], writer: DatasetWriter) -> None:
    documents: dict[str, CocoDocument] = defaultdict(lambda: CocoDocument(writer.names, writer.category_ids))
    for record in writer.copy_images(records, lambda record: record.split):
        documents[record.split].add_image(record.file_name, record.size, record.annotations)
    for split, document in documents.items():
        writer.write_text(f"annotations/instances_{split}.json", document.to_json())


WRITERS = {"kitti": _write_kitti, "voc": _write_voc, "yolo": _write_yolo, "coco": _write_coco}
