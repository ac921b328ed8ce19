"""The scripts in benchmarks/ and models/ take too long to run here, but they must be importable."""

import ast
import runpy
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted([*ROOT.glob("benchmarks/*.py"), *ROOT.glob("models/*.py")])
MOCKED_MODULES = ("mealpy", "transformers", "ultralytics")
"""Imported by scripts, but not dependencies of the project."""


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_script_is_importable(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.delenv("KERBSIGHT_DATA", raising=False)
    for name in MOCKED_MODULES:
        monkeypatch.setitem(sys.modules, name, MagicMock())
    runpy.run_path(str(script))
    # Importing the script does not execute the import statements inside its functions.
    nodes = ast.walk(ast.parse(script.read_text("utf-8")))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), script, "exec"), {})
