"""Render small tables as text or HTML, with adaptive precision and escaped user strings."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from html import escape
from os.path import commonprefix
from typing import Literal

import numpy as np

from .dataframes import is_missing

MISSING_TEXT = "(missing)"
POSITIVE_COLOR, NEGATIVE_COLOR, NEUTRAL_COLOR = "#2166ac", "#b2182b", "#999999"

_MAX_TEXT_WIDTH = 40
# Maximum number of feature columns in an HTML table.
MAX_HTML_FEATURES = 40
# Translucent colors are legible in both light and dark notebook themes.
_BORDER_STYLE = "1px solid #8886"
_ROW_STYLES = {
    "row": "",
    "query": "font-weight:bold;background:#f5c21133",
    "total": f"font-weight:bold;border-top:{_BORDER_STYLE}",
    "part": "opacity:.75",
}


def format_single_line(value: object, max_width: int = _MAX_TEXT_WIDTH) -> str:
    text = MISSING_TEXT if is_missing(value) else str(value)
    text = "".join(char if char.isprintable() else " " for char in text)
    # Never truncate a timestamp: removing its middle characters would remove the hour.
    if isinstance(value, datetime | np.datetime64):
        return text
    # Truncate in the middle, because paths and numbered names differ in their suffixes.
    half_width = (max_width - 1) // 2
    return text if len(text) <= max_width else f"{text[:half_width]}…{text[-half_width:]}"


def format_names(values: Iterable[object], max_width: int = _MAX_TEXT_WIDTH) -> list[str]:
    """Apply `format_single_line` to each value, keeping distinct strings distinct."""
    items = list(values)
    texts = [format_single_line(item, sys.maxsize) for item in items]
    names = {
        text: format_single_line(item, max_width) for text, item in zip(texts, items, strict=True)
    }
    for group in _find_collisions(names):
        # Keep the prefix, and the substring where the texts first differ.
        prefix_length = max_width // 4
        start = len(commonprefix(group)) - prefix_length  # noqa: RUF071 (not paths)
        for text in group:
            name = text if start <= prefix_length else f"{text[:prefix_length]}…{text[start:]}"
            names[text] = name if len(name) <= max_width else f"{name[: max_width - 1]}…"
    collisions = (text for group in _find_collisions(names) for text in group)
    for collision_number, text in enumerate(collisions, 1):
        suffix = f"… #{collision_number}"
        names[text] = names[text][: max_width - len(suffix)] + suffix
    return [names[text] for text in texts]


def _find_collisions(names: dict[str, str]) -> list[list[str]]:
    """Return the groups of two or more keys of `names` that have the same value."""
    groups = defaultdict(list)
    for text, name in names.items():
        groups[name].append(text)
    return [group for group in groups.values() if len(group) > 1]


def _format_number(value: float, n_digits: int, sign_option: str) -> str:
    if 1e3 <= abs(value) < 1e15:
        n_decimals = max(0, n_digits - len(str(int(abs(value)))))
        text = f"{value:{sign_option},.{n_decimals}f}"
        return text.rstrip("0").rstrip(".") if n_decimals else text
    return f"{value + 0.0:{sign_option}.{n_digits}g}"


def format_numbers(values: Iterable[float], n_digits: int = 3, sign_option: str = "") -> list[str]:
    """Format `values` with `n_digits` significant digits, or more if needed to distinguish them."""
    values = list(map(float, values))
    n_distinct = len({_format_number(value, 12, sign_option) for value in values})
    while (
        len(set(texts := [_format_number(value, n_digits, sign_option) for value in values]))
        < n_distinct
    ):
        n_digits += 1
    return texts


def format_cells(values: Iterable[object], max_width: int = _MAX_TEXT_WIDTH) -> list[str]:
    """Format one table column, whose values may have any type."""
    items = list(values)
    floats_by_index = {
        index: float(item)
        for index, item in enumerate(items)
        if isinstance(item, float | np.floating) and not np.isnan(item)
    }
    texts = dict(zip(floats_by_index, format_numbers(floats_by_index.values(), 4), strict=True))
    return [texts.get(index, name) for index, name in enumerate(format_names(items, max_width))]


def format_count(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


@dataclass
class TableRow:
    name: str
    # Maps column names to text. A column without an entry is rendered blank.
    cells: dict[str, str]
    kind: Literal["row", "query", "total", "part"] = "row"
    # The signed value that the row's bar represents in HTML output.
    bar_value: float = 0.0
    feature_cells: Sequence[str] = ()


@dataclass
class DisplayTable:
    title: str
    # Column headers. The first is the header of the row names.
    columns: Sequence[str]
    rows: list[TableRow]
    footnote: str
    feature_names: Sequence[str] = field(default_factory=list)

    def _get_cell_texts(self, table_row: TableRow) -> list[str]:
        return [table_row.cells.get(column, "") for column in self.columns[1:]]

    def to_text(self) -> str:
        text_rows = [list(self.columns)]
        for table_row in self.rows:
            text_rows.append(
                [
                    "  " * (table_row.kind == "part") + table_row.name,
                    *self._get_cell_texts(table_row),
                ]
            )
        widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
        body = (
            "  ".join(
                ["", name.ljust(widths[0]), *map(str.rjust, cell_texts, widths[1:], strict=True)]
            ).rstrip()
            for name, *cell_texts in text_rows
        )
        return "\n".join([self.title, *body, *([f"  {self.footnote}"] if self.footnote else [])])

    def to_html(self) -> str:
        max_bar_value = max((abs(table_row.bar_value) for table_row in self.rows), default=0) or 1
        header_row = TableRow(self.columns[0], dict(zip(self.columns, self.columns, strict=True)))
        header_row.feature_cells = self.feature_names
        body = "".join(
            f'<tr style="{_ROW_STYLES[table_row.kind]}">'
            f"{self._render_html_cells(table_row, 'td', max_bar_value)}</tr>"
            for table_row in self.rows
        )
        # These two CSS classes prevent MathJax from typesetting text between dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto;margin-bottom:1em">'
            f"<p><strong>{escape(self.title)}</strong></p>"
            '<table style="border-collapse:collapse;table-layout:auto;white-space:nowrap">'
            f'<thead><tr style="border-bottom:{_BORDER_STYLE}">'
            f"{self._render_html_cells(header_row, 'th', 1)}</tr>"
            f"</thead><tbody>{body}</tbody></table><p><small>{escape(self.footnote)}</small></p></div>"
        )

    def _render_html_cells(self, table_row: TableRow, tag: str, max_bar_value: float) -> str:
        def render_cell(markup: str, style: str = "") -> str:
            return f'<{tag} style="padding:2px 8px;text-align:right;{style}">{markup}</{tag}>'

        indent = ";padding-left:24px" if table_row.kind == "part" else ""
        feature_cells = table_row.feature_cells or [""] * len(self.feature_names)
        return "".join(
            [
                render_cell(escape(table_row.name), f"text-align:left{indent}"),
                *(render_cell(escape(text)) for text in self._get_cell_texts(table_row)),
                render_cell(
                    _render_bar(table_row.bar_value / max_bar_value),
                    f"border-right:{_BORDER_STYLE}" if feature_cells else "",
                ),
                *(render_cell(escape(text)) for text in feature_cells),
            ]
        )


def _render_bar(fraction: float) -> str:
    """Render `fraction`, in [-1, 1], as a bar from the cell's center, rightward if positive."""
    if not np.isfinite(fraction) or not fraction:
        return ""
    bar_width, color = 40 * abs(fraction), POSITIVE_COLOR if fraction > 0 else NEGATIVE_COLOR
    left_margin = 40 - bar_width * (fraction < 0)
    return (
        f'<div style="width:{bar_width:.1f}px;height:.8em;background:{color};'
        f'margin:0 {80 - left_margin - bar_width:.1f}px 0 {left_margin:.1f}px"></div>'
    )
