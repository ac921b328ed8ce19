"""`fetch`: downloading public datasets."""

import logging
import shutil
from pathlib import Path
from typing import TypedDict

from kerbsight.data.download import DATASET_SOURCES, download_archive, extract_archive
from kerbsight.utils.errors import create_unknown_name_error
from kerbsight.utils.file_io import PathLike, create_directory_atomically

logger = logging.getLogger(__name__)


class FetchResult(TypedDict):
    files: list[str]
    """The dataset directory, as the only item."""
    terms: str
    """The dataset's license."""


def fetch(name: str, *, out: PathLike | None = None, mirror: str | None = None) -> FetchResult:
    """Download and extract a public dataset.

    Args:
        name: `kitti` or `voc`.
        out: A new directory. The default is `name`.
        mirror: The base URL of another server with the same archives.

    Returns:
        What `kerbsight fetch --json` prints.
    """
    if name.lower() not in DATASET_SOURCES:
        raise create_unknown_name_error("dataset", name, DATASET_SOURCES)
    source, output_directory = DATASET_SOURCES[name.lower()], Path(out or name.lower())
    # The archives persist after a failure, so that the next call resumes the download.
    absolute_path = output_directory.resolve()
    download_directory = absolute_path.with_name(f".{absolute_path.name}.kerbsight-downloads")
    with create_directory_atomically(output_directory) as temporary_directory:
        logger.info(source.terms)
        download_directory.mkdir(exist_ok=True)
        for archive in source.archives:
            if mirror:
                archive = archive._replace(url=f"{mirror.rstrip('/')}/{archive.name}")
            download_archive(archive, download_directory / archive.name)
            extract_archive(archive, download_directory / archive.name, temporary_directory)
    shutil.rmtree(download_directory)
    return {"files": [str(output_directory)], "terms": source.terms}
