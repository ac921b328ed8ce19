"""An experiment's tables as Markdown, and its figures as PNG."""

import html
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

Table = dict[str, dict[str, Any]]
"""Cells by row name and column name. A list in a cell has one value per seed."""
OutputFiles = dict[str, str | bytes]
"""File contents by file name."""

_MARKDOWN_ESCAPES = str.maketrans({"|": "\\|", "[": "\\[", "\\": "\\\\", "\n": " "})


def format_markdown(tables: Mapping[str, Table]) -> str:
    """Return a Markdown document with one section per table."""
    sections = ["With several seeds, a cell is their mean ± their standard deviation.\n"]
    for title, table in tables.items():
        columns = list(dict.fromkeys(column for row in table.values() for column in row))
        rows = [[name, *map(row.get, columns)] for name, row in table.items()]
        sections.append(format_table(title, ["", *columns], rows))
    return "\n".join(sections)


def format_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Return a Markdown heading and table."""
    lines = [f"## {title}", "", _format_row(header), "|---" * len(header) + "|", *map(_format_row, rows)]
    return "\n".join(lines) + "\n"


def group_by_column(rows: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    return {column: [row[column] for row in rows] for column in rows[0]}


def get_class_aps(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the mAP and the AP of each class, by column name."""
    return {"Mean AP": metrics["map"]} | {f"AP {name}": row["ap"] for name, row in metrics["classes"].items()}


def create_figure(panel_count: int) -> Figure:
    """Return a figure with one row of `panel_count` axes."""
    figure = Figure(figsize=(4.8 * panel_count + 1.5, 4), layout="constrained")
    for axes in figure.subplots(1, panel_count, squeeze=False).flat:
        axes.grid()
    return figure


def encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return f"{np.mean(value):.2f}" + (f" ± {np.std(value, ddof=1):.2f}" if len(value) > 1 else "")
    if isinstance(value, float):
        return f"{value:.3g}"
    return "" if value is None else str(value)


def _format_row(values: Sequence[Any]) -> str:
    cells = (html.escape(_format_cell(value)).translate(_MARKDOWN_ESCAPES) for value in values)
    return f"| {' | '.join(cells)} |"
