"""Images are (height, width, 3) uint8 arrays in OpenCV's BGR order."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from kerbsight.utils import limits
from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import FileError, KerbsightError
from kerbsight.utils.file_io import read_bytes

SUFFIXES_BY_CODEC = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg"),
    "PNG": (".png",),
    "BMP": (".bmp", ".dib"),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2",),
    "GIF": (".gif",),
    "PPM": (".pnm", ".ppm", ".pgm", ".pbm"),
}
"""Keyed by Pillow's format name. OpenCV selects the encoder by the first suffix."""
ENCODER_SUFFIXES = {suffix: suffixes[0] for suffixes in SUFFIXES_BY_CODEC.values() for suffix in suffixes}
IMAGE_SUFFIXES = frozenset(ENCODER_SUFFIXES)
SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
BIT_DEPTH_VARIABLE = "KERBSIGHT_BIT_DEPTH"
BIT_DEPTH_SAMPLE_COUNT = 32
"""The number of a directory's files from which its bit depth is inferred."""
FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
"""The `cv2.flip` code of each EXIF orientation, applied after any transposition."""
JPEG_SIGNATURE, JPEG_BLOCK_SIZE = b"\xff\xd8", 8
UNREADABLE_MESSAGE = "not a readable image; is the file truncated?"
TOO_LARGE_MESSAGE = f"more than the limit of {limits.MAX_IMAGE_PIXELS // 10**6} million pixels"
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that swap the stored width and height."""


class ImageHeader(NamedTuple):
    size: tuple[int, int]
    """The upright image's width and height."""
    orientation: int
    """The EXIF orientation, from 1 to 8."""


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def check_pixel_limit(path: Path, width: float, height: float) -> None:
    if width * height > limits.MAX_IMAGE_PIXELS:
        raise FileError(path, None, TOO_LARGE_MESSAGE)


def read_image_header(path: Path, content: bytes | None = None) -> ImageHeader:
    """Return the size and orientation without decoding. `content`, if not None, is the file's bytes."""
    try:
        file = path if content is None else io.BytesIO(content)
        with Image.open(file, formats=tuple(SUFFIXES_BY_CODEC)) as image:
            # Not `getexif`, which decodes a whole PNG.
            (width, height), orientation = image.size, _parse_orientation(image.info.get("exif", b""))
    except Image.DecompressionBombError:
        raise FileError(path, None, TOO_LARGE_MESSAGE) from None
    except OSError, SyntaxError, ValueError:
        raise FileError(path, None, UNREADABLE_MESSAGE) from None
    check_pixel_limit(path, width, height)
    size = (height, width) if orientation in TRANSPOSED_ORIENTATIONS else (width, height)
    return ImageHeader(size, orientation)


def _parse_orientation(exif_block: bytes) -> int:
    """A malformed block or an invalid tag value means 1 (upright), as in image viewers."""
    exif = Image.Exif()
    try:
        exif.load(exif_block)
        orientation = exif.get(ExifTags.Base.Orientation)
    except OSError, SyntaxError, ValueError, TypeError, struct.error:
        return 1
    return int(orientation) if orientation is not None and orientation in range(1, 9) else 1


def read_image(path: Path) -> Array:
    """Return the image as 8-bit BGR with its EXIF orientation applied, whatever its depth or channels."""
    image, orientation = _decode_image(path)
    if image.dtype == np.uint16:
        image = _reduce_to_8_bits(image, path)
    elif image.dtype != np.uint8:
        raise FileError(path, None, f"has {image.dtype} samples; only uint8 and uint16 are supported")
    return _apply_orientation(image, orientation)


def read_gray_thumbnail(path: Path, size: tuple[int, int]) -> Array:
    """Return the upright image in grayscale at `size` (width, height). A large JPEG is decoded at 1/8."""
    image = (
        _decode_reduced_jpeg(path, max(size)) if path.suffix.lower() in SUFFIXES_BY_CODEC["JPEG"] else None
    )
    if image is None:
        image = cv2.cvtColor(read_image(path), cv2.COLOR_BGR2GRAY)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _decode_reduced_jpeg(path: Path, min_length: int) -> Array | None:
    """Return the upright luma at 1/8 scale, or None if that fails or has a side below `min_length`."""
    content = read_bytes(path, limits.MAX_IMAGE_BYTES)
    size, orientation = read_image_header(path, content)
    if not content.startswith(JPEG_SIGNATURE) or min(size) < JPEG_BLOCK_SIZE * min_length:
        return None
    flags = cv2.IMREAD_REDUCED_GRAYSCALE_8 | cv2.IMREAD_IGNORE_ORIENTATION
    if (image := cv2.imdecode(np.frombuffer(content, np.uint8), flags)) is None:
        return None
    # The last row and column of blocks extend beyond the image, which would shift it against a resized copy.
    stored_size = size[::-1] if orientation in TRANSPOSED_ORIENTATIONS else size
    scales = JPEG_BLOCK_SIZE * np.divide(image.shape[::-1], stored_size)
    matrix = np.column_stack([np.diag(scales), (scales - 1) / 2])
    image = cv2.warpAffine(image, matrix, image.shape[::-1], borderMode=cv2.BORDER_REPLICATE)
    return _apply_orientation(image, orientation)


