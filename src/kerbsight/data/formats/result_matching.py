"""Matching of results with samples by image path."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from kerbsight.data.dataset import Dataset
from kerbsight.data.formats.path_index import PathIndex, compute_identity
from kerbsight.structures.sample import Sample
from kerbsight.utils.errors import FileError


def match_by_path[Result](
    path: Path, results: Sequence[tuple[str, Result]], dataset: Dataset, samples: list[Sample]
) -> dict[Sample, Result]:
    """Return the result of each of the `samples` that has one. `results` are (image name, result) pairs."""
    index, evaluated = _index_samples(dataset), set(samples)
    candidates: dict[Sample, list[tuple[int, str, Result]]] = defaultdict(list)
    ambiguous_name = unevaluated_name = None
    for name, result in results:
        matches, length = index.find(name)
        if len(matches) > 1:
            exact = [sample for sample in matches if name.endswith((sample.path.name, sample.path.stem))]
            matches = exact or matches
        evaluated_matches = [sample for sample in matches if sample in evaluated]
        if len(evaluated_matches) > 1:
            first, second, *_ = evaluated_matches
            reason = f"'{name}' may be {first.path} or {second.path}; the results must name its directory"
            raise FileError(path, None, reason)
        if evaluated_matches:
            candidates[evaluated_matches[0]].append((length, name, result))
            ambiguous_name = name if len(matches) > 1 else ambiguous_name
        elif matches:
            unevaluated_name = name
    # A name that occurs in several splits denotes the evaluated one only if all results are for it.
    if ambiguous_name and unevaluated_name:
        reason = f"'{ambiguous_name}' is in several splits, and '{unevaluated_name}' is not in this one"
        raise FileError(path, None, reason)
    if results and not candidates:
        reason = f"has no results for any image of this split, such as {samples[0].path}"
        reason += f"; its first is for '{results[0][0]}'"
        raise FileError(path, None, reason)
    return {sample: _select_result(path, sample, options) for sample, options in candidates.items()}


def _index_samples(dataset: Dataset) -> PathIndex[Sample]:
    index: PathIndex[Sample] = PathIndex(dataset.path if dataset.path.is_dir() else dataset.path.parent)
    for sample in dataset.samples:
        is_file = sample.key is None or (sample.has_image and not sample.temporary_directory)
        if is_file:
            index.add_file(sample.path, sample)
        if sample.key and (not is_file or len(compute_identity(sample.key)) > 1):
            index.add_name(sample.key, sample)
    return index


def _select_result[Result](path: Path, sample: Sample, candidates: list[tuple[int, str, Result]]) -> Result:
    """Return the result whose name has the longest common suffix with the sample's path."""
    (length, name, result), *others = sorted(candidates, key=lambda candidate: -candidate[0])
    for other_length, other_name, other_result in others:
        if other_length == length and other_result != result:
            reason = f"both '{name}' and '{other_name}' may be the results of {sample.path}"
            raise FileError(path, None, reason)
    return result
