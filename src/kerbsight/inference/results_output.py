"""Opening an output directory, or stdout, for the results of one source."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from kerbsight.inference.annotated_writer import create_annotated_writer
from kerbsight.inference.frames import FrameSource, SourceFrame
from kerbsight.inference.origins import OriginRegistry
from kerbsight.inference.writers import WRITER_FACTORIES, WriteCallback, format_jsonl_record
from kerbsight.structures.detections import Detections
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.output_directory import OutputDirectory

STDOUT_PATH = Path("-")


@contextmanager
def open_stdout() -> Iterator[WriteCallback]:
    """Yield a function that prints and flushes one frame as a line of JSON."""
    stdout = sys.stdout  # a progress bar replaces it later
    yield lambda frame, detections: print(format_jsonl_record(frame, detections), file=stdout, flush=True)


@contextmanager
def open_output(
    path: Path, source: FrameSource, classes: tuple[str, ...], format: str, draw: bool
) -> Iterator[WriteCallback]:
    """Lock the directory `path`, raise on a name conflict, and yield a function that writes one frame.

    Earlier results are not modified until the first frame is written.
    """
    directory = OutputDirectory(path)
    names = [_find_recording_name(path, source.names[0])] if source.live else source.names
    # The boxes come first, so that a frame's boxes are stored even if its image cannot be.
    writers = [WRITER_FACTORIES[format](names, classes)]
    if draw:
        writers.append(create_annotated_writer())
    planned_files = [name for writer in writers for name in writer.shared_files]
    results = []
    for writer in writers:
        pairs = dict.fromkeys(
            (writer.get_result_name(name), source.root / writer.get_input_name(name)) for name in names
        )
        results += list(pairs)
        if writer.has_file_per_input:
            planned_files += [result_name for result_name, _ in pairs]
    for name, count in Counter(planned_files).items():
        if count > 1:
            raise KerbsightError(f"two results would both be written to {path / name}; rename one input")
    callbacks: list[WriteCallback] = []

    def write_results(frame: SourceFrame, detections: Detections) -> None:
        if not callbacks:
            origins.save()
            callbacks.extend(stack.enter_context(writer.open(directory)) for writer in writers)
        for callback in callbacks:
            callback(replace(frame, name=names[0]) if source.live else frame, detections)

    with directory.lock(planned_files), ExitStack() as stack:
        origins = OriginRegistry(path)
        origins.register_results(results)
        yield write_results


def _find_recording_name(output_directory: Path, camera_name: Path) -> Path:
    """Return camera0, or camera0-2 and so on: a recording cannot be repeated, so it is never replaced."""
    origins, name, suffix = OriginRegistry(output_directory), camera_name, 1
    while origins.has_origin(name) or (output_directory / name).with_suffix(".mp4").exists():
        suffix += 1
        name = Path(f"{camera_name}-{suffix}")
    return name
