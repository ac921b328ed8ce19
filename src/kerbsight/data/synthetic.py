"""Synthetic street scenes in KITTI's layout, for trying kerbsight without a dataset."""

from pathlib import Path

import cv2
import numpy as np

from kerbsight.structures.boxes import compute_box_areas, compute_pairwise_intersection
from kerbsight.utils.arrays import Array
from kerbsight.utils.image_io import write_image

WIDTH, HEIGHT, HORIZON = 640, 192, 84
CAMERA_HEIGHT_METERS = 1.6
OBJECT_SIZES_METERS = {"Car": (2.6, 1.5), "Pedestrian": (0.65, 1.75), "Cyclist": (1.5, 1.75)}
DARK, GLASS, SKIN = (25, 25, 25), (110, 85, 70), (130, 160, 205)
VAL_SEQUENCE_INTERVAL = 5

Color = tuple[int, ...]


def write_synthetic_dataset(root: Path, sequence_count: int, frames_per_sequence: int, seed: int) -> Path:
    """Write images, labels, splits and the sequence mapping under `root`. Return the image directory."""
    rng = np.random.default_rng(seed)
    image_directory, label_directory, split_directory, mapping_directory = (
        root / part for part in ("training/image_2", "training/label_2", "ImageSets", "mapping")
    )
    for directory in (image_directory, label_directory, split_directory, mapping_directory):
        directory.mkdir(parents=True)
    splits: dict[str, list[str]] = {"train": [], "val": []}
    mapping_lines: list[str] = []
    for sequence in range(sequence_count):
        background = _render_background(rng)
        for frame_index in range(frames_per_sequence):
            name = f"{len(mapping_lines):06d}"
            image = background.copy()
            (label_directory / f"{name}.txt").write_text("".join(_add_traffic(image, rng)))
            noise = rng.integers(0, 12, image.shape, dtype=np.uint8)
            write_image(image_directory / f"{name}.jpg", cv2.add(cv2.GaussianBlur(image, (3, 3), 0.6), noise))
            splits["train" if (sequence + 1) % VAL_SEQUENCE_INTERVAL else "val"].append(f"{name}\n")
            mapping_lines.append(f"synthetic drive_{sequence:04d} {frame_index:010d}\n")
    for split, names in splits.items():
        if names:
            (split_directory / f"{split}.txt").write_text("".join(names))
    (mapping_directory / "train_mapping.txt").write_text("".join(mapping_lines))
    (mapping_directory / "train_rand.txt").write_text(
        ",".join(str(line + 1) for line in range(len(mapping_lines)))
    )
    return image_directory


def render_street_scene(width: int, height: int) -> Array:
    """Return one deterministic (height, width, 3) BGR scene."""
    rng = np.random.default_rng(0)
    image = _render_background(rng)
    _add_traffic(image, rng)
    return cv2.resize(image, (width, height))


def _sample_color(rng: np.random.Generator, low: int = 20, high: int = 235) -> Color:
    return tuple(rng.integers(low, high, 3).tolist())


