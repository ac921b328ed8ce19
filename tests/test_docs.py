import annotationlib
import inspect
import re
import shutil
from pathlib import Path
from typing import get_args, get_type_hints, is_typeddict

import pytest
import yaml

import kerbsight
from kerbsight import swarm
from kerbsight.config.loader import flatten_settings, resolve_settings
from kerbsight.config.presets import MODELS
from kerbsight.inference.predictor import FrameResult
from kerbsight.pipelines.options import TrainOptions
from kerbsight.swarm.sampler import SwarmSampler
from kerbsight.utils.image_io import read_image
from support import TINY_SETTINGS, write_video

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
API_PAGE = ROOT / "docs/api.md"
EXAMPLE_CHECKS = {
    "LossRecorder(": lambda names, output: float(output) > 0 and any(Path("logs").glob("events.*")),
    "kerbsight.eval(": lambda names, output: output.startswith(f"{names['scores']['map']} "),
    "detections = predictor(": lambda names, output: (
        names["detections"].classes == ("Car", "Pedestrian", "Cyclist")
    ),
    "minimize(": lambda names, output: abs(names["result"].x - 1).max() < 0.01,
    "SwarmSampler(": lambda names, output: abs(names["study"].best_params["x"] - 1) < 0.1,
    "optuna.load_study(": lambda names, output: output.count("'train.lr'") == 3,
    "kerbsight.search(": lambda names, output: 3e-4 < names["best"].settings["lr"] < 3e-3,
}
"""For an example that contains the key: a predicate of its variables and its standard output."""
UNSET_DEFAULT_PATTERN = r"none|fitted|(from|by) .*"
"""How docs/settings.md describes a default that is empty in the schema."""


def list_examples(language):
    return [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S))
    ]


def read_documented_defaults():
    """Yield (model name, setting key, default) from docs/settings.md. An unset default is None."""
    model_name = "kerb-n"
    for line in (ROOT / "docs/settings.md").read_text("utf-8").splitlines():
        if line.startswith(("For ", "## ")):
            match = re.search(r"The defaults are `(.*?)`", line)
            model_name = match[1] if match else "kerb-n"
        elif line.startswith("| `"):
            key_cell, default_cell = line.split(" | ")[:2]
            keys = re.findall(r"`(.*?)`", key_cell)
            is_unset = re.fullmatch(UNSET_DEFAULT_PATTERN, default_cell)
            defaults = [None] if is_unset else yaml.safe_load(f"[{default_cell.removeprefix('fitted, or')}]")
            for key, default in zip(
                keys, defaults * len(keys) if len(defaults) == 1 else defaults, strict=True
            ):
                yield model_name, key, default


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def get_public_objects():
    public_objects = {name: getattr(kerbsight, name) for name in dir(kerbsight) if name != "eval"}
    return public_objects | {
        "minimize": swarm.minimize,
        "Optimizer": swarm.Optimizer,
        "SwarmSampler": SwarmSampler,
    }


def load_documented_stubs():
    """Return the functions and classes that the `pyi` blocks of docs/api.md define, by name."""
    stubs = {}
    exec("\n".join(re.findall(r"```pyi\n(.*?)```", API_PAGE.read_text("utf-8"), re.S)), {}, stubs)
    return stubs


def format_signature(function):
    return str(inspect.signature(function, annotation_format=annotationlib.Format.STRING))


def find_typed_dicts(annotation):
    """Yield the TypedDicts in `annotation`, including nested ones."""
    if is_typeddict(annotation):
        yield annotation
    for child in get_type_hints(annotation).values() if is_typeddict(annotation) else get_args(annotation):
        yield from find_typed_dicts(child)


@pytest.fixture(scope="module")
def tuned_run(synthetic_dataset, tmp_path_factory):
    run = tmp_path_factory.mktemp("tuned")
    settings = TINY_SETTINGS | {"search.population": 3, "search.iterations": 0}
    kerbsight.tune(synthetic_dataset, out=run, epochs=0.2, threads=1, settings=settings)
    return run


