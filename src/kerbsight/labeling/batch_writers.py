"""Writing the selected frames and their pre-labels in a labeling tool's format."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from kerbsight.data.formats.records import BoxAnnotation
from kerbsight.data.formats.writers import UNSPLIT, WRITERS, DatasetWriter, ExportRecord
from kerbsight.data.prelabel_manifest import MANIFEST_FILE, PrelabeledFrame, PrelabelManifest
from kerbsight.labeling.candidates import Candidate
from kerbsight.structures.detections import Detections
from kerbsight.structures.sample import Sample
from kerbsight.utils.image_io import read_image_header

BATCH_FORMATS = ("cvat", "label-studio", "coco", "yolo")
IMAGE_DIRECTORY = "images"


def write_batch(
    root: Path,
    frames: Sequence[tuple[Candidate, Detections]],
    format_name: str,
    model_name: str,
    batch_name: str,
) -> None:
    """Write the images, their pre-labels and the manifest. `batch_name` is the final name of `root`."""
    entries, records = {}, []
    for candidate, prelabels in sorted(frames, key=lambda pair: pair[0].frame.stem):
        stem, source, seconds = candidate.frame
        entries[stem] = entry = PrelabeledFrame(
            source=_escape_surrogates(str(source)),
            seconds=seconds,
            names=prelabels.names,
            boxes=prelabels.boxes.astype(float).round(2).tolist(),
            scores=prelabels.scores.astype(float).round(3).tolist(),
        )
        rows = zip(entry.names, entry.boxes, entry.scores, strict=True)
        annotations = [BoxAnnotation(name, box, score=score) for name, box, score in rows]
        # The writers read only the sample's path.
        sample = Sample(candidate.image_path, np.zeros((0, 4)), *np.zeros((5, 0)))
        records.append(ExportRecord(sample, stem, read_image_header(sample.path).size, UNSPLIT, annotations))
    writer = DatasetWriter(root, list(frames[0][1].classes), None)
    if format_name == "cvat":
        _write_cvat(records, writer)
    elif format_name == "label-studio":
        _write_label_studio(records, writer, model_name, batch_name)
    else:
        WRITERS[format_name](records, writer)
    manifest = PrelabelManifest(model=_escape_surrogates(model_name), frames=entries)
    writer.write_text(MANIFEST_FILE, manifest.model_dump_json())


def _escape_surrogates(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()


def _write_xml(writer: DatasetWriter, name: str, root: Element) -> None:
    indent(root)
    writer.write_text(name, tostring(root, "unicode") + "\n")


def _write_cvat(records: list[ExportRecord], writer: DatasetWriter) -> None:
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    task = SubElement(SubElement(root, "meta"), "task")
    SubElement(task, "size").text = str(len(records))
    SubElement(task, "mode").text = "annotation"
    labels = SubElement(task, "labels")
    for name in writer.names:
        SubElement(SubElement(labels, "label"), "name").text = name
    for index, record in enumerate(writer.copy_images(records, lambda record: IMAGE_DIRECTORY)):
        width, height = map(str, record.size)
        image = SubElement(root, "image", id=str(index), name=record.file_name, width=width, height=height)
        for annotation in record.annotations:
            corners = dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, annotation.box), strict=True))
            SubElement(image, "box", corners, label=annotation.name, source="auto", occluded="0", z_order="0")
    _write_xml(writer, "annotations.xml", root)


def _write_label_studio(
    records: list[ExportRecord], writer: DatasetWriter, model_name: str, batch_name: str
) -> None:
    tasks = []
    for record in writer.copy_images(records, lambda record: IMAGE_DIRECTORY):
        path = quote(f"{batch_name}/{IMAGE_DIRECTORY}/{record.file_name}", errors="surrogateescape")
        regions = [_format_region(record, index) for index in range(len(record.annotations))]
        prediction = {"model_version": model_name, "result": regions}
        tasks.append({"data": {"image": f"/data/local-files/?d={path}"}, "predictions": [prediction]})
    writer.write_text("tasks.json", json.dumps(tasks))
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image")
    control = SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in writer.names:
        SubElement(control, "Label", value=name)
    _write_xml(writer, "labeling-config.xml", view)


def _format_region(record: ExportRecord, index: int) -> dict[str, Any]:
    annotation = record.annotations[index]
    left, top, right, bottom = (100 * np.divide(annotation.box, record.size * 2)).tolist()
    box = {"x": left, "y": top, "width": right - left, "height": bottom - top, "rotation": 0}
    return {
        "id": f"region{index}",
        "type": "rectanglelabels",
        "from_name": "label",
        "to_name": "image",
        "original_width": record.size[0],
        "original_height": record.size[1],
        "score": annotation.score,
        "value": box | {"rectanglelabels": [annotation.name]},
    }
