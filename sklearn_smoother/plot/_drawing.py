"""Helpers that create axes and format user-supplied values as literal text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from .._utils.formatting import format_names, format_single_line

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_MAX_TICKS = 30
# Approximate number of characters of unrotated tick labels that fit on the x-axis of a subplot.
_MAX_HORIZONTAL_LABEL_CHARS = 45
# A bar's name and detail share one line if they exceed `width` by at most this many characters.
_MAX_OVERFLOW_CHARS = 6
LABEL_WIDTH = 26


def get_or_create_axes(ax: Axes | None, figure_size: tuple[float, float] = (6.4, 4.8)) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Plotting requires matplotlib. Install it with: pip install 'sklearn-smoother[plot]'"
        ) from error
    return pyplot.subplots(figsize=figure_size, layout="constrained")[1]


def format_literal_text(value: object, width: int = 30, max_lines: int = 1) -> str:
    """Format `value` in about `max_lines` lines of `width` characters, with mathtext escaped."""
    return _escape_math(textwrap.fill(format_single_line(value, width * max_lines), width))


def format_tick_labels(values: Iterable[object], width: int = 24) -> list[str]:
    """Return escaped single-line labels, which are distinct for values with distinct strings."""
    return list(map(_escape_math, format_names(values, width)))


def _escape_math(text: str) -> str:
    from matplotlib import rcParams

    # Escape `$` instead of setting `parse_math=False`, which is lost when ticks are recreated.
    return text.replace("$", r"\$") if rcParams["text.parse_math"] else text


def prepare_bar_axes(ax: Axes | None, n_bars: int) -> Axes:
    ax = get_or_create_axes(ax, (8, min(1.8 + 0.34 * n_bars, 60)))
    ax.use_sticky_edges = False
    ax.locator_params(axis="x", nbins=4)
    return ax


def format_bar_labels(
    names: Iterable[object], details: Iterable[str], width: int = 24
) -> list[str]:
    labels = []
    for name, detail in zip(format_tick_labels(names, width), details, strict=True):
        parts = [name, *([_escape_math(f"({detail})")] if detail else [])]
        labels.append(
            ("\n" if sum(map(len, parts)) > width + _MAX_OVERFLOW_CHARS else " ").join(parts)
        )
    return labels


def annotate_right_margin(ax: Axes, y_coordinates: Iterable[float], texts: Iterable[str]) -> None:
    """Draw `texts` in a column to the right of `ax`, where they cannot overlap bars or lines."""
    for y_coordinate, text in zip(y_coordinates, texts, strict=True):
        ax.annotate(
            text,
            (1, y_coordinate),
            (4, 0),
            ("axes fraction", "data"),
            "offset points",
            va="center",
            size="small",
        )


def set_categorical_ticks(axis: Axis, names: Sequence[object]) -> None:
    """Label the ticks 0, 1, ... with `names`, subsampled and rotated if they would overlap."""
    tick_indices = range(0, len(names), -(-len(names) // _MAX_TICKS))
    labels = format_tick_labels(names[tick_index] for tick_index in tick_indices)
    needs_rotation = (
        axis is axis.axes.xaxis
        and len(labels) * max(map(len, labels)) > _MAX_HORIZONTAL_LABEL_CHARS
    )
    axis.set_ticks(tick_indices, labels)
    if needs_rotation:
        axis.set_tick_params(labelrotation=90)
    if len(labels) > _MAX_TICKS / 2:
        axis.set_tick_params(labelsize="x-small")
