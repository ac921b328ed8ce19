import shutil
from unittest.mock import patch

import cv2
import numpy as np
import pytest
from matplotlib.figure import Figure

import kerbsight
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.image_hashes import decode_hashes, exclude_images
from kerbsight.evaluation.evaluator import Evaluation
from kerbsight.experiments import mwoa, wog_yolo
from kerbsight.experiments.runner import ExperimentRunner, Variant
from kerbsight.hpo.executors import create_executor
from kerbsight.storage.run_directory import RunDirectory
from kerbsight.swarm import functions
from kerbsight.utils.image_io import read_image
from support import TINY_SETTINGS, make_detections, read_all_files

SMALL_SETTINGS = TINY_SETTINGS | {
    "model.pool_channels": 2,
    "model.hidden": 8,
    "model.classifier": "svm",
    "search.budget": 2,
}


@pytest.mark.parametrize(
    ("function", "x", "value"),
    [
        (functions.ackley, [0] * 20, 0),
        (functions.ackley, [1] * 20, 3.6253849),
        (functions.griewank, [np.pi, 0], 2 + np.pi**2 / 4000),
        (functions.zakharov, [1, 2], 5 + 2.5**2 + 2.5**4),
        (functions.different_powers, [-0.5, 0.5], 1 / 8 + 1 / 16),
        (functions.styblinski_tang, [-2.903534] * 2, -2 * 39.166166),
        (functions.shubert, [-1, -1], (21 * 0.5403023) ** 2),
    ],
)
def test_benchmark_functions_match_hand_computed_values(function, x, value):
    assert function(np.array([x, x])) == pytest.approx([value] * 2, abs=1e-4)


@pytest.fixture(scope="module")
def saved_figures():
    """The Matplotlib figures that this module saves, by the bytes of their files."""
    figures, savefig = {}, Figure.savefig

    def record_figure(figure, file, **options):
        savefig(figure, file, **options)
        figures[file.getvalue()] = figure

    with patch.object(Figure, "savefig", record_figure):
        yield figures


def count_curves(figures, path):
    """Return, for each panel of the figure at `path`, the number of lines that have finite points."""
    assert read_image(path).std() > 0
    return [
        sum(np.isfinite(line.get_xydata()).all(axis=1).any() for line in axes.lines)
        for axes in figures[path.read_bytes()].axes
    ]


@pytest.mark.parametrize(
    ("study", "options", "message"),
    [
        ("mwoa", {"runs": 0}, "`runs` must be >= 1, got 0"),
        ("mwoa", {"seed": -1}, "`seed` must be >= 0, got -1"),
        ("mwoa", {"time": "1m"}, "accepts only `out`, `runs` and `seed`"),
        ("brpn", {}, "requires a dataset"),
        ("brpn", {"data": "data", "random_split": True}, "only to the wog-yolo study"),
        ("wog-yolo", {"data": "data", "random_split": True, "predictions": ["results"]}, "does not use"),
    ],
)
def test_invalid_arguments_are_rejected(study, options, message, tmp_path):
    with pytest.raises(kerbsight.KerbsightError, match=message):
        kerbsight.reproduce(study, out=tmp_path, **options)


def test_mwoa_leads_only_if_the_optimum_is_at_the_origin(tmp_path, monkeypatch, saved_figures):
    monkeypatch.setattr(mwoa, "PROBLEMS", dict(list(functions.PROBLEMS.items())[:2]))
    result = kerbsight.reproduce("mwoa", out=tmp_path, runs=1)
    centered, shifted = (
        {method: row["median"] for method, row in result[optimum]["F1 Ackley"].items()}
        for optimum in mwoa.OPTIMA
    )
    assert min(centered, key=centered.get) == "MWOA"
    assert shifted["MWOA"] > shifted["GWO"] > shifted["CMA-ES"]
    assert f"{shifted['MWOA']:.3g}" in (tmp_path / "table1.md").read_text()
    assert count_curves(saved_figures, tmp_path / "figure2.png") == [len(centered)] * 4


