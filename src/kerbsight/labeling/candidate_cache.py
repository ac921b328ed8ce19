"""The analyzed frames of an unfinished `label` command, stored so that it can resume."""

import io
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from kerbsight.utils.arrays import Array
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import open_atomic_path, translate_write_errors
from kerbsight.utils.output_directory import OutputDirectory

REQUEST_FILE = "request.json"


class CandidateCache:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read_arrays(self, key: str) -> dict[str, Array] | None:
        """Return the arrays stored under `key`, or None if they are missing or incomplete."""
        with suppress(FileNotFoundError, BadZipFile, EOFError), np.load(self.path / f"{key}.npz") as arrays:
            return dict(arrays)
        return None

    def write_arrays(self, key: str, **arrays: Any) -> None:
        np.savez(buffer := io.BytesIO(), **arrays)
        self.write_file(f"{key}.npz", buffer.getvalue())

    def write_file(self, name: str, content: bytes) -> None:
        with translate_write_errors(self.path / name), open_atomic_path(self.path / name) as path:
            path.write_bytes(content)


@contextmanager
def open_cache(output_directory: Path, request: dict[str, Any], resume: bool) -> Iterator[CandidateCache]:
    """Yield the locked cache, a hidden sibling of `output_directory`. It is deleted if the block succeeds.

    `request` has the parameters that the cache depends on. Without `resume`, the cache starts empty.
    """
    output_directory = output_directory.resolve()
    root = output_directory.with_name(f".{output_directory.name}.kerbsight-cache")
    cache, request_path = CandidateCache(root / "frames"), root / "frames" / REQUEST_FILE
    with OutputDirectory(root).lock([]):
        if resume and request_path.exists():
            stored = json.loads(request_path.read_bytes())
            for name, value in json.loads(json.dumps(request)).items():
                if stored.get(name) != value:
                    raise KerbsightError(f"`{name}` has changed since the interruption; omit `resume`")
        else:
            shutil.rmtree(cache.path, ignore_errors=True)
            cache.write_file(REQUEST_FILE, json.dumps(request).encode())
        yield cache
    shutil.rmtree(root)