def _apply_orientation(image: Array, orientation: int) -> Array:
    if orientation in TRANSPOSED_ORIENTATIONS:
        image = cv2.transpose(image)
    return cv2.flip(image, FLIP_CODES[orientation]) if orientation in FLIP_CODES else image


def _decode_image(path: Path) -> tuple[Array, int]:
    """Return the pixels in their stored depth and orientation, and the EXIF orientation."""
    content = read_bytes(path, limits.MAX_IMAGE_BYTES)
    # Labels are scaled by the header, so its orientation is applied instead of OpenCV's.
    orientation = read_image_header(path, content).orientation
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    # Decoding from memory, unlike imread, rejects a truncated JPEG and accepts any path on Windows.
    image = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if image is None:
        raise FileError(path, None, UNREADABLE_MESSAGE)
    return image, orientation


def _reduce_to_8_bits(image: Array, path: Path) -> Array:
    """Cameras store 10 to 14 bits in the low bits of a 16-bit sample, and the file does not record that."""
    maximum = int(image.max())
    if configured := os.environ.get(BIT_DEPTH_VARIABLE):
        if configured not in map(str, range(8, 17)):
            raise KerbsightError(f"{BIT_DEPTH_VARIABLE} must be an integer from 8 to 16, got {configured!r}")
        bit_depth = int(configured)
        if maximum.bit_length() > bit_depth:
            raise FileError(path, None, f"has the value {maximum}, beyond {BIT_DEPTH_VARIABLE}={bit_depth}")
    else:
        maximum = max(maximum, _find_directory_maximum(path.parent.absolute(), path.suffix.lower()))
        bit_depth = next(depth for depth in SENSOR_BIT_DEPTHS if depth >= maximum.bit_length())
    return (image >> (bit_depth - 8)).astype(np.uint8)


@cache
def _find_directory_maximum(directory: Path, suffix: str) -> int:
    """Return the largest value in evenly spaced image files of `directory` that have `suffix`."""
    paths = sorted(path for path in directory.glob(f"*{suffix}", case_sensitive=False) if is_image(path))
    count, maximum = min(BIT_DEPTH_SAMPLE_COUNT, len(paths)), 0
    for index in np.linspace(0, len(paths) - 1, count, dtype=int):
        with suppress(FileError):  # reported when that file itself is read
            image = _decode_image(paths[index])[0]
            if image.dtype == np.uint16:
                maximum = max(maximum, int(image.max()))
    return maximum


def write_image(path: Path, image: Array) -> None:
    cv2.imencode(ENCODER_SUFFIXES[path.suffix.lower()], image)[1].tofile(path)


def resize_longest_side(image: Array, long_side: int) -> Array:
    return resize_image(image, compute_resized_shape(image.shape[1], image.shape[0], long_side))


def resize_image(image: Array, size: tuple[int, int]) -> Array:
    """Resize to (width, height) by bilinear interpolation."""
    for step_size in compute_resize_steps((image.shape[1], image.shape[0]), size):
        image = cv2.resize(image, step_size, interpolation=cv2.INTER_LINEAR)
    return image


def compute_resize_steps(image_size: tuple[int, int], size: tuple[int, int]) -> Iterator[tuple[int, int]]:
    """Yield the (width, height) after each interpolation from `image_size`. The last is `size`.

    Bilinear sampling skips pixels beyond a factor of two, and small objects with them.
    """
    width, height = image_size
    while width > 2 * size[0] and height > 1:
        width, height = width // 2, height // 2
        yield width, height
    yield size


def compute_resized_shape(width: int, height: int, long_side: int) -> tuple[int, int]:
    """Return the (width, height) with this `long_side` and the same aspect ratio."""
    scale = long_side / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))
