"""The format-independent records that readers return, and the parsing helpers that they use."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kerbsight.data.formats.file_index import FileIndex
from kerbsight.data.issues import IssueCollector
from kerbsight.structures.class_map import find_case_variants
from kerbsight.structures.sample import REGULAR
from kerbsight.utils.errors import FileError


class BoxAnnotation(NamedTuple):
    """One object. `box` is (left, top, right, bottom); `line` is its line number in the label file."""

    name: str
    box: Sequence[float]
    line: int | None = None
    object_type: int = REGULAR
    truncation: float = 0
    occlusion: float = 0
    area: float = math.nan
    score: float = math.nan


@dataclass(eq=False)
class ImageRecord:
    """The annotations of one image, read from the label file `source`."""

    image_name: str
    """The name as the label file writes it, with or without a suffix."""
    source: Path
    annotations: list[BoxAnnotation]
    line: int | None = None
    size: tuple[float, float] | None = None
    """The image's (width, height) according to the label file."""
    is_normalized: bool = False
    """Whether boxes are in normalized coordinates, from 0 to 1."""
    splits: set[str] = field(default_factory=set)
    sequence_id: str | None = None
    image_id: str | None = None
    """The COCO image id, which is unique only within `source`."""
    fallback_name: str | None = None
    """The name to look up if no image matches `image_name`."""
    video: str | None = None

    @property
    def has_dedicated_file(self) -> bool:
        """Whether `source` is named after this image, and labels no other."""
        return self.source.stem == self.image_name


@dataclass
class ParsedAnnotations:
    """The content of a dataset's label files, before it is matched with images."""

    records: list[ImageRecord]
    class_names: list[str] = field(default_factory=list)
    """The classes that the files declare, in their order."""
    category_ids: dict[Path, dict[str, str]] = field(default_factory=dict)
    """The class name of each category id, by label file."""
    split_sources: list[tuple[str, Path]] = field(default_factory=list)
    """Pairs of a split and an image directory or image list. Their images without labels are background."""
    external_indexes: list[FileIndex] = field(default_factory=list)
    """Directories outside the data directory that the label files refer to."""

    def declare_classes(self, names: Iterable[str]) -> None:
        """Add one file's classes. Names that differ only in case are distinct if one file declares both."""
        names = list(dict.fromkeys(names))
        case_variants, known = find_case_variants(names), {name.casefold() for name in self.class_names}
        added = [name for name in names if name in case_variants or name.casefold() not in known]
        self.class_names = list(dict.fromkeys([*self.class_names, *added]))


class DatasetFormat(NamedTuple):
    """An annotation format's reader, and the name of its default evaluation protocol."""

    name: str
    find_files: Callable[[FileIndex], list[Path]]
    """Returns the paths that identify this format; empty if the directory does not contain it."""
    read_labels: Callable[[FileIndex, list[Path], IssueCollector], ParsedAnnotations]
    """Parses the paths that `find_files` returned."""
    protocol: str


def parse_float(value: Any) -> float:
    """Return `value`, which may have a decimal comma, as a float. Raise ValueError unless it is finite."""
    if isinstance(value, str) and "," in value:
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", value.strip()):
            raise ValueError(f"the comma in {value} may be a decimal comma or a thousands separator")
        value = value.replace(",", ".")
    parsed = float(value)
    if not math.isfinite(parsed):
        raise ValueError(f"{value} is not a finite number")
    return parsed


def normalize_class_name(value: Any) -> str:
    """Return `value` in NFC, with control characters and runs of whitespace replaced by one space."""
    name = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", unicodedata.normalize("NFC", str(value))).split())
    if value is None or not name:
        raise ValueError("a class has no name")
    return name


def rename_duplicates[Id](names: Mapping[Id, str], path: Path, issues: IssueCollector) -> dict[Id, str]:
    """Append the class id to a name that an earlier class has, so that both classes stay distinct."""
    renamed: dict[Id, str] = {}
    seen: set[str] = set()
    for class_id, name in names.items():
        renamed[class_id] = f"{name}_{class_id}" if name in seen else name
        if name in seen:
            message = f"class {class_id} repeats the name '{name}', and is read as '{renamed[class_id]}'"
            issues.add_warning("names", path, None, message)
        seen.add(name)
    return renamed


def parse_bool(flag: Any) -> bool:
    """Return whether `flag` is 1, true or yes, in any letter case."""
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def compute_bounding_box(points: Sequence[float]) -> list[float]:
    """Return (left, top, right, bottom) around `points`, a flat sequence x1, y1, x2, y2, ..."""
    xs, ys = points[0::2], points[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]


def rotate_box(box: Sequence[float], degrees: float, pivot: Sequence[float] | None = None) -> list[float]:
    """Return the axis-aligned box around `box` rotated clockwise about `pivot` (default: its center)."""
    left, top, right, bottom = box
    if not degrees:
        return [left, top, right, bottom]
    pivot_x, pivot_y = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - pivot_x, y - pivot_y) for x in (left, right) for y in (top, bottom)]
    corners = [(pivot_x + x * cos - y * sin, pivot_y + x * sin + y * cos) for x, y in offsets]
    return compute_bounding_box([coordinate for corner in corners for coordinate in corner])


def compute_ellipse_box(center: Sequence[float], radii: Sequence[float], degrees: float = 0) -> list[float]:
    """Return the axis-aligned box around an ellipse that is rotated about its center."""
    (x, y), (radius_x, radius_y) = center, radii
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return [x - half_width, y - half_height, x + half_width, y + half_height]


@contextmanager
def translate_parse_errors(path: Path, line: int | None, context: str = "") -> Iterator[None]:
    """Convert a missing or malformed field into a FileError whose reason starts with `context`."""
    try:
        yield
    except KeyError as error:
        raise FileError(path, line, f"{context}{error} is missing") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise FileError(path, line, f"{context}invalid value: {error}") from None
