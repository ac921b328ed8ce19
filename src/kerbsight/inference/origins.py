"""Recording the input of every result in an output directory, so that no other input replaces it."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from kerbsight.inference.sources import is_recording
from kerbsight.utils.errors import FileError, KerbsightError
from kerbsight.utils.file_io import translate_write_errors, write_atomically
from kerbsight.utils.parsing import read_json

ORIGINS_FILE = ".kerbsight-origins"
"""A JSON object from a result's name to the absolute path of its input, or to a recording's name."""


class OriginRegistry:
    """Call `register_results` and `save` only while holding the output directory's lock."""

    def __init__(self, output_directory: Path) -> None:
        self._directory, self._path = output_directory, output_directory / ORIGINS_FILE
        has_results = any(output_directory.glob("[!.]*"))  # `rm DIRECTORY/*` leaves the hidden files
        self._origins: dict[str, str] = read_json(self._path) if has_results and self._path.exists() else {}
        if not isinstance(self._origins, dict):
            raise FileError(self._path, None, "expected a JSON object")

    def has_origin(self, origin: Path) -> bool:
        return str(origin) in self._origins.values()

    def register_results(self, results: Iterable[tuple[Path, Path]]) -> None:
        """Record (result name, input path) pairs. Raise if a name is registered to another input."""
        for name, origin in results:
            key = name.as_posix()
            self._require_same_origin(key, str(origin), self._origins.setdefault(key, str(origin)))
        # A video registers the name of its first frame, which reserves the names of all its frames.
        for key, registered in self._origins.items():
            video = self._origins.get(re.sub(r"_\d{6}(?=\.\w+$)", "_000000", key), registered)
            if video != registered and is_recording(Path(video)):
                self._require_same_origin(key, registered, video)

    def _require_same_origin(self, name: str, origin: str, registered: str) -> None:
        if origin != registered:
            raise KerbsightError(
                f"the results of {registered} and {origin} would both be named {name} in {self._directory}; "
                "choose another `out`, or rename one input"
            )

    def save(self) -> None:
        with translate_write_errors(self._path):
            write_atomically(self._path, json.dumps(self._origins))
