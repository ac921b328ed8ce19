"""Download and extraction of the official KITTI and PASCAL VOC archives."""

import hashlib
import http.client
import tarfile
import urllib.error
import urllib.request
import zipfile
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.progress import track_progress

CHUNK_BYTES = 2**20
TIMEOUT_SECONDS = 60


class Archive(NamedTuple):
    url: str
    checksum: str | None
    """The algorithm, a colon, and the digest."""
    member_directory: str
    """Only members below this directory are extracted."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class DatasetSource(NamedTuple):
    terms: str
    archives: tuple[Archive, ...]


_KITTI, _VOC = "https://s3.eu-central-1.amazonaws.com/avg-kitti", "https://thor.robots.ox.ac.uk/pascal/VOC"
DATASET_SOURCES = {
    "kitti": DatasetSource(
        "KITTI (Geiger, Lenz and Urtasun, CVPR 2012) is under CC BY-NC-SA 3.0: not for commercial use.",
        (
            Archive(
                f"{_KITTI}/data_object_label_2.zip",
                "sha256:4efc76220d867e1c31bb980bbf8cbc02599f02a9cb4350effa98dbb04aaed880",
                "training",
            ),
            # This archive has no known digest. The zip's CRCs are checked, and only its mapping is used.
            Archive(f"{_KITTI}/devkit_object.zip", None, "mapping"),
            Archive(
                f"{_KITTI}/data_object_image_2.zip",
                "sha256:351c5a2aa0cd9238b50174a3a62b846bc5855da256b82a196431d60ff8d43617",
                "training",
            ),
        ),
    ),
    "voc": DatasetSource(
        "PASCAL VOC (Everingham et al., IJCV 2010): its images are under Flickr's terms.",
        (
            Archive(
                f"{_VOC}/voc2007/VOCtrainval_06-Nov-2007.tar",
                "md5:c52e279531787c972589f7e41ab4ae64",
                "VOCdevkit",
            ),
            Archive(
                f"{_VOC}/voc2007/VOCtest_06-Nov-2007.tar", "md5:b6e924de25625d8de591ea690078ad9f", "VOCdevkit"
            ),
            Archive(
                f"{_VOC}/voc2012/VOCtrainval_11-May-2012.tar",
                "md5:6cd6e144f989b92b3379bac3b3de84fd",
                "VOCdevkit",
            ),
        ),
    ),
}


def download_archive(archive: Archive, path: Path) -> None:
    """Download `archive` to `path`, resuming a partial file. Delete the file if its checksum is wrong."""
    offset = path.stat().st_size if path.exists() else 0
    request = urllib.request.Request(archive.url, headers={"Range": f"bytes={offset}-"} if offset else {})
    try:
        with (
            urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response,
            track_progress(archive.name) as on_progress,
        ):
            if response.status != http.client.PARTIAL_CONTENT:
                offset = 0
            total_bytes = offset + (response.length or 0)
            with path.open("ab" if offset else "wb") as file:
                while chunk := response.read(CHUNK_BYTES):
                    offset += file.write(chunk)
                    on_progress(offset / max(total_bytes, offset), f"{offset // 10**6:,} MB")
            if offset < total_bytes:
                raise http.client.IncompleteRead(b"", total_bytes - offset)
    except (OSError, http.client.HTTPException) as error:
        if getattr(error, "code", None) != http.client.REQUESTED_RANGE_NOT_SATISFIABLE:  # already complete
            raise KerbsightError(f"{archive.url}: {error}; retry to resume the download") from None
    if archive.checksum:
        algorithm, _, digest = archive.checksum.partition(":")
        with path.open("rb") as archive_file:
            actual_digest = hashlib.file_digest(archive_file, algorithm).hexdigest()
        if actual_digest != digest:
            path.unlink()
            reason = f"expected the {algorithm} checksum {digest}, got {actual_digest}"
            raise KerbsightError(f"{archive.url}: {reason}; the download was deleted")


def extract_archive(archive: Archive, path: Path, root: Path) -> None:
    """Extract the regular files of `archive.member_directory` from the file at `path` into `root`."""
    total_bytes = path.stat().st_size
    try:
        with track_progress("extracting") as on_progress:
            if archive.name.endswith(".zip"):
                with zipfile.ZipFile(path) as zip_file:
                    for info in zip_file.infolist():
                        if (name := _get_output_name(archive, info.filename)) and not info.is_dir():
                            info.filename = name
                            zip_file.extract(info, root)
                        on_progress(info.header_offset / total_bytes, "")
            else:
                with tarfile.open(path, "r:") as tar_file:
                    for member in tar_file:
                        if (name := _get_output_name(archive, member.name)) and member.isfile():
                            tar_file.extract(member.replace(name=name), root, filter="data")
                        on_progress(member.offset / total_bytes, "")
    except (zipfile.BadZipFile, tarfile.TarError) as error:
        path.unlink()
        raise KerbsightError(f"{archive.url} is corrupt, and was deleted: {error}") from None


def _get_output_name(archive: Archive, member_name: str) -> str | None:
    """Return the member's path from `archive.member_directory` down, or None if it is not below that."""
    member = PureWindowsPath(member_name)  # parses both separators, and drive letters
    # ZipFile.extract would silently rewrite such a path.
    if member.anchor or ".." in member.parts or ":" in member_name:
        raise KerbsightError(
            f"{archive.name} contains '{member_name}', which is outside the output directory"
        )
    if archive.member_directory not in member.parts[:-1]:
        return None
    return "/".join(member.parts[member.parts.index(archive.member_directory) :])
