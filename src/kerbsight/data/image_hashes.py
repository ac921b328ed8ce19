"""Identifying image files by content, compactly enough for a model's metadata."""

import base64
import itertools
import zlib
from collections.abc import Iterable, Sequence

from kerbsight.structures.sample import Sample
from kerbsight.utils import limits
from kerbsight.utils.concurrency import get_available_cpu_count, map_with_prefetch
from kerbsight.utils.file_io import read_bytes

HASH_BYTES = 6


def hash_images(samples: Sequence[Sample]) -> list[bytes]:
    """Return each file's CRC-32 and the low 16 bits of its size. Both are independent of its path."""

    def hash_image(sample: Sample) -> bytes:
        content = read_bytes(sample.path, limits.MAX_IMAGE_BYTES)
        return (zlib.crc32(content) << 16 | len(content) & 0xFFFF).to_bytes(HASH_BYTES)

    return list(map_with_prefetch(hash_image, samples, get_available_cpu_count()))


def exclude_images(samples: Sequence[Sample], hashes: set[bytes]) -> list[Sample]:
    """Return the samples whose files have none of these hashes."""
    if not hashes:
        return list(samples)
    return [sample for sample, key in zip(samples, hash_images(samples), strict=True) if key not in hashes]


def encode_hashes(hashes: Iterable[bytes]) -> str:
    """Return the distinct hashes, sorted and concatenated, in base64."""
    return base64.b64encode(b"".join(sorted(set(hashes)))).decode()


def decode_hashes(text: str) -> set[bytes]:
    return set(map(bytes, itertools.batched(base64.b64decode(text), HASH_BYTES, strict=True)))
