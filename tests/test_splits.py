import json
import shutil
from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest

import kerbsight
from kerbsight.data.formats.registry import load_dataset
from kerbsight.data.similarity import SimilarityGraph, compute_descriptor
from kerbsight.data.splits import split_by_sequence, split_by_stable_hash
from kerbsight.structures.class_map import ClassMap
from kerbsight.structures.kitti_classes import CLASSES
from kerbsight.utils.image_io import read_image, write_image
from support import TINY_SETTINGS, make_sample, write_files

BOX = (0, 0, 9, 9)


def test_a_rare_class_is_in_both_subsets():
    samples = [
        make_sample(("Cyclist" if i in (3, 17) else "Car", BOX), name=f"{i}-{j}", sequence_id=f"d{i}")
        for i in range(30)
        for j in range(4)
    ]
    split = split_by_sequence(samples, ClassMap(CLASSES), 0.2)
    assert {s.sequence_id for s in split.train}.isdisjoint(s.sequence_id for s in split.holdout)
    assert Counter(s.names[0] for s in split.holdout) == {"Cyclist": 4, "Car": pytest.approx(22, abs=2)}


@pytest.mark.parametrize("missing", [["ImageSets"], ["ImageSets", "mapping"]])
def test_the_automatic_split_divides_no_sequence(writable_dataset, missing):
    for directory in missing:
        shutil.rmtree(writable_dataset / directory)
    dataset = load_dataset(writable_dataset)
    train, val = ({int(s.path.stem) // 3 for s in dataset.get_split(name)} for name in ("train", "val"))
    assert train and val and train.isdisjoint(val)


def test_the_kitti_selection_set_is_stratified_by_class(find_real_data):
    training = load_dataset(find_real_data("kitti")).predefined_splits["train"]
    holdout = split_by_sequence(training, ClassMap(CLASSES), 0.15).holdout
    total, selected = (Counter(name for s in subset for name in s.names) for subset in (training, holdout))
    assert [selected[name] / total[name] for name in CLASSES] == pytest.approx([0.15] * 3, abs=0.03)


def group_descriptors(descriptors):
    graph = SimilarityGraph(descriptors)
    return graph.compute_group_ids(graph.select_stable_links(np.arange(len(descriptors))))


def compute_group_ids(paths):
    return group_descriptors([compute_descriptor(read_image(path)) for path in paths])


def write_sequences(root, lengths, pan, distinct_hues=False):
    """Write one sequence per length, panning across a smooth random strip by `pan` pixels per frame."""
    rng, paths = np.random.default_rng(0), []
    for sequence, length in enumerate(lengths):
        texture = rng.integers(0, 90, (6, 16 + length * pan // 10, 3))
        texture += np.roll([100, 80, 60], sequence) if distinct_hues else rng.integers(0, 160, 3)
        strip = cv2.resize(texture.astype(np.uint8), None, fx=10, fy=10)
        for frame in range(length):
            paths.append(root / f"{sequence}-{frame}.png")
            write_image(paths[-1], strip[:, pan * frame : pan * frame + 160])
    return paths


@pytest.mark.parametrize("distinct_hues", [False, True])
@pytest.mark.parametrize("pan", [0, 12])
def test_the_frames_of_a_sequence_form_one_group(tmp_path, pan, distinct_hues):
    groups = compute_group_ids(write_sequences(tmp_path, [30, 12, 8], pan, distinct_hues))
    assert [len(set(sequence)) for sequence in np.split(groups, [30, 42])] == [1, 1, 1]


@pytest.mark.parametrize("pan", [0, 12])
def test_sequences_of_different_hues_are_separate_groups(tmp_path, pan):
    groups = compute_group_ids(write_sequences(tmp_path, [16] * 3, pan, distinct_hues=True))
    assert sorted(map(set, np.split(groups, 3)), key=min) == [{0}, {1}, {2}]


def test_similarity_groups_rarely_separate_neighboring_kitti_frames(find_real_data, kitti_descriptors):
    root = find_real_data("kitti")
    samples = load_dataset(root).samples
    lines = np.loadtxt(root / "mapping/train_rand.txt", delimiter=",", dtype=int) - 1
    frame_indices = np.loadtxt(root / "mapping/train_mapping.txt", usecols=2)[lines]
    frame_indices = frame_indices[[int(s.path.stem) for s in samples]]
    sequences = np.unique([s.sequence_id for s in samples], return_inverse=True)[1]
    is_neighbor = (sequences[:, None] == sequences) & (abs(frame_indices[:, None] - frame_indices) <= 10)
    groups = group_descriptors([kitti_descriptors[s.path.name] for s in samples])
    separated_fraction = (is_neighbor & (groups[:, None] != groups)).any(axis=1).mean()
    assert separated_fraction < 0.03
    assert np.bincount(groups).max() <= 0.15 * len(samples)


@pytest.mark.parametrize("sequence_id", ["one", None])
def test_one_recording_is_split_into_time_blocks_with_gaps(tmp_path, sequence_id):
    paths = write_sequences(tmp_path, [100], pan=2)
    sample = make_sample(("Car", BOX), sequence_id=sequence_id)
    samples = [replace(sample, path=path) for path in sorted(paths)]
    split = split_by_sequence(samples, ClassMap(CLASSES), 0.2)
    train, holdout = (
        np.array([paths.index(s.path) for s in subset]) for subset in (split.train, split.holdout)
    )
    assert len(holdout) == 20 and len(train) >= 72
    assert np.abs(train[:, None] - holdout).min() == 3


def compute_stable_split(samples):
    split = split_by_stable_hash(samples, ClassMap(CLASSES), 0.2)
    return [set(split.train), set(split.holdout)]


def create_sequences(count):
    return [
        make_sample(("Car", BOX), name=f"{i}-{j}", sequence_id=f"d{i}")
        for i in range(count)
        for j in range(3)
    ]


def test_adding_sequences_reassigns_no_sample():
    samples = create_sequences(1000)
    train, holdout = compute_stable_split(samples)
    assert len(holdout) == pytest.approx(600, abs=100)
    for subset in (samples[:300], samples[900:]):
        assert compute_stable_split(subset) == [train & set(subset), holdout & set(subset)]


def test_adding_images_without_sequence_ids_reassigns_no_sample(tmp_path):
    write_files(tmp_path, dict.fromkeys(f"{index}.png" for index in range(100)))
    samples = [replace(make_sample(("Car", BOX)), path=path) for path in sorted(tmp_path.iterdir())]
    train, holdout = compute_stable_split(samples)
    subset = samples[::2]
    assert compute_stable_split(subset) == [train & set(subset), holdout & set(subset)]


def test_extending_a_recording_reassigns_no_frame():
    samples = [make_sample(("Car", BOX), name=str(index), sequence_id="one") for index in range(1000)]
    train, holdout = compute_stable_split(samples)
    assert len(holdout) == pytest.approx(200, abs=50)
    assert compute_stable_split(samples[:180]) == [train & set(samples[:180]), holdout & set(samples[:180])]


@pytest.mark.parametrize("sequence_count", range(1, 8))
def test_few_sequences_give_two_nonempty_subsets(sequence_count):
    train, holdout = compute_stable_split(create_sequences(sequence_count))
    assert 0 < len(holdout) <= len(train)


def test_the_only_sequence_with_a_class_is_in_train():
    samples = create_sequences(30)
    _, holdout = compute_stable_split(samples)
    cyclist = make_sample(("Cyclist", BOX), sequence_id=holdout.pop().sequence_id)
    train, _ = compute_stable_split([*samples, cyclist])
    assert cyclist in train


def test_a_run_lists_its_split(writable_dataset, tmp_path):
    shutil.rmtree(writable_dataset / "ImageSets")
    kerbsight.train(writable_dataset, out=tmp_path / "run", epochs=0.1, threads=1, settings=TINY_SETTINGS)
    stored_split, dataset = (
        json.loads((tmp_path / "run/split.json").read_text()),
        load_dataset(writable_dataset),
    )
    assert stored_split == {
        split: [f"training/image_2/{s.path.name}" for s in dataset.get_split(split)]
        for split in ("train", "val")
    }


def test_a_model_without_training_image_hashes_keeps_the_balanced_split(writable_dataset):
    shutil.rmtree(writable_dataset / "ImageSets")
    metadata = kerbsight.load().metadata.model_copy(update={"training_images": ""})
    dataset = load_dataset(writable_dataset).match_split_to([metadata])
    assert dataset.get_split("val") == split_by_sequence(dataset.samples, ClassMap(CLASSES), 0.2).holdout
