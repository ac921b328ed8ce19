"""Writing the boxes of `detect` as JSONL, COCO, KITTI, YOLO or MOT, one frame at a time.

A writer replaces the earlier results of its inputs, and keeps those of other inputs.
"""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

from kerbsight.data.formats import kitti as kitti_format
from kerbsight.data.formats import yolo as yolo_format
from kerbsight.data.formats.coco import CocoDocument
from kerbsight.data.formats.records import BoxAnnotation
from kerbsight.inference.frames import SourceFrame, get_sequence_name
from kerbsight.inference.sources import is_recording
from kerbsight.structures.detections import Detections
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import FileError, KerbsightError
from kerbsight.utils.file_io import append_line, read_text, translate_write_errors
from kerbsight.utils.image_io import is_image
from kerbsight.utils.output_directory import OutputDirectory, list_generated_files
from kerbsight.utils.parsing import parse_json, read_json
from kerbsight.utils.video_io import get_frame_filename

JSONL_FILE = Path("detections.jsonl")
COCO_FILE = Path("detections.json")
COCO_JOURNAL = Path("detections.journal.jsonl")
"""A JSON document cannot be appended to, so the frames go here until COCO_FILE is written."""
CLASSES_FILE = Path("classes.txt")
IMAGE_TRACKS_FILE = Path("tracks.txt")
"""The MOT file of a directory of images."""

WriteCallback = Callable[[SourceFrame, Detections], None]


class ResultWriter(NamedTuple):
    """An output format. It declares its file names, so that conflicts are detected before inference."""

    shared_files: list[Path]
    get_result_name: Callable[[Path], Path]
    """Maps an input's name to the name of its result, which for a video is that of the first frame."""
    open: Callable[[OutputDirectory], AbstractContextManager[WriteCallback]]
    has_file_per_input: bool = True
    get_input_name: Callable[[Path], Path] = Path
    """Maps a file's name to that of the input which its result belongs to."""


def create_jsonl_writer(names: list[Path], classes: tuple[str, ...]) -> ResultWriter:
    return ResultWriter(
        [JSONL_FILE], lambda name: name, lambda directory: _open_jsonl(directory, JSONL_FILE, names), False
    )


def create_coco_writer(names: list[Path], classes: tuple[str, ...]) -> ResultWriter:
    @contextmanager
    def open_coco(directory: OutputDirectory) -> Iterator[WriteCallback]:
        try:
            with _open_jsonl(directory, COCO_JOURNAL, names) as write_frame:
                yield write_frame
        finally:
            if (directory.path / COCO_JOURNAL).exists():
                _merge_coco_journal(directory, classes)

    return ResultWriter([COCO_FILE, COCO_JOURNAL], _get_image_name, open_coco, False)


def create_kitti_writer(names: list[Path], classes: tuple[str, ...]) -> ResultWriter:
    def format_lines(frame: SourceFrame, detections: Detections) -> Iterator[str]:
        for name, score, box in _round_detections(detections):
            annotation = BoxAnnotation(name, box, truncation=-1, occlusion=-1, score=score)
            yield kitti_format.format_annotation(annotation)

    return _create_text_writer(names, format_lines, None)


def create_yolo_writer(names: list[Path], classes: tuple[str, ...]) -> ResultWriter:
    def format_lines(frame: SourceFrame, detections: Detections) -> Iterator[str]:
        height, width = frame.pixels.shape[:2]
        for label, box, score in zip(detections.labels, detections.boxes, detections.scores, strict=True):
            yield yolo_format.format_annotation(label, box, (width, height), score)

    return _create_text_writer(names, format_lines, "".join(f"{name}\n" for name in classes))


def create_mot_writer(names: list[Path], classes: tuple[str, ...]) -> ResultWriter:
    """Return a writer of one MOTChallenge file per sequence. Its frames and coordinates are 1-based."""
    # The frame indices of images run through all directories.
    first_indices: dict[Path, int] = {}
    for index, name in enumerate(name for name in names if not is_recording(name)):
        first_indices.setdefault(name.parent, index)

    @contextmanager
    def open_mot_files(directory: OutputDirectory) -> Iterator[WriteCallback]:
        open_name: Path | None = None
        file: io.FileIO

        def write_frame(frame: SourceFrame, detections: Detections) -> None:
            nonlocal open_name, file
            if (name := _get_mot_name(frame.name)) != open_name:
                stack.close()
                directory.remove(name)
                open_name, file = name, stack.enter_context(directory.open_for_append(name))
            number = frame.index + 1 - (first_indices[frame.name.parent] if is_image(frame.name) else 0)
            rows = [
                f"{number},{track_id},{left + 1:.2f},{top + 1:.2f},"
                f"{right - left:.2f},{bottom - top:.2f},{score},-1,-1,-1"
                for track_id, (_, score, (left, top, right, bottom)) in zip(
                    cast(Array, detections.track_ids), _round_detections(detections), strict=True
                )
            ]
            if rows:
                with translate_write_errors(directory.path / name):
                    append_line(file, "\n".join(rows))

        with ExitStack() as stack:
            yield write_frame

    return ResultWriter([], _get_mot_name, open_mot_files, get_input_name=get_sequence_name)


WRITER_FACTORIES = {
    "jsonl": create_jsonl_writer,
    "kitti": create_kitti_writer,
    "coco": create_coco_writer,
    "yolo": create_yolo_writer,
    "mot": create_mot_writer,
}


