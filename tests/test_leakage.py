"""No score or threshold comes from images that the model trained on."""

import shutil

import cv2
import pytest

import kerbsight
from kerbsight import KerbsightError
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.image_hashes import hash_images
from kerbsight.data.splits import split_by_sequence, split_off_unseen_samples
from kerbsight.structures.class_map import ClassMap
from kerbsight.structures.kitti_classes import CLASSES
from kerbsight.tuning.objective import Objective
from support import TINY_SETTINGS


def move_to_val(data, count):
    """Move the first `count` training images to the val split."""
    names = (data / "ImageSets/train.txt").read_text().splitlines(keepends=True)
    (data / "ImageSets/train.txt").write_text("".join(names[count:]))
    with (data / "ImageSets/val.txt").open("a") as val:
        val.writelines(names[:count])


def test_eval_excludes_training_images(synthetic_dataset, writable_dataset, converged_run):
    move_to_val(writable_dataset, 3)
    result = kerbsight.eval(writable_dataset, converged_run)
    assert (result["frames"], result["map"]) == (6, kerbsight.eval(synthetic_dataset, converged_run)["map"])
    assert "Left out of the score: 3 images that the model trained on." in result["notes"]


def test_eval_scores_the_entire_train_split(synthetic_dataset, converged_run):
    assert kerbsight.eval(synthetic_dataset, converged_run, split="train")["frames"] == 24


def test_eval_rejects_a_val_split_of_only_training_images(writable_dataset, converged_run):
    (writable_dataset / "ImageSets/val.txt").write_text("")
    move_to_val(writable_dataset, 3)
    with pytest.raises(KerbsightError, match="trained on every image of the val split"):
        kerbsight.eval(writable_dataset, converged_run)


def test_a_fine_tuned_model_inherits_its_parents_training_images(writable_dataset, one_epoch_run, tmp_path):
    move_to_val(writable_dataset, 3)
    result = kerbsight.train(
        writable_dataset, model=one_epoch_run, out=tmp_path / "run", epochs=0.1, threads=1
    )
    assert result["frames"] == kerbsight.eval(writable_dataset, tmp_path / "run")["frames"] == 6


def test_compare_excludes_the_training_images_of_every_model(writable_dataset, one_epoch_run, tmp_path):
    move_to_val(writable_dataset, 3)
    kerbsight.train(writable_dataset, out=tmp_path / "run", epochs=0.1, threads=1, settings=TINY_SETTINGS)
    result = kerbsight.compare([tmp_path / "run", one_epoch_run], data=writable_dataset)
    assert result["notes"] == ["Left out of the score: 3 images that the model trained on."]


def test_training_excludes_copies_of_val_images(writable_dataset, tmp_path):
    images = writable_dataset / "training/image_2"
    shutil.copy(images / "000012.jpg", images / "000000.jpg")
    settings = TINY_SETTINGS | {"train.batch": 1}
    result = kerbsight.train(writable_dataset, out=tmp_path / "run", epochs=1, threads=1, settings=settings)
    assert (result["steps"], result["frames"]) == (23, 6)
    assert "Not trained on: 1 copies of val images, which would leak." in result["notes"]


def test_a_sequence_in_both_splits_is_noted_with_the_score(writable_dataset, tmp_path):
    move_to_val(writable_dataset, 1)
    kerbsight.train(writable_dataset, out=tmp_path / "run", epochs=0.1, threads=1, settings=TINY_SETTINGS)
    texts = [(tmp_path / "run" / name).read_text() for name in ("result.json", "report.html")]
    for text in (*texts, str(kerbsight.eval(writable_dataset, tmp_path / "run")["notes"])):
        assert "1 sequences have images in both train and val" in text


def test_exported_thresholds_reach_the_target_recall_on_unseen_images(
    synthetic_dataset, converged_run, tmp_path
):
    result = kerbsight.export(converged_run, data=synthetic_dataset, recall=0.3, out=tmp_path)
    assert min(row["recall"] for row in result["thresholds"].values()) >= 30


