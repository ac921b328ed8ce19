"""Resolution of an image record to its image file or video frame."""

import logging
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import cv2

from kerbsight.data.formats.file_index import FileIndex, find_case_insensitive
from kerbsight.data.formats.path_index import (
    IGNORED_COMPONENTS,
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    PathComponents,
    compute_identity,
    make_absolute,
    split_path,
)
from kerbsight.data.formats.records import ImageRecord, ParsedAnnotations
from kerbsight.data.formats.split_names import SPLIT_WORDS
from kerbsight.utils.annotated_media import AnnotatedMediaGuard
from kerbsight.utils.errors import FileError
from kerbsight.utils.image_io import IMAGE_SUFFIXES
from kerbsight.utils.progress import track_progress
from kerbsight.utils.video_io import VIDEO_SUFFIXES, VideoFile, get_frame_filename, is_video

logger = logging.getLogger(__name__)

MAX_PARENT_LEVELS = 3
MAX_UNINDEXED_CANDIDATES = 8


class ImageResolver:
    """Looks up the image of a record among `images`, the image files that were indexed for the dataset."""

    def __init__(self, file_index: FileIndex, labels: ParsedAnnotations) -> None:
        records = labels.records
        self._videos = file_index.list_files(*VIDEO_SUFFIXES)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._by_identity: dict[tuple[PathComponents, str], list[Path]] = defaultdict(list)
        self._by_directory: dict[str, dict[str, list[Path]]] = {}
        self._identify_directory = cache(lambda path: compute_identity(f"{make_absolute(path)}/_")[:-1])
        names = [(record, split_path(name)) for record in records for name in _list_candidate_names(record)]
        self.images = _list_images(file_index, labels, {parts[-1] for _, parts in names})
        for path in self.images:
            stem = split_path(path.name)[-1]
            self._by_name[stem].append(path)
            self._by_identity[self._identify_directory(path.parent), stem].append(path)
        self._directory_names = {name for directory, _ in self._by_identity for name in directory}
        self._named_directories = {parts[-2] for _, parts in names if len(parts) > 1} - IGNORED_COMPONENTS
        self._paired_directories = {
            record.source.parent
            for record, parts in names
            if len(parts) == 1 and self._get_paired_images(record, parts[0])
        }

    def find_image(self, record: ImageRecord) -> Path | None:
        """Return the image that has the record's name and best matches its path, or None."""
        for name in _list_candidate_names(record):
            *directories, stem = split_path(name)
            is_paired = record.has_dedicated_file and not directories
            candidates = self._get_paired_images(record, stem) if is_paired else []
            if not candidates and stem in self._by_name:
                candidates = [
                    path
                    for path in self._select_candidates(record, directories, stem)
                    if not self._has_directory_conflict(record, directories, path)
                ]
            if len(candidates) == 1:
                return candidates[0]
            if candidates:
                return _select_best_match(record, name, directories, candidates)
        return None

    def _get_paired_images(self, record: ImageRecord, stem: str) -> list[Path]:
        """Return the images named `stem` in the label file's directory or the parallel image directory."""
        return self._by_identity.get((self._identify_directory(record.source.parent), stem), [])

    def _has_directory_conflict(self, record: ImageRecord, directories: list[str], image: Path) -> bool:
        """Whether `image` belongs to another split or sequence, although it has the right file name."""
        label_directory, image_directory = map(self._identify_directory, (record.source.parent, image.parent))
        if directories and directories[-1] not in IGNORED_COMPONENTS:
            return directories[-1] not in image_directory and (
                directories[-1] in self._directory_names
                or image.parent.name.casefold() in self._named_directories
            )
        if record.source.parent in self._paired_directories:
            return image_directory[: len(label_directory)] != label_directory
        split_words = SPLIT_WORDS.keys() - (set(label_directory) & set(image_directory))
        label_splits = {SPLIT_WORDS[name] for name in label_directory if name in split_words}
        image_splits = {SPLIT_WORDS[name] for name in image_directory if name in split_words}
        has_both_splits = bool(label_splits and image_splits)
        return record.has_dedicated_file and has_both_splits and label_splits != image_splits

    def _select_candidates(self, record: ImageRecord, directories: list[str], stem: str) -> list[Path]:
        """Return the images named `stem`; if there are many, those in the record's rarest directory."""
        if len(self._by_name[stem]) <= MAX_UNINDEXED_CANDIDATES:
            return self._by_name[stem]
        if stem not in self._by_directory:
            self._by_directory[stem] = defaultdict(list)
            for path in self._by_name[stem]:
                for directory in _get_directory_names(path):
                    self._by_directory[stem][directory].append(path)
        names = [*directories, *sorted(_get_directory_names(record.source))]
        groups = map(self._by_directory[stem].get, names)
        return min(filter(None, groups), key=len, default=self._by_name[stem])

    def find_video_frame(self, record: ImageRecord) -> tuple[Path, int] | None:
        """Return the video and frame index for a record named frame_000012 or VIDEO_000012, or None."""
        match = re.fullmatch(r"(.*?)[-_]?(\d{1,9})", split_path(record.image_name)[-1])
        if not match:
            return None
        source = Path((record.video or "").replace("\\", "/"))
        video_stems = {source.stem.casefold()} if is_video(source) else {match[1], source.stem.casefold()}
        nearby_videos = [video for video in self._videos if video.parent in record.source.parents]
        videos = [video for video in self._videos if video.stem.casefold() in video_stems]
        if not videos and is_video(source):
            reason = f"neither an image named {record.image_name} nor its video, {source.name}, exists"
            raise FileError(record.source, record.line, reason)
        if not videos and match[1] == "frame":
            videos = nearby_videos or self._videos
        videos = [video for video in videos if video in nearby_videos] or videos
        if len(videos) > 1:
            reason = f"{record.image_name} may be a frame of {videos[0]} or of {videos[1]}"
            raise FileError(record.source, record.line, reason)
        return (videos[0], int(match[2])) if videos else None


