"""Charts as inline SVG, whose text takes the page's colour."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

INK = "#010203"  # replaced in the SVG
# Paul Tol's vibrant scheme and three of his bright one: distinct to the colour-blind, on white and on black.
COLOURS = ["#0077bb", "#ee7733", "#009988", "#ee3377", "#33bbee", "#cc3311", "#aa3377", "#ccbb44", "#228833"]
GREY = "#999999"
LONGEST_LABEL = 28
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "cpt",
    "text.parse_math": False,
    "font.size": 10,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": GREY,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.markersize": 4,
}

Series = Mapping[str, tuple[Sequence[float], Sequence[float | None]]]


class Chart:
    axes: Axes
    svg: Markup


@contextmanager
def chart(x_label: str, y_label: str, size: tuple[float, float] = (4.8, 3.0)) -> Iterator[Chart]:
    """Draw on `axes`. Afterwards `svg` has the result, with a legend of whatever has a label."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # glyphs that it lacks; the browser draws the text
        result, figure = Chart(), Figure(figsize=size)
        result.axes = axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        yield result
        handles, labels = axes.get_legend_handles_labels()
        if labels:
            columns = max(1, min(4, 48 // (max(map(len, labels)) + 5)))
            axes.legend(handles, labels, loc="lower left", bbox_to_anchor=(-0.02, 1), ncols=columns)
        text = io.StringIO()
        metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(text, format="svg", bbox_inches="tight", transparent=True, metadata=metadata)
    svg = text.getvalue()
    result.svg = Markup(svg[svg.index("<svg") :].replace(INK, "currentColor"))  # matplotlib escapes all text


def short(name: str) -> str:
    """A legend would leave out a label that begins with an underscore."""
    name = "\u200b" * name.startswith("_") + name
    return name if len(name) <= LONGEST_LABEL else f"{name[: LONGEST_LABEL - 1]}…"


def colours_for(names: Sequence[str]) -> dict[str, str]:
    return {name: COLOURS[number % len(COLOURS)] for number, name in enumerate(names)}


def lines(
    series: Series,
    x_label: str,
    y_label: str,
    colours: Mapping[str, str],
    dashed: Sequence[str] = (),
    dividers: Sequence[float] = (),
    level: float | None = None,
) -> Markup:
    with chart(x_label, y_label) as drawn:
        axes = drawn.axes
        for name, (x, y) in series.items():
            style = ("--" if name in dashed else "-") + "o" * (len(x) <= 24)
            axes.plot(x, np.array(y, float), style, color=colours.get(name, GREY), label=short(name))
        for place in dividers:
            axes.axvline(place, color=GREY, linewidth=0.8, linestyle=":")
        if level is not None:
            axes.axhline(level, color=GREY, linewidth=1)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(axis="y")
    return drawn.svg


def stacked_bars(bars: Mapping[str, Mapping[str, float]], x_label: str, colours: Mapping[str, str]) -> Markup:
    with chart(x_label, "", (4.3, 0.9 + 0.4 * len(bars))) as drawn:
        left = np.zeros(len(bars))
        for name in dict.fromkeys(name for parts in bars.values() for name in parts):
            widths = [parts.get(name, 0) for parts in bars.values()]
            drawn.axes.barh(
                range(len(bars)), widths, left=left, color=colours.get(name, GREY), label=short(name)
            )
            left += widths
        drawn.axes.set_yticks(range(len(bars)), list(map(short, bars)))
        drawn.axes.invert_yaxis()
    return drawn.svg
