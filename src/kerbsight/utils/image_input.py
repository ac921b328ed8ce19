"""Converting the image types that the public API accepts to BGR arrays."""

import os
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import PathLike
from kerbsight.utils.image_io import read_image

ImageInput = PathLike | Array | Image.Image


def convert_to_bgr(image: ImageInput) -> Array:
    """Return the upright uint8 BGR pixels of a file, a PIL image, or a grayscale, BGR or BGRA array."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, Image.Image):
        if image.mode.startswith(("I", "F")):  # Pillow would clip the values to 255
            raise KerbsightError(f"`image` must have 8 bits per channel, got PIL mode {image.mode}")
        image = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))[..., ::-1]
    if not isinstance(image, np.ndarray):
        raise KerbsightError(
            f"`image` must be a path, a NumPy array or a PIL image, got {type(image).__name__}"
        )
    channels = image.shape[2] if image.ndim == 3 else 1
    if image.dtype != np.uint8 or image.ndim not in (2, 3) or channels not in (1, 3, 4) or not image.size:
        raise KerbsightError(f"`image` must be (height, width, 3) uint8, got {image.shape} {image.dtype}")
    if channels == 1:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    return image if channels == 3 else image[..., :3]
