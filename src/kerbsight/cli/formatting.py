"""Command results as human-readable text."""

import io
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from kerbsight.utils.progress import format_value

CommandResult = dict[str, Any]

MAX_ISSUES_PER_TYPE = 5
MAX_LABEL_ERRORS = 10
MAX_TABLE_WIDTH = 10_000


def format_evaluation_result(result: CommandResult) -> str:
    rows = result["classes"]
    if result["protocol"] == "kitti":
        rows = {
            name: {
                f"{metric.upper()} {level}": ap
                for metric in ("r40", "r11")
                for level, ap in row[metric].items()
            }
            for name, row in rows.items()
        }
    else:
        rows = {name: row for name, row in rows.items() if row["objects"]}
        means = result | {"ap": result["map"], "objects": sum(row["objects"] for row in rows.values())}
        rows["(all)"] = {key: means[key] for key in next(iter(result["classes"].values()))}
    sizes = ", ".join(f"{size} {row['ap']:.2f}" for size, row in result["sizes"].items() if row["objects"])
    headline = "{headline} on {split} ({frames} images): {map:.2f}".format(**result)
    interval = "95% interval {:.1f} to {:.1f}, resampling {}".format(*result["interval"], result["resampled"])
    return _join_lines(
        _format_table(rows),
        f"{headline} ({interval})",
        sizes and f"By size: {sizes}",
        *result["notes"],
        _format_thresholds(result),
    )


def format_training_result(result: CommandResult) -> str:
    confidence = ", ".join(f"{name} {value:.2f}" for name, value in result.get("confidence", {}).items())
    return _join_lines(
        _format_search_summary(result["search"]) if "search" in result else "",
        format_evaluation_result(result),
        *result.get("diagnosis", ()),
        confidence and f"Confidence thresholds: {confidence}",
        f"Run: {result['run']} ({result['seconds']:.0f} s)",
        f"Model: {result['onnx']} ({result['speed']['fps']:.0f} FPS on this machine)",
        f"Report: {result['report']}",
    )


def format_demo_result(result: CommandResult) -> str:
    return (
        f"{format_training_result(result)}\nAnnotated images: {result['pictures']} (the scenes are synthetic)"
    )


def format_comparison_result(result: CommandResult) -> str:
    rows = {
        row["run"]: {"score": row["map"], "difference": row["difference"]}
        | {"95% interval": "{:+.2f} to {:+.2f}".format(*row["interval"]), "verdict": row["verdict"]}
        for row in result["runs"]
    }
    caveat = "{headline}, resampling {resampled}. The variance between training seeds is not included."
    return _join_lines(_format_table(rows), caveat.format(**result), *result["notes"])


def format_detection_result(result: CommandResult) -> str:
    counts = _format_counts({name: count for name, count in result["classes"].items() if count})
    summary = "{} in {frames} frames ({seconds:.1f} s), written to {out}".format(
        counts or "No objects", **result
    )
    if result["ok"]:
        return summary
    return _join_lines(
        summary,
        f"Incomplete. Inputs with errors: {len(result['errors'])}, frames lost: {result['lost_frames']}",
    )


def format_label_result(result: CommandResult) -> str:
    counts = _format_counts({name: count for name, count in result["classes"].items() if count})
    return _join_lines(
        "{frames} of {candidates} candidate frames ({seconds:.1f} s), written to {out}".format(**result),
        f"Pre-labels to review: {counts or 'none'}",
        f"Contact sheet: {result['contact_sheet']}",
        *result["notes"],
        "" if result["ok"] else f"Incomplete. Inputs with errors: {len(result['errors'])}",
    )


def format_export_result(result: CommandResult) -> str:
    change = (
        "mAP on val ({protocol}): {fp32_map:.2f} in FP32, {map:.2f} in INT8\n"
        "FPS on this machine: {fp32_fps:.0f} in FP32, {fps:.0f} in INT8"
    )
    return _join_lines(
        f"{result['onnx']} ({result['bytes'] / 1e6:.1f} MB)",
        change.format(**result["int8"]) if "int8" in result else "",
        _format_thresholds(result),
        *result.get("notes", ()),
        *(f"License: {terms}" for terms in result["card"]["terms"]),
    )


def format_file_list(result: CommandResult) -> str:
    return _join_lines(*result["files"])


def format_benchmark_result(result: CommandResult) -> str:
    percentiles = ", ".join(f"{name} {value:.2f}" for name, value in result["milliseconds"].items())
    rate = "{fps:.1f} FPS on {width}x{height} images, {precision}, --threads {threads}"
    return _join_lines(rate.format(**result), f"Latency in ms: {percentiles}")


