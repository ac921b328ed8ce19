"""`convert`: copying a dataset into another format."""

from typing import TypedDict

from kerbsight.config.schema import DataSettings
from kerbsight.data.class_mapping import ClassOption, parse_class_option, remap_classes
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.formats.writers import WRITERS, write_dataset
from kerbsight.storage.run_directory import resolve_output_directory
from kerbsight.structures.class_map import ClassMap
from kerbsight.utils.errors import create_unknown_name_error
from kerbsight.utils.file_io import PathLike, PathOrPaths, create_directory_atomically


class ConvertResult(TypedDict):
    out: str
    format: str
    images: int
    boxes: int
    lost: dict[str, int]
    """The counts of what was skipped, or what the format cannot represent, by description."""


def convert(
    data: PathOrPaths, to: str, *, out: PathLike | None = None, classes: ClassOption = None
) -> ConvertResult:
    """Copy a dataset into a new directory, in another format.

    Args:
        data: A directory of labeled images, or its label file; or a sequence of them.
        to: `kitti`, `voc`, `yolo` or `coco`.
        out: The new directory. The default is one under `runs/`.
        classes: The classes to keep, merge or ignore, such as `"Car,Van=Car,Tram=ignore"`.

    Returns:
        What `kerbsight convert --json` prints.
    """
    format_name = to.lower()
    if format_name not in WRITERS:
        raise create_unknown_name_error("format", to, WRITERS)
    output_directory = resolve_output_directory(out, format_name)
    with create_directory_atomically(output_directory) as temporary_directory:
        dataset = load_dataset(data)
        data_settings = DataSettings(**parse_class_option(classes, dataset.names))
        class_map = remap_classes(ClassMap(dataset.numbered_names), data_settings)
        image_count, box_count, lost = write_dataset(dataset, class_map, format_name, temporary_directory)
    skipped = {f"{reason} are skipped": count for reason, count in dataset.skipped_counts.items()}
    return ConvertResult(
        out=str(output_directory),
        format=format_name,
        images=image_count,
        boxes=box_count,
        lost=lost | skipped,
    )