def _render_background(rng: np.random.Generator) -> Array:
    image = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    image[:HORIZON] = np.add((200, 170, 130), rng.integers(0, 50))
    image[HORIZON:] = np.add((60, 110, 80), rng.integers(0, 40, 3))
    for left in rng.integers(-30, WIDTH, 14).tolist():
        right, top = left + int(rng.integers(30, 90)), int(rng.integers(5, 65))
        cv2.rectangle(image, (left, top), (right, HORIZON), _sample_color(rng, 110, 180), cv2.FILLED)
        for x in range(left + 5, right - 8, 14):
            for y in range(top + 5, HORIZON - 10, 14):
                cv2.rectangle(image, (x, y), (x + 6, y + 7), GLASS, cv2.FILLED)
    road_center = int(rng.integers(240, 400))
    road = np.array(
        [(road_center - 25, HORIZON), (road_center + 25, HORIZON), (WIDTH + 200, HEIGHT), (-200, HEIGHT)]
    )
    cv2.fillConvexPoly(image, road, (int(rng.integers(70, 120)),) * 3)
    cv2.line(image, (road_center, HORIZON), (WIDTH // 2, HEIGHT), (220, 220, 220), 2, cv2.LINE_AA)
    for x in rng.integers(0, WIDTH, 5).tolist():
        cv2.line(image, (x, HORIZON + 8), (x, HORIZON - 25), (40, 60, 85), 4)
        radius, green = int(rng.integers(10, 20)), int(rng.integers(90, 150))
        cv2.circle(image, (x, HORIZON - 32), radius, (45, green, 50), cv2.FILLED)
    return image


def _add_traffic(image: Array, rng: np.random.Generator) -> list[str]:
    """Draw road users from far to near, and return their label lines."""
    lines, boxes = [], np.empty((0, 4))
    for below_horizon in np.sort(rng.uniform(22, 75, rng.integers(2, 8))):
        name = str(rng.choice(list(OBJECT_SIZES_METERS), p=(0.45, 0.3, 0.25)))
        nominal_size = np.multiply(OBJECT_SIZES_METERS[name], below_horizon / CAMERA_HEIGHT_METERS)
        width, height = nominal_size * rng.uniform(0.85, 1.15, 2)
        left, bottom = rng.uniform(0, WIDTH - width), HORIZON + below_horizon
        box = np.array([left, bottom - height, left + width, bottom]).round()
        if (compute_pairwise_intersection(boxes, box[None])[:, 0] > 0.25 * compute_box_areas(boxes)).any():
            continue
        boxes = np.vstack([boxes, box])
        _draw_road_user(image, name, box, rng)
        coordinates = " ".join(f"{coordinate:.2f}" for coordinate in box)
        lines.append(f"{name} 0.00 0 -10 {coordinates} -1 -1 -1 -1000 -1000 -1000 -10\n")
    return lines


def _draw_road_user(image: Array, name: str, box: Array, rng: np.random.Generator) -> None:
    """Draw an object of class `name`. Shape coordinates are normalized to `box`."""
    size = box[2:] - box[:2] - 1

    def draw_polygon(color: Color, *corners: tuple[float, float]) -> None:
        cv2.fillPoly(image, [(box[:2] + size * corners).round().astype(np.int32)], color, cv2.LINE_AA)

    def draw_ellipse(
        color: Color, center: tuple[float, float], radii: tuple[float, float], thickness: int = cv2.FILLED
    ) -> None:
        pixel_center, axes = (box[:2] + size * center).round().astype(int), (size * radii).round().astype(int)
        cv2.ellipse(image, pixel_center.tolist(), axes.tolist(), 0, 0, 360, color, thickness, cv2.LINE_AA)

    body_color, leg_color = _sample_color(rng), _sample_color(rng, 10, 90)
    if name == "Car":
        draw_polygon(
            body_color,
            (0, 0.85),
            (0, 0.45),
            (0.15, 0.4),
            (0.27, 0),
            (0.73, 0),
            (0.87, 0.4),
            (1, 0.5),
            (1, 0.85),
        )
        draw_polygon(GLASS, (0.22, 0.4), (0.31, 0.08), (0.69, 0.08), (0.8, 0.4))
        for x in (0.22, 0.78):
            draw_ellipse(DARK, (x, 0.82), (0.1, 0.18))
    elif name == "Pedestrian":
        draw_polygon(
            leg_color, (0.2, 0.5), (0.8, 0.5), (0.95, 1), (0.65, 1), (0.5, 0.65), (0.35, 1), (0.05, 1)
        )
        draw_polygon(body_color, (0.2, 0.17), (0.8, 0.17), (1, 0.55), (0, 0.55))
        draw_ellipse(SKIN, (0.5, 0.08), (0.2, 0.08))
    else:
        for x in (0.21, 0.79):
            draw_ellipse(DARK, (x, 0.81), (0.2, 0.18), thickness=2)
        draw_polygon(leg_color, (0.3, 0.45), (0.6, 0.55), (0.55, 0.85), (0.45, 0.85), (0.45, 0.62))
        draw_polygon(
            body_color, (0.28, 0.48), (0.45, 0.15), (0.62, 0.18), (0.78, 0.48), (0.55, 0.33), (0.45, 0.52)
        )
        draw_ellipse(SKIN, (0.56, 0.08), (0.09, 0.08))