@pytest.mark.parametrize("code", list_examples("python"))
def test_python_examples_run(code, synthetic_dataset, tuned_run, tmp_path, monkeypatch, capsys):
    shutil.copytree(synthetic_dataset, tmp_path / "DATA")
    shutil.copytree(tuned_run, tmp_path / "runs/tuned")
    shutil.copy(synthetic_dataset / "training/image_2/000000.jpg", tmp_path / "street.jpg")
    write_video(tmp_path / "drive.avi", [read_image(tmp_path / "street.jpg")] * 3)
    monkeypatch.chdir(tmp_path)
    train = kerbsight.train

    def train_briefly(data, settings=None, **options):
        return train(data, epochs=0.2, threads=1, settings=TINY_SETTINGS | (settings or {}), **options)

    monkeypatch.setattr(kerbsight, "train", train_briefly)
    names = {}
    exec(code, names)
    assert len(names) > 2
    output = capsys.readouterr().out
    if re.search(r"^print\(", code, re.M):
        assert re.search(r"\d", output) and not re.search(r"\b(nan|None)\b", output)
    for path in re.findall(r'\bout="(.*?)"', code):
        assert Path(path).exists()
    for call, is_correct in EXAMPLE_CHECKS.items():
        assert call not in code or is_correct(names, output), call


@pytest.mark.parametrize("call", EXAMPLE_CHECKS)
def test_each_example_check_applies_to_an_example(call):
    assert any(call in example.values[0] for example in list_examples("python"))


@pytest.mark.parametrize("text", list_examples("yaml"))
def test_settings_examples_are_accepted(text, tmp_path):
    (tmp_path / "example.yaml").write_text(text)
    assert (
        TrainOptions(config=tmp_path / "example.yaml").resolve_settings() != TrainOptions().resolve_settings()
    )


def test_the_settings_page_lists_exactly_the_settings():
    assert {key for _, key, _ in read_documented_defaults()} == {
        key for name in MODELS for key in flatten_settings(resolve_settings({"model.name": name}))
    }


def test_the_settings_page_has_the_schema_defaults():
    defaults = {name: flatten_settings(resolve_settings({"model.name": name})) for name in MODELS}
    for model_name, key, documented in read_documented_defaults():
        actual = defaults[model_name][key]
        if documented is None:
            assert actual in (None, {}, []), key
        else:
            assert documented == (list(actual) if key == "search.space" else actual), key


def test_the_api_page_has_every_public_function():
    functions = {name for name, value in get_public_objects().items() if inspect.isfunction(value)}
    assert functions == {name for name, stub in load_documented_stubs().items() if inspect.isfunction(stub)}


def test_the_api_page_has_the_actual_signatures():
    public_objects = get_public_objects()
    for name, stub in load_documented_stubs().items():
        if inspect.isfunction(stub):
            assert format_signature(stub) == format_signature(public_objects[name]), name
        for method in filter(inspect.isfunction, vars(stub).values()):
            actual = getattr(public_objects[name], method.__name__)
            assert format_signature(method) == format_signature(actual), method.__qualname__


def test_the_api_page_has_the_actual_result_keys():
    tables = re.findall(
        r"^\| `(\w+)` \| Meaning \|\n\|[-|]+\n((?:\|.*\n)+)", API_PAGE.read_text("utf-8"), re.M
    )
    documented = {
        name: set(re.findall(r"`(\w+)`", "".join(row.split("|")[1] for row in rows.splitlines())))
        for name, rows in tables
    }
    result_types = {kerbsight.Detections, kerbsight.SearchResult, FrameResult}
    for value in get_public_objects().values():
        result_types.update(
            find_typed_dicts(get_type_hints(value)["return"] if inspect.isfunction(value) else value)
        )
    expected = {}
    for result_type in result_types:
        # Keys that are inherited from a documented type stand only in that type's table.
        bases = result_types.intersection(getattr(result_type, "__orig_bases__", ()))
        expected[result_type.__name__] = set(get_type_hints(result_type)).difference(
            *map(get_type_hints, bases)
        )
    assert documented == expected


def test_relative_links_resolve():
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", ROOT / "models/README.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in list_anchors(target), f"{page.name}: {path}#{anchor}"