@pytest.mark.parametrize("name", ["table1.md", "figure2.png", "results.json"])
def test_mwoa_study_does_not_overwrite_its_outputs(name, tmp_path):
    (tmp_path / name).write_text("previous output")
    with pytest.raises(kerbsight.KerbsightError, match="will not be overwritten"):
        kerbsight.reproduce("mwoa", out=tmp_path)


def test_brpn_study_end_to_end(synthetic_dataset, tmp_path, fake_clock, monkeypatch, saved_figures, subtests):
    monkeypatch.setattr("kerbsight.experiments.brpn_analysis.LOSS_BATCH_COUNT", 1)
    options = {"out": tmp_path, "time": "39s", "runs": 1, "threads": 1, "settings": SMALL_SETTINGS}
    result = kerbsight.reproduce("brpn", synthetic_dataset, **options)
    tables = {title.partition(" (")[0]: table for title, table in result["tables"].items()}
    proposals = tables["Proposals, first seed"]
    with subtests.test("the time budget is divided among the runs"):
        assert {row["Steps"] for row in tables["The standard loss on training batches"].values()} == {3}
        assert RunDirectory(tmp_path / "brpn/search").read_manifest().settings["train.time"] == 5 * 3
    with subtests.test("the search trains no final model"):
        assert not list(tmp_path.glob("brpn/search/**/*.safetensors"))
    with subtests.test("tables"):
        assert list(tables["AP by class"]) == ["Faster R-CNN", "BRPN-GE", "BRPN"]
        first_trial = tables["The coefficients during GWO"]["Trial 0"]
        assert first_trial.items() >= {"loss.lam": 1, "loss.eta": 1}.items()
        coefficients = tables["The coefficients at full length, on the selection set"]
        assert coefficients["Used for BRPN"] == {"loss.lam": 1, "loss.theta": 0.5, "loss.eta": 1}
        assert proposals["BRPN"]["Recall at IoU 0.5, 150"] < proposals["BRPN"]["Recall at IoU 0.5, 850"]
    with subtests.test("figures"):
        assert set(count_curves(saved_figures, tmp_path / "recall.png")) == {len(proposals)}
        assert count_curves(saved_figures, tmp_path / "roc.png") == [len(proposals)]
        assert count_curves(saved_figures, tmp_path / "coefficients.png") == [3, 1]
    with subtests.test("a rerun requires resume with the same arguments"):
        with pytest.raises(kerbsight.KerbsightError, match="add `resume`"):
            kerbsight.reproduce("brpn", synthetic_dataset, **options)
        with pytest.raises(kerbsight.KerbsightError, match="began with time = 39"):
            kerbsight.reproduce("brpn", synthetic_dataset, resume=True, **options | {"time": "1m"})
    with subtests.test("resuming reuses the completed runs"):
        run_files = read_all_files(tmp_path / "brpn")
        monkeypatch.setattr("kerbsight.experiments.runner.SEARCH_TIME_SLICES", 8)  # as another release might
        assert kerbsight.reproduce("brpn", synthetic_dataset, resume=True, **options) == result
        assert read_all_files(tmp_path / "brpn") == run_files


def test_selected_settings_apply_only_if_better_at_full_length(synthetic_dataset, tmp_path, monkeypatch):
    is_perfect, evaluated = [], []

    def evaluate_predictor(predictor, samples, protocol):
        evaluated.append((predictor.metadata, samples))
        count = None if is_perfect.pop(0) else 0
        rows = [[(name, box, 1) for name, box in zip(s.names, s.boxes, strict=True)] for s in samples]
        detections = [make_detections(*row[:count]) for row in rows]
        return Evaluation(protocol, samples, detections, predictor.metadata.class_map)

    search = {"default": {"settings": {"train.lr": 0.003}}, "chosen": {"train.lr": 0.001}}
    monkeypatch.setattr(ExperimentRunner, "_run_search", lambda *_: search)
    monkeypatch.setattr("kerbsight.experiments.confirmation.evaluate_predictor", evaluate_predictor)
    settings = TINY_SETTINGS | {"model.name": "kerb-n", "train.epochs": 0.1}
    runner = ExperimentRunner(
        synthetic_dataset, tmp_path, None, range(1), create_executor(1, None, 1), options={"threads": 1}
    )
    variants = [Variant("first", "first", settings), Variant("tuned", "tuned", settings, True, True)]

    def read_lr(run_name):
        return RunDirectory(tmp_path / "tuned" / run_name).read_manifest().settings["train.lr"]

    for outcomes, expected_lr in {(True, False): 0.003, (True, True): 0.003, (False, True): 0.001}.items():
        is_perfect += outcomes
        runner.run_variants(variants)
        assert read_lr("seed-0") == expected_lr
        shutil.rmtree(tmp_path / "tuned/seed-0")
    assert (read_lr("confirm-starting"), read_lr("confirm-selected")) == (0.003, 0.001)
    val_paths = {sample.path for sample in load_dataset(synthetic_dataset).get_split("val")}
    for metadata, samples in evaluated:
        assert exclude_images(samples, decode_hashes(metadata.training_images)) == samples
        assert val_paths.isdisjoint(sample.path for sample in samples)


