"""Resizing and padding an image to a network input."""

from collections.abc import Sequence

import cv2
import numpy as np

from kerbsight.storage.model_metadata import ModelMetadata
from kerbsight.structures.boxes import PAD_VALUE, round_up_to_stride
from kerbsight.structures.input_layout import InputLayout
from kerbsight.utils.arrays import Array


def preprocess_image(
    image: Array, metadata: ModelMetadata, use_band: bool = True
) -> tuple[Array, InputLayout]:
    """Return a padded batch of one image, and the layout that maps its boxes back."""
    layout = metadata.get_layout((image.shape[1], image.shape[0]), use_band)
    return pad_images([layout.render(image)]), layout


def pad_images(images: Sequence[Array]) -> Array:
    """Stack (height, width, 3) images, padded on the right and bottom to common multiples of the stride."""
    height, width = (round_up_to_stride(max(image.shape[axis] for image in images)) for axis in (0, 1))
    padded = [_pad_image(image, height, width) for image in images]
    return np.stack(padded) if len(padded) > 1 else padded[0][None]  # np.stack would copy


def _pad_image(image: Array, height: int, width: int) -> Array:
    bottom, right = height - image.shape[0], width - image.shape[1]
    if not bottom and not right:
        return image
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=[PAD_VALUE] * 3)
