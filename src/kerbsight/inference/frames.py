"""The frames that a source yields, and the description of a source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import FileError
from kerbsight.utils.image_io import is_image

ErrorHandler = Callable[[FileError, int], None]
"""Takes the error of an input that could not be read completely, and its number of lost frames."""


@dataclass(frozen=True, eq=False)
class SourceFrame:
    name: Path
    """The path of the image or video within the source, or the name of a live source."""
    index: int
    pixels: Array
    seconds: float | None = None
    frame_rate: float | None = None
    """The frames per second of a video file or ROS bag."""
    connection_index: int = 0
    """The number of times that a live source was reconnected before this frame."""


@dataclass(frozen=True)
class FrameSource:
    names: list[Path]
    """The name of every input file, or of the live source."""
    read_frames: Callable[[], Iterator[SourceFrame]]
    frame_count: int = 1
    """An estimate, since a video's header can be wrong."""
    root: Path = Path()
    """The absolute directory that the names of files are relative to."""
    live: bool = False

    def __iter__(self) -> Iterator[SourceFrame]:
        return self.read_frames()


def get_sequence_name(name: Path) -> Path:
    """Return the directory of an image, whose images form one sequence, or else `name`."""
    return name.parent if is_image(name) else name
