"""Conversion of any format's image records into validated samples."""

from collections import defaultdict
from itertools import compress
from pathlib import Path
from typing import NamedTuple, SupportsIndex

import numpy as np

from kerbsight.data.formats.file_index import FileIndex
from kerbsight.data.formats.image_lists import SplitMember, apply_split_sources
from kerbsight.data.formats.image_resolver import ExtractedFrames, ImageResolver
from kerbsight.data.formats.records import ImageRecord, ParsedAnnotations
from kerbsight.data.frame_names import parse_sequence_id
from kerbsight.data.issues import IssueCollector
from kerbsight.structures.boxes import apply_exif_orientation, compute_box_areas, compute_box_sizes
from kerbsight.structures.class_map import create_name_key
from kerbsight.structures.sample import Sample
from kerbsight.utils import limits
from kerbsight.utils.annotated_media import AnnotatedMediaGuard
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import FileError
from kerbsight.utils.image_io import TRANSPOSED_ORIENTATIONS, ImageHeader, read_image_header
from kerbsight.utils.video_io import get_frame_filename

OUT_OF_BOUNDS_TOLERANCE = 1.5
"""Pixels by which a box may exceed the image without a warning, due to rounding or 1-based indexing."""
ASPECT_TOLERANCE = 0.01


class ImageLocation(NamedTuple):
    path: Path
    """An image file or, if `frame_index` is set, a video."""
    frame_index: int | None = None


def build_samples(
    file_index: FileIndex, labels: ParsedAnnotations, issues: IssueCollector, use_images: bool
) -> dict[ImageRecord, Sample]:
    """Return the sample of each valid record. Records of the same image map to the same sample.

    With `use_images=False`, images may be missing and are not opened, unless the boxes are normalized.
    """
    use_images |= any(record.is_normalized for record in labels.records)
    image_issues = issues if use_images else IssueCollector(collect_errors=True)
    locations = _locate_images(file_index, labels, image_issues)
    records = []
    for record in dict.fromkeys([*labels.records, *locations]):
        if record.annotations or record not in locations or locations[record].frame_index is None:
            records.append(record)
            if not record.annotations and not record.has_dedicated_file:
                message = f"{record.image_name} has no boxes, so it is a background image"
                issues.add_warning("background", record.source, record.line, message)
        else:
            # An export lists every frame of a video, including those that nobody has annotated.
            message = f"{record.image_name} has no boxes, and is skipped"
            issues.add_warning("unlabelled", record.source, record.line, message)
    frames = _extract_frames(records, locations, issues) if use_images else {}
    name_key = create_name_key(labels.class_names)
    media_guard = AnnotatedMediaGuard()
    spellings: dict[str, str] = {}
    samples: dict[ImageRecord, Sample] = {}
    first_records: dict[object, ImageRecord] = {}
    for record in records:
        location = locations.get(record)
        path, key, has_image, video = _identify_image(file_index, record, location, frames.get(record))
        header = None
        if has_image and use_images:
            with issues.capture_errors("image"):
                header = read_image_header(path)
                media_guard.reject_annotated(path)
        with issues.capture_errors("label"):
            boxes, is_valid = _validate_boxes(record, header, issues)
            annotations = list(compress(record.annotations, is_valid))
            names = [spellings.setdefault(name_key(name), name) for name, *_ in annotations]
            declared_areas = np.array([annotation.area for annotation in annotations])
            sample = Sample(
                path=path,
                boxes=boxes[is_valid],
                names=np.array(names, dtype=str),
                truncation=np.array([annotation.truncation for annotation in annotations], dtype=float),
                occlusion=np.array([annotation.occlusion for annotation in annotations], dtype=float),
                object_types=np.array([annotation.object_type for annotation in annotations], dtype=int),
                areas=np.where(np.isnan(declared_areas), compute_box_areas(boxes[is_valid]), declared_areas),
                sequence_id=video or record.sequence_id or parse_sequence_id(path.name),
                key=key,
                has_image=has_image,
                temporary_directory=frames.get(record),
            )
            first_record = first_records.setdefault(location or record, record)
            first_sample = samples.get(first_record, sample)
            if first_sample is not sample and _list_objects(first_sample) != _list_objects(sample):
                reason = f"{record.image_name} has other boxes in {first_record.source}; pass only one file"
                raise FileError(record.source, record.line, reason)
            samples[record] = first_sample
    return samples


def _identify_image(
    file_index: FileIndex, record: ImageRecord, location: ImageLocation | None, frames: ExtractedFrames | None
) -> tuple[Path, str | None, bool, str | None]:
    """Return the sample's `path`, `key` and `has_image`, and its video's path relative to the root."""
    key = None if record.has_dedicated_file else record.image_name
    if not location:
        return Path(key.replace("\\", "/")) if key else record.source.with_suffix(""), key, False, None
    if location.frame_index is None:
        return location.path, key, True, None
    video = location.path.relative_to(file_index.root)
    name = video.with_name(get_frame_filename(location.path, location.frame_index).name)
    path = frames.paths[location.frame_index] if frames else name
    return path, name.as_posix(), frames is not None, video.as_posix()