def format_conversion_result(result: CommandResult) -> str:
    summary = "{images} images and {boxes} boxes, written as {format} to {out}".format(**result)
    return _join_lines(summary, *(f"{count} {loss}" for loss, count in result["lost"].items()))


def format_check_result(result: CommandResult) -> str:
    lines = [
        "{format}: {images} images ({empty_images} without objects), {boxes} boxes".format(**result),
        _format_counts(result["splits"] | ({"sequences": result["drives"]} if result["drives"] else {})),
        _format_counts(result["names"]),
    ]
    if sizes := result.get("sizes"):
        lines += ["Shorter sides in pixels, at input size {input_size} and stride {stride}:".format(**sizes)]
        lines += [_format_table(sizes["classes"])]
    if band := result.get("band"):
        diagram = "".join(
            "#" if band["top"] <= (row + 0.5) / 40 <= band["bottom"] else "." for row in range(40)
        )
        lines += [
            f"Small objects lie from {band['top']:.0%} to {band['bottom']:.0%} of the height. "
            f"A second pass processes that band at {band['zoom']:.1f} times the resolution:",
            f"top {diagram} bottom",
        ]
    lines += result["notes"]
    issues_by_type = defaultdict(list)
    for issue in result["problems"]:
        issues_by_type["{severity} ({kind})".format(**issue)].append(issue)
    for issue_type, issues in issues_by_type.items():
        for issue in issues[:MAX_ISSUES_PER_TYPE]:
            location = f"{issue['file']}:{issue['line']}" if issue["line"] else issue["file"]
            lines.append(f"{issue_type}: {location}: {issue['message']}")
        if omitted := issues[MAX_ISSUES_PER_TYPE:]:
            lines.append(f"{issue_type}: {len(omitted)} more; --json lists them")
    if label_errors := result.get("suspects"):
        lines.append("The likeliest label errors; --json lists more:")
        for error in label_errors[:MAX_LABEL_ERRORS]:
            names = f"labeled {error['labelled'] or 'nothing'}, predicted {error['seen'] or 'nothing'}"
            lines.append("  {suspicion:.2f} {kind}: {image} {box}, ".format(**error) + names)
    return _join_lines(*lines, "" if issues_by_type else "No problems found.")


def _format_search_summary(search: CommandResult) -> str:
    from kerbsight.reporting.search_gain import describe_search_gain
    from kerbsight.storage.run_directory import get_selected_settings

    best, baseline_score = search["best"], search["default"]["score"]
    if best is None:
        return f"None of {len(search['trials'])} trials scored above 0, so there is no best trial."
    baseline_outcome = "failed" if baseline_score is None else f"scored {baseline_score:.2f}"
    baseline = search["default"]["settings"]
    changes = ", ".join(
        f"{path}={format_value(value)}"
        for path, value in get_selected_settings(search).items()
        if value != baseline[path]
    )
    front = {
        f"trial {row['number']}": {key: row[key] for key in ("milliseconds", "score", "steps")}
        | {path: value for path, value in row["settings"].items() if path.startswith("model.")}
        for row in search.get("front", ())
    }
    return _join_lines(
        _format_table(front),
        f"Trial {best['number']} is the best of {len(search['trials'])}, with {best['score']:.2f} "
        f"on the selection set; the initial settings {baseline_outcome}.",
        describe_search_gain(search),
        f"The final model has {changes or 'the initial settings'}.",
    )


def _format_thresholds(result: CommandResult) -> str:
    table = result.get("thresholds", {})
    met = {name: row | {"confidence": f"{row['confidence']:.3f}"} for name, row in table.items() if row}
    return _join_lines(
        _format_table(met),
        *(f"No threshold meets the target for {name}." for name in table if name not in met),
    )


def _format_table(rows: Mapping[str, Mapping[str, Any]]) -> str:
    if not rows:
        return ""
    from rich.console import Console
    from rich.table import Column, Table

    headers = [key.replace("_", " ") for key in next(iter(rows.values()))]
    table = Table("", *(Column(header, justify="right") for header in headers), box=None, pad_edge=False)
    for name, row in rows.items():
        table.add_row(
            name, *(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row.values())
        )
    # Class names and paths are user input, so they are neither interpreted nor wrapped.
    output = io.StringIO()
    Console(file=output, width=MAX_TABLE_WIDTH, color_system=None, markup=False, emoji=False).print(table)
    return output.getvalue().rstrip("\n")


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _join_lines(*lines: str) -> str:
    return "\n".join(filter(None, lines))
