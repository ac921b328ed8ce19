"""YOLO's class names, from a dataset YAML file or from a file with one name per line."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kerbsight.data.formats.file_index import FileIndex
from kerbsight.data.formats.records import normalize_class_name, rename_duplicates, translate_parse_errors
from kerbsight.data.formats.text_files import CLASS_NAME_FILES
from kerbsight.data.issues import IssueCollector
from kerbsight.utils import limits
from kerbsight.utils.errors import FileError
from kerbsight.utils.file_io import read_text
from kerbsight.utils.parsing import read_json

COMMENT_PATTERN = re.compile(r"\s*#\s*[^\s\d]")
TITLE_PATTERN = re.compile(
    r"(.*\b(classes|names|labels|categories)\b.*|class|name|label|class.name|.+:)", re.I
)
MAX_NUMBERED_CLASSES = 10_000


def find_name_files(file_index: FileIndex) -> list[Path]:
    """Return the files that list one class name per line."""
    return [
        *file_index.list_files(".names"),
        *(path for path in file_index.list_files(".txt", ".labels") if path.name.lower() in CLASS_NAME_FILES),
    ]


def resolve_names(
    file_index: FileIndex,
    source: Path,
    config: dict[str, Any],
    used_ids: Collection[int],
    issues: IssueCollector,
) -> dict[int, str]:
    """Return the name of each class id; empty if no file names them. `config` is the YAML at `source`."""
    if declared := config.get("names"):
        with translate_parse_errors(source, None, "`names`: "):
            pairs = enumerate(declared) if isinstance(declared, list) else declared.items()
            names = dict(sorted((int(class_id), normalize_class_name(name)) for class_id, name in pairs))
        if config.get("nc", str(len(names))) != str(len(names)):
            raise FileError(source, None, f"`nc` is {config['nc']}, but `names` has {len(names)} classes")
        return rename_duplicates(names, source, issues)
    files = find_name_files(file_index)
    names = read_name_file(files[0], used_ids) if files else {}
    for other_file in files[1:]:
        if read_name_file(other_file, used_ids) != names:
            raise FileError(other_file, None, f"its class names differ from those in {files[0]}")
    if not names:
        message = "no YAML file or classes.txt names the classes, so their ids are used as names"
        issues.add_warning("names", file_index.root, None, message)
        return {}
    return rename_duplicates(_apply_label_studio_ids(files[0], names), files[0], issues)


def read_name_file(path: Path, used_ids: Collection[int], is_complete: bool = True) -> dict[int, str]:
    """Return the name of each class id, from a file with one name per line.

    `used_ids` decide whether a blank line is an unused id or only spacing. If they are complete
    (`is_complete`) and the last id is unused, a first line such as `classes` is rejected as a possible title.
    """
    lines = [
        (line, content.strip())
        for line, content in enumerate(read_text(path, limits.MAX_IMAGE_LABEL_BYTES).splitlines(), 1)
        if not COMMENT_PATTERN.match(content)
    ]
    with translate_parse_errors(path, None):
        by_position = {index: normalize_class_name(text) for index, (_, text) in enumerate(lines) if text}
    compact = dict(enumerate(by_position.values()))
    names = by_position if by_position.keys() >= set(used_ids) else compact
    if compact.keys() >= set(used_ids) and any(names[index] != compact[index] for index in used_ids):
        blank_line = next(line for line, content in lines if not content)
        reason = "a blank line makes the class ids ambiguous; delete it, or add a name"
        raise FileError(path, blank_line, reason)
    is_last_id_unused = is_complete and names and used_ids and max(names) > max(used_ids)
    if is_last_id_unused and TITLE_PATTERN.fullmatch(first_name := names[min(names)]):
        reason = f"'{first_name}' may be a title or class 0; delete it, or declare `names` in a YAML file"
        raise FileError(path, lines[min(by_position)][0], reason)
    return names


def list_numbered_names(names: dict[int, str], used_ids: Collection[int]) -> list[str]:
    """Return the names as a list indexed by class id. An id without a name is named by its number."""
    class_ids = sorted({*names, *used_ids})
    if class_ids and class_ids[-1] < MAX_NUMBERED_CLASSES:
        class_ids = list(range(class_ids[-1] + 1))
    return [names.get(class_id, str(class_id)) for class_id in class_ids]


def _apply_label_studio_ids(path: Path, names: dict[int, str]) -> dict[int, str]:
    """Label Studio's classes.txt omits unused ids; its notes.json has the id of each name."""
    notes_path = path.with_name("notes.json")
    notes = read_json(notes_path) if notes_path.is_file() else None
    if not isinstance(notes, dict) or "categories" not in notes:
        return names
    with translate_parse_errors(notes_path, None):
        categories = notes["categories"]
        noted_names = {int(category["id"]): normalize_class_name(category["name"]) for category in categories}
    return noted_names if list(noted_names.values()) == list(names.values()) else names