def _locate_images(
    file_index: FileIndex, labels: ParsedAnnotations, issues: IssueCollector
) -> dict[ImageRecord, ImageLocation]:
    """Return each record's location. Apply `labels.split_sources`, which may add background records."""
    resolver = ImageResolver(file_index, labels)
    locations: dict[ImageRecord, ImageLocation] = {}
    for record in labels.records:
        with issues.capture_errors("missing image"):
            if path := resolver.find_image(record):
                locations[record] = ImageLocation(path)
            elif frame := resolver.find_video_frame(record):
                locations[record] = ImageLocation(*frame)
            else:
                reason = f"no image named {record.image_name} in {file_index.root}"
                raise FileError(record.source, record.line, reason)
    images = {record: path for record, (path, frame_index) in locations.items() if frame_index is None}
    used_paths = set(images.values())
    if labels.split_sources:
        paths: dict[SplitMember, Path] = {
            record: images.get(record, record.source) for record in labels.records
        }
        paths |= {path: path for path in resolver.images if path not in used_paths}
        for record, path in apply_split_sources(file_index.root, labels.split_sources, paths, issues).items():
            locations[record] = ImageLocation(path)
            used_paths.add(path)
    directories = {path.parent for path in used_paths}
    for path in resolver.images:
        if path not in used_paths and path.parent in directories:
            issues.add_warning("unlabelled", path, None, "has no labels, and is skipped")
    return locations


def _extract_frames(
    records: list[ImageRecord], locations: dict[ImageRecord, ImageLocation], issues: IssueCollector
) -> dict[ImageRecord, ExtractedFrames]:
    """Return the extracted frames of its video for each record that labels a video frame."""
    frames_by_video: dict[Path, dict[ImageRecord, int]] = defaultdict(dict)
    for record in records:
        if (location := locations.get(record)) and location.frame_index is not None:
            frames_by_video[location.path][record] = location.frame_index
    extracted = {}
    for video, frame_indices in frames_by_video.items():
        with issues.capture_errors("missing image"):
            frames = ExtractedFrames(video, set(frame_indices.values()))
            for record, index in frame_indices.items():
                if index not in frames.paths:
                    raise FileError(record.source, record.line, f"{video} has no frame {index}")
                extracted[record] = frames
    return extracted


def _validate_boxes(
    record: ImageRecord, header: ImageHeader | None, issues: IssueCollector
) -> tuple[Array, Array]:
    """Return the (N, 4) clipped boxes in pixels of the EXIF-oriented image, and an (N,) validity mask."""
    if len(record.annotations) > limits.MAX_BOXES_PER_IMAGE:
        reason = f"{record.image_name} has more than the limit of {limits.MAX_BOXES_PER_IMAGE:,} boxes"
        raise FileError(record.source, record.line, reason)
    boxes = np.array([annotation.box for annotation in record.annotations], dtype=np.float64).reshape(-1, 4)
    is_valid = compute_box_sizes(boxes).min(axis=1) > 0
    reasons = dict.fromkeys(np.nonzero(~is_valid)[0], "is empty or inverted")
    if header:
        unclipped = _convert_to_pixels(boxes, record, header, issues)
        boxes = unclipped.clip(0, header.size * 2)
        is_outside = is_valid & (compute_box_sizes(boxes) <= 0).any(axis=1)
        width, height = header.size
        reasons |= dict.fromkeys(np.flatnonzero(is_outside), f"lies outside the {width}x{height} image")
        is_valid &= ~is_outside
        is_clipped = (np.abs(unclipped - boxes) > OUT_OF_BOUNDS_TOLERANCE).any(axis=1)
        for index in np.flatnonzero(is_valid & is_clipped):
            message = f"{_describe_box(record, index)} exceeds the image bounds, and is clipped"
            issues.add_warning("clipped", record.source, record.annotations[index].line, message)
    for index, reason in sorted(reasons.items()):
        message = f"{_describe_box(record, index)} {reason}"
        issues.add_error("box", FileError(record.source, record.annotations[index].line, message))
    return boxes, is_valid


def _convert_to_pixels(
    boxes: Array, record: ImageRecord, header: ImageHeader, issues: IssueCollector
) -> Array:
    if record.is_normalized:
        return boxes * (header.size * 2)
    if not record.size or min(record.size) <= 0 or record.size == header.size:
        return boxes
    if header.orientation in TRANSPOSED_ORIENTATIONS and record.size == header.size[::-1]:
        # The labeling tool did not apply the EXIF orientation.
        return apply_exif_orientation(boxes, header.orientation, header.size)
    scale_x, scale_y = np.divide(header.size, record.size)
    mismatch = record.image_name + " is labeled as {:g}x{:g}, but is {}x{}".format(*record.size, *header.size)
    if abs(scale_x / scale_y - 1) > ASPECT_TOLERANCE:
        raise FileError(record.source, record.line, mismatch)
    issues.add_warning("scaled", record.source, record.line, f"{mismatch}, so its boxes are scaled")
    return boxes * (scale_x, scale_y, scale_x, scale_y)


def _describe_box(record: ImageRecord, index: SupportsIndex) -> str:
    annotation = record.annotations[index]
    coordinates = ", ".join(f"{coordinate:g}" for coordinate in annotation.box)
    return f"the {annotation.name} box ({coordinates}) of {record.image_name}"


def _list_objects(sample: Sample) -> list[tuple[str, list[float]]]:
    return sorted(zip(sample.names.tolist(), sample.boxes.round(1).tolist(), strict=True))
