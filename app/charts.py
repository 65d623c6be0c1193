"""A report's charts. A line is the mean over a configuration's seeds, and its band their range."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D

from callboard.core.spaces import Array
from callboard.histories import POINTS, Group, History, Line, score
from callboard.runtime.catalogue import ROLES

PALETTE = [colors.to_hex(colormaps["tab10"](index)) for index in (0, 1, 2, 3, 4, 5, 6, 8, 9)]
GREY, WIDTH, COLUMNS = "#c4c4c4", 12, 4
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A name with dollar signs stays text.
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def colour(rank: int) -> str:
    return PALETTE[rank] if rank < len(PALETTE) else GREY


def height(groups: list[Group]) -> float:
    """In inches."""
    return sum(_heights(groups))


def draw(figure: SubFigure, groups: list[Group]) -> None:
    """All charts of one environment, whose `groups` come best first. Only the best few have a colour."""
    unit, heights = " or ".join(sorted({group.unit for group in groups})), _heights(groups)
    figure.suptitle(_short(groups[0].subject), fontsize=13, fontweight="bold")
    rows = figure.add_gridspec(len(heights), COLUMNS, height_ratios=heights)
    _curves(figure.add_subplot(rows[0, :2]), groups, score, "return", unit)
    _curves(figure.add_subplot(rows[0, 2:]), groups, score, "return", "seconds")
    _legend(figure.add_subplot(rows[1, :]), groups)
    for index, key in enumerate(_losses(groups)):
        axes = figure.add_subplot(rows[2 + index // COLUMNS, index % COLUMNS])
        _curves(axes, groups, operator.methodcaller("get", key), key.replace("_", " "), unit)
    places = rows[-1, :].subgridspec(1, len(ROLES))
    for index, role in enumerate(ROLES):
        _time_at_work(figure.add_subplot(places[index]), groups[: len(PALETTE)], role)


def _heights(groups: list[Group]) -> list[float]:
    listed = 0.2 * min(len(groups), len(PALETTE) + 1)
    return [3.6, listed, *[2.0] * -(-len(_losses(groups)) // COLUMNS), 0.8 + listed]


def _losses(groups: list[Group]) -> list[str]:
    return sorted({key for group in groups for run in group.runs for key in run.last if key.endswith("loss")})


def _short(text: str) -> str:
    """Control characters would make the SVG invalid."""
    return "".join(each if each.isprintable() else "?" for each in text[:130]) + "…" * (len(text) > 130)


def band(runs: list[History], x: str, y: Callable[[Line], float | None]) -> tuple[Array, Array]:
    """Places `[P]`, and each run's value there, `[R, P]`, which is NaN where the run has none.

    A finished run keeps its last value. Or the mean would end with a jump to the one that ran longest.
    """
    series = [[(line[x], value) for line in run.lines if (value := y(line)) is not None] for run in runs]
    places = np.unique([place for points in series for place, _ in points])
    places = places[np.linspace(0, len(places) - 1, min(len(places), POINTS)).round().astype(int)]
    values = []
    for run, points in zip(runs, series, strict=True):
        if points:
            xs, ys = np.array(points).T
            values.append(np.interp(places, xs, ys, np.nan, ys[-1] if run.state == "finished" else np.nan))
    return places, np.array(values)


def _curves(axes: Axes, groups: list[Group], y: Callable[[Line], float | None], name: str, x: str) -> None:
    for rank, group in reversed(list(enumerate(groups))):
        places, values = band(group.runs, x if x == "seconds" else group.unit, y)
        if len(places):
            axes.plot(places, np.nanmean(values, 0), "-" if len(places) > 1 else "o", color=colour(rank))
        if len(values) > 1 and rank < len(PALETTE):
            spread = np.nanmin(values, 0), np.nanmax(values, 0)
            axes.fill_between(places, *spread, color=colour(rank), alpha=0.18, linewidth=0)
    axes.set(xlabel=x, ylabel=name, xlim=(0, None))
    axes.xaxis.set_major_formatter(ticker.EngFormatter())
    axes.grid(alpha=0.25)


def _legend(axes: Axes, groups: list[Group]) -> None:
    rows = [group.row() for group in groups[: len(PALETTE)]]
    labels = [f"{_short(row['configuration'])}: {row['final return']} ({row['runs']})" for row in rows]
    labels += [f"{len(groups) - len(rows)} others"] * (len(groups) > len(rows))
    handles = [Line2D([], [], color=colour(rank), linewidth=3) for rank in range(len(labels))]
    axes.legend(handles, labels, loc="center left", frameon=False).set_in_layout(False)
    axes.set_axis_off()


def _time_at_work(axes: Axes, groups: list[Group], role: str) -> None:
    for rank, group in enumerate(groups):
        work, wait = (
            sum(run.last.get(f"{role}_{kind}_seconds", 0) for run in group.runs) for kind in ("work", "wait")
        )
        axes.barh(-rank, work / (work + wait or 1), color=colour(rank))
    axes.set(xlabel=f"{role}: share of the time at work", xlim=(0, 1), yticks=[])
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