class ExtractedFrames:
    """The labeled frames of one video as temporary image files, which are deleted with this object."""

    def __init__(self, video: Path, frame_indices: set[int]) -> None:
        AnnotatedMediaGuard().reject_annotated(video)
        self._directory = tempfile.TemporaryDirectory(prefix="kerbsight-")
        self.name = str(video)
        self.paths: dict[int, Path] = {}
        with track_progress(f"reading {video.name}") as on_progress:
            for index, _, image in VideoFile(video).read_frames(frame_indices):
                self.paths[index] = self._directory.name / get_frame_filename(video, index)
                cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 98])[1].tofile(self.paths[index])
                on_progress(len(self.paths) / len(frame_indices), "")
                if len(self.paths) == len(frame_indices):
                    break


def _list_images(file_index: FileIndex, labels: ParsedAnnotations, stems: set[str]) -> list[Path]:
    """Return the images of the external indexes and of the first root that has one of the `stems`."""
    images = [path for external in labels.external_indexes for path in external.list_files(*IMAGE_SUFFIXES)]
    for root_index in [file_index] if images else _iter_image_roots(file_index, labels.records):
        root_images = root_index.list_files(*IMAGE_SUFFIXES)
        if any(split_path(path.name)[-1] in stems for path in root_images):
            if root_index is not file_index:
                logger.info(f"No labeled image is in {file_index.root}; using those in {root_index.root}")
            images += root_images
            break
    if not labels.external_indexes:
        return images
    return list({make_absolute(path): path for path in images}.values())


def _iter_image_roots(file_index: FileIndex, records: list[ImageRecord]) -> Iterator[FileIndex]:
    """Yield the roots to search: the dataset, then image directories up to MAX_PARENT_LEVELS above it."""
    yield file_index
    if file_index.list_files(*VIDEO_SUFFIXES):
        return
    root, label_directory = file_index.root.resolve(), records[0].source.parent.resolve()
    for directory in (label_directory, *label_directory.parents)[: MAX_PARENT_LEVELS + 1]:
        if directory.name.lower() in LABEL_DIRECTORIES and not directory.parent.is_relative_to(root):
            yield FileIndex(directory.parent)
        for name in IMAGE_DIRECTORIES:
            if (image_directory := find_case_insensitive(directory, name)) and image_directory.is_dir():
                yield FileIndex(image_directory)


def _list_candidate_names(record: ImageRecord) -> list[str]:
    """Return the names to look up, in order. Web-based tools percent-encode them."""
    names = [record.image_name, *([record.fallback_name] if record.fallback_name else [])]
    return list(dict.fromkeys(form for name in names for form in (name, unquote(name))))


def _get_directory_names(path: Path) -> set[str]:
    return {part.casefold() for part in path.parts[:-1]}


def _select_best_match(
    record: ImageRecord, name: str, directories: list[str], candidates: list[Path]
) -> Path:
    """Rank `candidates` by the directories in `name`, then those of the label file, then its split."""
    hints = {record.sequence_id, record.source.stem.casefold().rpartition("_")[2], *record.splits}
    criteria = (set(directories), _get_directory_names(record.source), hints, set(IMAGE_DIRECTORIES))

    def score_match(path: Path) -> tuple[int, ...]:
        parts = _get_directory_names(path)
        match_counts = (len(parts & names) for names in criteria)
        return *match_counts, -len(parts), name.endswith(path.name), path.stem in name

    best, second, *_ = sorted(candidates, key=score_match, reverse=True)
    if score_match(second) == score_match(best):
        raise FileError(record.source, record.line, f"it may label {best} or {second}; remove or rename one")
    logger.debug(f"{record.source}: '{name}' matches {len(candidates)} images; using {best}")
    return best
