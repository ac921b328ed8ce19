"""File names that carry a frame's recording and timestamp through any labeling tool."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

FRAME_NAME_PATTERN = re.compile(r"([A-Za-z0-9_]+-[0-9a-f]{8})-t(\d{9,})ms")
HASHED_PREFIX_BYTES = 2**20
MAX_STEM_LENGTH = 80


class FrameOrigin(NamedTuple):
    sequence_id: str
    milliseconds: int


def compute_source_id(path: Path) -> str:
    """Return the file's stem and a hash of its size and first bytes. It is the same in any directory."""
    with path.open("rb") as file:
        digest = hashlib.sha256(b"%d " % path.stat().st_size + file.read(HASHED_PREFIX_BYTES))
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', path.stem)[:MAX_STEM_LENGTH]}-{digest.hexdigest()[:8]}"


def format_frame_stem(source_id: str, seconds: float) -> str:
    return f"{source_id}-t{max(0, round(seconds * 1000)):09d}ms"


def parse_frame_name(name: str) -> FrameOrigin | None:
    """Return the origin in a name from `format_frame_stem`, with any prefix or suffix from a tool."""
    match = FRAME_NAME_PATTERN.search(name)
    return FrameOrigin(match[1], int(match[2])) if match else None


def parse_sequence_id(name: str) -> str | None:
    origin = parse_frame_name(name)
    return origin.sequence_id if origin else None
