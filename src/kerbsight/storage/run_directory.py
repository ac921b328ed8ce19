"""A run directory. Only this module defines the names of its files."""

import itertools
import json
import shutil
import time
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from kerbsight.config.loader import FlatSettings, nest_sections
from kerbsight.storage.migrations import migrate_settings
from kerbsight.storage.model_metadata import check_format_version
from kerbsight.utils.errors import KerbsightError
from kerbsight.utils.file_io import PathLike, write_atomically
from kerbsight.utils.parsing import read_json

RUN_FORMAT = 4
INITIAL_STAGE, SHARED_STAGE, FINAL_STAGE = "initial", "shared", "final"


class RunManifest(BaseModel, frozen=True):
    """The command, data and settings that a run was started with. It never changes."""

    format: int = RUN_FORMAT
    command: Literal["train", "tune"]
    data: str | list[str]
    """The dataset's path, or the paths of several, when the run started."""
    data_fingerprint: str
    settings: FlatSettings
    init_sha256: str | None = None
    """The SHA-256 digest of the `init.weights` file."""


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights_path = path / "model.safetensors"
        self.onnx_path = path / "model.onnx"
        self.journal_path = path / "study.journal"
        self.report_path = path / "report.html"
        self._analysis_path = path / "analysis.json"
        self._manifest_path = path / "run.json"
        self._split_path = path / "split.json"
        self._progress_path = path / "progress.json"
        self._result_path = path / "result.json"
        self._checkpoint_directory = path / "checkpoints"
        self._parent_images_path = self._checkpoint_directory / "parent-images.txt"

    def exists(self) -> bool:
        return self._manifest_path.is_file()

    def require_unused(self) -> None:
        """Raise KerbsightError unless a new run can start in this directory."""
        if self.exists():
            advice = "choose another `out`"
            if not self._result_path.exists():
                advice += ", or continue it with `resume`"
            raise KerbsightError(f"{self.path} already holds a run, which will not be overwritten; {advice}")
        # A start that failed before its manifest was written leaves at most these.
        startup_paths = {
            self.path / ".lock",
            self._checkpoint_directory,
            self.get_checkpoint_path(INITIAL_STAGE),
            self._parent_images_path,
            self._split_path,
        }
        if self.path.is_file() or any(path not in startup_paths for path in self.path.rglob("*")):
            raise KerbsightError(f"{self.path} exists and is not an empty directory; choose another `out`")

    def lock(self) -> Any:
        """Acquire the run's inter-process lock, and return a context manager that releases it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise KerbsightError(f"{self.path} is in use by another process") from None

    def write_manifest(self, manifest: RunManifest) -> None:
        _write_json(self._manifest_path, manifest.model_dump())

    def read_manifest(self) -> RunManifest:
        content = read_json(self._manifest_path)
        check_format_version(content.get("format", RUN_FORMAT), RUN_FORMAT, self._manifest_path)
        try:
            stored = RunManifest.model_validate(content)
            return stored.model_copy(update={"settings": migrate_settings(stored.settings, stored.format)})
        except ValidationError, KeyError:
            raise KerbsightError(f"{self._manifest_path} does not describe a kerbsight run") from None

    def write_split(self, image_names: dict[str, list[str]]) -> None:
        _write_json(self._split_path, image_names)

    def write_parent_images(self, encoded_hashes: str) -> None:
        """Store the initial weights' `ModelMetadata.training_images`, for workers and for resuming."""
        write_atomically(self._parent_images_path, encoded_hashes)

    def read_parent_images(self) -> str:
        return self._parent_images_path.read_text() if self._parent_images_path.exists() else ""

    def get_checkpoint_path(self, stage: str) -> Path:
        return self._checkpoint_directory / f"{stage}.safetensors"

    def find_latest_weights(self) -> Path:
        """Return the path of the final weights or, in an unfinished run, of the final stage's checkpoint."""
        for path in (self.weights_path, self.get_checkpoint_path(FINAL_STAGE)):
            if path.exists():
                return path
        raise KerbsightError(f"{self.path} has no model yet; continue the run with `resume`")

    def read_progress(self) -> dict[str, Any]:
        return read_json(self._progress_path) if self._progress_path.exists() else {}

    def write_progress(self, **progress: Any) -> None:
        _write_json(self._progress_path, progress)

    def write_best_settings(self, settings: FlatSettings) -> None:
        write_atomically(self.path / "best.yaml", yaml.safe_dump(nest_sections(settings), sort_keys=False))

    def write_charts(self, charts: dict[str, str]) -> None:
        for name, svg in charts.items():
            write_atomically(self.path / f"search-{name}.svg", svg)

    def read_result(self) -> dict[str, Any] | None:
        """Return the result with the run's current paths, or None if the run is unfinished."""
        if not self._result_path.exists():
            return None
        return {
            "run": str(self.path),
            "onnx": str(self.onnx_path),
            "report": str(self.report_path),
            **read_json(self._result_path),
        }

    def read_analysis(self) -> dict[str, Any]:
        """Return the learning curves and the bootstrap scores of a finished run."""
        if not self._result_path.exists():
            raise KerbsightError(f"{self.path} holds no finished run")
        return read_json(self._analysis_path)

    def write_final_results(self, result: dict[str, Any], analysis: dict[str, Any]) -> None:
        """Mark the run as finished, and delete its checkpoints."""
        _write_json(self._analysis_path, analysis)
        _write_json(self._result_path, result)
        shutil.rmtree(self._checkpoint_directory)
        self._progress_path.unlink(missing_ok=True)


class RunTimer:
    """The elapsed time of a run, accumulated over resumes."""

    def __init__(self, run: RunDirectory, start_time: float, is_main_process: bool = True) -> None:
        """`start_time` is a `time.monotonic()` value. Only the main process stores the elapsed time."""
        self._run, self._is_main_process = run, is_main_process
        self._origin = start_time - run.read_progress().get("seconds", 0.0)

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._origin

    def save_progress(self, stopped_because: str | None = None) -> None:
        if self._is_main_process:
            self._run.write_progress(seconds=self.get_elapsed_seconds(), stopped_because=stopped_because)


def get_selected_settings(search: dict[str, Any]) -> FlatSettings:
    """Return the settings that a search selected for the final model, from a result's `search` entry."""
    return search.get("chosen") or (search.get("best") or {}).get("settings", {})


def resolve_output_directory(out: PathLike | None, name: str) -> Path:
    """Return `out` or, by default, the first of runs/NAME, runs/NAME-2... that does not exist."""
    if out:
        return Path(out)
    suffixes = (f"-{number}" if number > 1 else "" for number in itertools.count(1))
    return next(path for suffix in suffixes if not (path := Path("runs", name + suffix)).exists())


def get_trial_stage(number: int) -> str:
    return f"trial-{number}"


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")
