import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from kerbsight import KerbsightError
from kerbsight.utils.image_io import IMAGE_SUFFIXES, read_image, read_image_header, write_image

PIXELS = np.kron(np.array([[0, 50, 100], [150, 200, 250]], np.uint8), np.ones((32, 32), np.uint8))


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("suffix", sorted(IMAGE_SUFFIXES))
def test_every_suffix_round_trips(tmp_path, suffix):
    path = tmp_path / f"a{suffix.upper()}"
    write_image(path, cv2.cvtColor(PIXELS, cv2.COLOR_GRAY2BGR))
    assert read_image_header(path).size == (96, 64)
    block_means = read_image(path).reshape(2, 32, 3, 32, 3).mean(axis=(1, 3, 4))  # GIF is dithered
    assert block_means == pytest.approx(PIXELS[::32, ::32], abs=5)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_header_and_pixels_follow_the_orientation(tmp_path, suffix, orientation):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(PIXELS).convert("RGB").save(path, exif=create_exif(orientation))
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert read_image_header(path).size == expected.shape[1::-1]
    assert cv2.absdiff(read_image(path), expected).mean() < 2


@pytest.mark.parametrize("block", [b"Exif\0\0" + bytes(40), b"Exif\0\0II*\0", create_exif(9).tobytes()])
def test_a_malformed_exif_block_means_upright(tmp_path, block):
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", exif=block)
    assert read_image_header(tmp_path / "a.jpg") == ((96, 64), 1)
    assert read_image(tmp_path / "a.jpg").shape == (64, 96, 3)


def test_header_and_pixels_agree_on_a_png_with_exif_after_its_data(tmp_path):
    png, chunk = cv2.imencode(".png", PIXELS)[1].tobytes(), b"eXIf" + create_exif(6).tobytes()[6:]
    encoded_chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (tmp_path / "a.png").write_bytes(png[:-12] + encoded_chunk + png[-12:])
    assert read_image_header(tmp_path / "a.png").size == (96, 64)
    assert read_image(tmp_path / "a.png").shape[1::-1] == (96, 64)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_sensor_data_in_a_16_bit_file_keeps_its_brightness(tmp_path, suffix, bit_depth):
    write_image(tmp_path / f"a{suffix}", PIXELS.astype(np.uint16) << (bit_depth - 8))
    assert read_image(tmp_path / f"a{suffix}")[..., 0].tolist() == PIXELS.tolist()


def write_12_bit_image(path, pixels):
    write_image(path, pixels.astype(np.uint16) << 4)
    return path


def test_a_dark_image_has_the_bit_depth_of_its_directory(tmp_path):
    write_12_bit_image(tmp_path / "bright.png", PIXELS)
    (tmp_path / "truncated.png").write_bytes(b"")
    dark = write_12_bit_image(tmp_path / "dark.png", PIXELS // 10)
    assert read_image(dark)[..., 0].tolist() == (PIXELS // 10).tolist()


def test_the_environment_sets_the_bit_depth(tmp_path, monkeypatch):
    monkeypatch.setenv("KERBSIGHT_BIT_DEPTH", "12")
    dark = write_12_bit_image(tmp_path / "dark.png", PIXELS // 10)
    assert read_image(dark)[..., 0].tolist() == (PIXELS // 10).tolist()


@pytest.mark.parametrize(("value", "message"), [("10", "has the value 4000"), ("x", "from 8 to 16")])
def test_an_invalid_bit_depth_is_rejected(tmp_path, monkeypatch, value, message):
    monkeypatch.setenv("KERBSIGHT_BIT_DEPTH", value)
    with pytest.raises(KerbsightError, match=message):
        read_image(write_12_bit_image(tmp_path / "a.png", PIXELS))
