"""One image with a thumbnail of every selected frame."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from kerbsight.labeling.candidates import Candidate
from kerbsight.structures.detections import Detections
from kerbsight.structures.drawing import FONT, draw_detections
from kerbsight.utils.annotated_media import mark_as_annotated
from kerbsight.utils.image_io import read_image, read_image_header, resize_image, write_image

CELL_WIDTH, CAPTION_HEIGHT, MAX_CAPTION_LENGTH = 384, 18, 48
MAX_THUMBNAIL_COUNT = 400


def write_contact_sheet(path: Path, frames: Sequence[tuple[Candidate, Detections]]) -> None:
    """Draw the first MAX_THUMBNAIL_COUNT `frames` with their pre-labels, source and timestamp."""
    frames = frames[:MAX_THUMBNAIL_COUNT]
    sizes = np.array([read_image_header(candidate.image_path).size for candidate, _ in frames])
    image_height = math.ceil(CELL_WIDTH * min(1, np.median(sizes[:, 1] / sizes[:, 0])))
    cell_height = image_height + CAPTION_HEIGHT
    column_count = math.ceil(math.sqrt(len(frames) * cell_height / CELL_WIDTH))
    sheet = np.zeros(
        (math.ceil(len(frames) / column_count) * cell_height, column_count * CELL_WIDTH, 3), np.uint8
    )
    for index, ((candidate, prelabels), size) in enumerate(zip(frames, sizes, strict=True)):
        scale = min((CELL_WIDTH, image_height) / size)
        width, height = (size * scale).astype(int).clip(min=1).tolist()
        thumbnail = resize_image(read_image(candidate.image_path), (width, height))
        top, left = index // column_count * cell_height, index % column_count * CELL_WIDTH
        scaled = replace(prelabels, boxes=prelabels.boxes * scale)
        sheet[top : top + height, left : left + width] = draw_detections(thumbnail, scaled)
        _, source, seconds = candidate.frame
        caption = source.name if seconds is None else f"{source.name} {seconds:.1f} s"
        caption = caption[-MAX_CAPTION_LENGTH:].encode("ascii", "replace").decode()
        cv2.putText(sheet, caption, (left + 2, top + cell_height - 5), FONT, 0.4, (255,) * 3, 1, cv2.LINE_AA)
    write_image(path, sheet)
    mark_as_annotated(path)