def format_jsonl_record(frame: SourceFrame, detections: Detections) -> str:
    height, width = frame.pixels.shape[:2]
    record = {"source": frame.name.as_posix(), "frame": frame.index, "width": width, "height": height}
    if frame.seconds is not None:
        record["seconds"] = round(frame.seconds, 4)
    items = [
        {"class": name, "score": score, "box": box} for name, score, box in _round_detections(detections)
    ]
    if detections.track_ids is not None:
        for item, track_id in zip(items, detections.track_ids.tolist(), strict=True):
            item["track_id"] = track_id
    return json.dumps(record | {"detections": items})


@contextmanager
def _open_jsonl(directory: OutputDirectory, name: Path, input_names: list[Path]) -> Iterator[WriteCallback]:
    path, replaced = directory.path / name, {input_name.as_posix() for input_name in input_names}
    if path.exists():
        with (
            directory.open_atomic(name) as temporary_path,
            temporary_path.open("w", encoding="utf-8") as output_file,
        ):
            retained = (record for record in _read_jsonl(path) if record["source"] not in replaced)
            output_file.writelines(f"{json.dumps(record)}\n" for record in retained)

    def write_frame(frame: SourceFrame, detections: Detections) -> None:
        with translate_write_errors(path):
            append_line(file, format_jsonl_record(frame, detections))

    with directory.open_for_append(name) as file:
        yield write_frame


def _read_jsonl(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        for line_number, line in enumerate(file, 1):
            if line.endswith("\n"):  # a power failure can leave a partial last line
                yield parse_json(line, path, line_number)


def _merge_coco_journal(directory: OutputDirectory, classes: tuple[str, ...]) -> None:
    """Move the journal's frames into COCO_FILE. The journal remains if that fails."""
    path, journal_path = directory.path / COCO_FILE, directory.path / COCO_JOURNAL
    images = _read_coco_images(path) if path.exists() else {}
    for record in _read_jsonl(journal_path):
        annotations = [
            BoxAnnotation(item["class"], item["box"], score=item["score"]) for item in record["detections"]
        ]
        file_name = _get_image_name(Path(record["source"]), record["frame"]).as_posix()
        images[file_name] = (record["width"], record["height"]), annotations
    earlier_classes = (annotation.name for _, annotations in images.values() for annotation in annotations)
    document = CocoDocument(list(dict.fromkeys([*classes, *earlier_classes])))
    for file_name, (size, annotations) in images.items():
        document.add_image(file_name, size, annotations)
    try:
        with directory.open_atomic(COCO_FILE) as temporary_path:
            temporary_path.write_text(document.to_json())
    except FileError as error:
        raise KerbsightError(f"{error}; the boxes so far are in {journal_path}") from error
    directory.remove(COCO_JOURNAL)


def _read_coco_images(path: Path) -> dict[str, tuple[tuple[int, int], list[BoxAnnotation]]]:
    """Return the image size and annotations by file name, from a document that `detect` wrote."""
    document = read_json(path)
    class_names = {category["id"]: category["name"] for category in document["categories"]}
    annotations: dict[int, list[BoxAnnotation]] = {image["id"]: [] for image in document["images"]}
    for annotation in document["annotations"]:
        left, top, width, height = annotation["bbox"]
        box, name = [left, top, left + width, top + height], class_names[annotation["category_id"]]
        annotations[annotation["image_id"]].append(BoxAnnotation(name, box, score=annotation["score"]))
    return {
        image["file_name"]: ((image["width"], image["height"]), annotations[image["id"]])
        for image in document["images"]
    }


def _create_text_writer(
    names: list[Path],
    format_lines: Callable[[SourceFrame, Detections], Iterator[str]],
    class_list: str | None,
) -> ResultWriter:
    """Return a writer of one text file per frame, and of `class_list` to CLASSES_FILE."""

    @contextmanager
    def open_text_files(directory: OutputDirectory) -> Iterator[WriteCallback]:
        def write_text(name: Path, text: str) -> None:
            with directory.open_atomic(name) as path:
                path.write_text(text, encoding="utf-8")

        if class_list is not None:
            _check_class_list(directory.path, names, class_list)
            write_text(CLASSES_FILE, class_list)
        yield lambda frame, detections: write_text(
            _get_text_name(frame.name, frame.index), "".join(format_lines(frame, detections))
        )

    return ResultWriter([] if class_list is None else [CLASSES_FILE], _get_text_name, open_text_files)


def _check_class_list(output_directory: Path, names: list[Path], class_list: str) -> None:
    """Raise if `class_list` would change the class indices of YOLO files that remain from other inputs."""
    path = output_directory / CLASSES_FILE
    if not path.exists() or read_text(path).splitlines() == class_list.splitlines():
        return
    replaced = {output_directory / _get_text_name(name) for name in names} | {path}
    for file in list_generated_files(output_directory) - replaced:
        first_frame_file = file.with_name(f"{file.stem.rpartition('_')[0]}_000000.txt")
        if file.suffix == ".txt" and first_frame_file not in replaced:
            raise KerbsightError(f"{path} lists other classes, which {file} uses; choose another `out`")


def _get_mot_name(name: Path) -> Path:
    return name.parent / IMAGE_TRACKS_FILE if is_image(name) else name.with_suffix(".txt")


def _get_text_name(name: Path, index: int = 0) -> Path:
    return _get_image_name(name, index).with_suffix(".txt")


def _get_image_name(name: Path, index: int = 0) -> Path:
    """Return `name` for an image, or the image file name of frame `index` for a video."""
    return name if is_image(name) else name.parent / get_frame_filename(name, index)


def _round_detections(detections: Detections) -> Iterator[tuple[str, float, list[float]]]:
    scores, boxes = detections.scores.astype(float).round(6), detections.boxes.astype(float).round(2)
    return zip(detections.names, scores.tolist(), boxes.tolist(), strict=True)