def test_export_counts_the_training_images_in_val(writable_dataset, converged_run, tmp_path):
    move_to_val(writable_dataset, 3)
    notes = kerbsight.export(converged_run, data=writable_dataset, recall=0.3, out=tmp_path)["notes"]
    assert notes == ["Left out of the score: 3 images that the model trained on."]


def test_train_rejects_a_val_split_that_the_parent_trained_on(writable_dataset, one_epoch_run, tmp_path):
    (writable_dataset / "ImageSets/val.txt").write_text("")
    move_to_val(writable_dataset, 3)
    with pytest.raises(KerbsightError, match="trained on every image of the val split"):
        kerbsight.train(writable_dataset, model=one_epoch_run, out=tmp_path / "run", epochs=0.1, threads=1)
    assert not (tmp_path / "run").exists()


def test_tune_rejects_a_parent_that_trained_on_every_sequence(synthetic_dataset, one_epoch_run, tmp_path):
    with pytest.raises(KerbsightError, match="sequences that the initial weights have not trained on"):
        kerbsight.tune(synthetic_dataset, model=one_epoch_run, out=tmp_path / "run", epochs=0.1, threads=1)


def test_a_selection_set_excludes_the_sequence_of_a_training_image(synthetic_dataset):
    samples, classes = load_dataset(synthetic_dataset).get_split("train"), ClassMap(CLASSES)
    seen = split_by_sequence(samples, classes, 0.15).holdout[0]
    split = split_off_unseen_samples(samples, classes, 0.15, set(hash_images([seen])))
    assert split.holdout and seen.sequence_id not in {sample.sequence_id for sample in split.holdout}
    assert len(split.train) + len(split.holdout) == len(samples)


def test_a_resumed_search_scores_only_images_that_the_parent_has_not_seen(
    writable_dataset, one_epoch_run, tmp_path, monkeypatch
):
    (writable_dataset / "ImageSets/val.txt").write_text("000027\n000028\n000029\n")
    selections = []

    def record_selection(objective, predictor, samples):
        selections.append({sample.sequence_id for sample in samples})
        if len(selections) == 1:
            raise KeyboardInterrupt
        return 1.0

    monkeypatch.setattr(Objective, "compute_score", record_selection)
    settings = {"search.budget": 1}
    with pytest.raises(KeyboardInterrupt):
        kerbsight.tune(
            writable_dataset,
            model=one_epoch_run,
            out=tmp_path / "run",
            epochs=0.1,
            threads=1,
            settings=settings,
        )
    kerbsight.tune(writable_dataset, out=tmp_path / "run", resume=True, threads=1)
    assert selections == [{"drive_0004"}] * 2


def test_the_weights_survive_a_failed_export(synthetic_dataset, tmp_path, monkeypatch):
    def fail_export(*arguments):
        raise KerbsightError("export failed")

    monkeypatch.setattr("kerbsight.pipelines.finalization.export_and_verify_onnx", fail_export)
    with pytest.raises(KerbsightError, match="export failed"):
        kerbsight.train(synthetic_dataset, out=tmp_path, epochs=0.1, threads=1, settings=TINY_SETTINGS)
    assert kerbsight.load(tmp_path / "model.safetensors").classes == CLASSES


@pytest.mark.parametrize(("scale", "quality"), [(1, 40), (0.5, 80), (1.5, 80)])
def test_training_excludes_reencoded_copies_of_val_images(writable_dataset, scale, quality):
    images = writable_dataset / "training/image_2"
    copy = cv2.resize(cv2.imread(images / "000012.jpg"), None, fx=scale, fy=scale)
    cv2.imwrite(images / "000000.jpg", copy, [cv2.IMWRITE_JPEG_QUALITY, quality])
    (writable_dataset / "training/label_2/000000.txt").write_text("")
    notes = load_dataset(writable_dataset).describe_training_omissions(ClassMap(CLASSES))
    assert "Not trained on: 1 copies of val images, which would leak." in notes


def test_an_image_that_differs_by_a_small_object_is_not_a_copy(writable_dataset):
    images = writable_dataset / "training/image_2"
    image = cv2.imread(images / "000012.jpg")
    image[10:18, 10:18] = 0
    cv2.imwrite(images / "000000.jpg", image)
    assert len(load_dataset(writable_dataset).get_split("train")) == 24