def test_random_split_divides_training_sequences_and_is_labeled_leaky(synthetic_dataset, tmp_path):
    with (
        patch.object(ExperimentRunner, "run_variants", autospec=True) as run_variants,
        patch.object(wog_yolo, "analyze_results", return_value=({"Ablation": {}}, {})),
    ):
        kerbsight.reproduce("wog-yolo", synthetic_dataset, out=tmp_path, random_split=True)
        kerbsight.reproduce("wog-yolo", synthetic_dataset, out=tmp_path, random_split=True, resume=True)
    assert "## Ablation (leaky: random split)" in (tmp_path / "tables.md").read_text()
    originals = {sample.path.name: sample for sample in load_dataset(synthetic_dataset).get_split("train")}
    dataset = load_dataset(run_variants.call_args.args[0].data)
    assert {sample.path.name: sample.boxes.tolist() for sample in dataset.samples} == {
        name: sample.boxes.tolist() for name, sample in originals.items()
    }
    train, val = (
        [originals[s.path.name].sequence_id for s in dataset.get_split(n)] for n in ("train", "val")
    )
    assert (len(train), len(val)) == (19, 5)
    assert set(train) & set(val)
    with pytest.raises(kerbsight.KerbsightError, match="began with random_split = True"):
        kerbsight.reproduce("wog-yolo", synthetic_dataset, out=tmp_path, resume=True)


def test_wog_yolo_study_end_to_end(synthetic_dataset, tmp_path, saved_figures, subtests):
    predictions = tmp_path / "<b>|perfect"
    predictions.mkdir()
    for label_path in (synthetic_dataset / "training/label_2").iterdir():
        rows = label_path.read_text().splitlines()
        (predictions / label_path.name).write_text("".join(f"{row} 0.9\n" for row in rows))
    overrides = {"model.width": 0.125, "model.input_size": 64, "train.epochs": 0.1, "search.budget": 1}
    result = kerbsight.reproduce(
        "wog-yolo",
        synthetic_dataset,
        out=tmp_path / "study",
        runs=1,
        predictions=[predictions],
        threads=1,
        settings=SMALL_SETTINGS | overrides,
    )
    ablation, comparison, hyperparameters = result["tables"].values()
    with subtests.test("tables"):
        assert len(ablation) == 6
        assert ablation["+ G-C3"]["Parameters, M"] < ablation["+ fourth head"]["Parameters, M"]
        assert "kerb-n" in comparison
        assert hyperparameters["train.lr"]["Default"] == 0.01
    with subtests.test("external predictions"):
        assert comparison[f"Results in {predictions}"]["F1"] == 100
        assert "&lt;b&gt;\\|perfect" in (tmp_path / "study/tables.md").read_text()
    with subtests.test("figures"):
        assert set(count_curves(saved_figures, tmp_path / "study/losses.png")) == {len(wog_yolo.ABLATION)}
        # The first row shows the first validation image, once for each of two models.
        image = read_image(load_dataset(synthetic_dataset).get_split("val")[0].path)
        width = wog_yolo.EXAMPLE_WIDTH
        expected_row = np.tile(
            cv2.resize(image, (width, width * image.shape[0] // image.shape[1])), (1, 2, 1)
        )
        first_row = read_image(tmp_path / "study/detections.jpg")[: len(expected_row)]
        assert np.median(cv2.absdiff(first_row, expected_row)) < 4
