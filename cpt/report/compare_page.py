"""The page of `cpt compare`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from markupsafe import Markup

from cpt.report import charts
from cpt.report.pages import render
from cpt.studies.grid import frontier

MOST_HEATMAPS = 24
MOST_METHODS = 5  # in the plot; with more, the last keys count as dials
# Keys that move a method along its frontier. Any other makes a method of its own.
DIALS = ("model.lr", "replay.fraction", "replay.weight", "replay.budget")

Cell = dict[str, Any]


def compare_page(summary: dict[str, Any]) -> str:
    cells, vary = (
        summary["cells"],
        {key: values for key, values in summary["vary"].items() if len(values) > 1},
    )
    # Damage needs both a watch set and two domains.
    costs = [
        name for name in ("damage", "forgetting", "drift") if any(_mean(c, name) is not None for c in cells)
    ]
    keys = [key for key in vary if key not in DIALS]
    while len(methods := _grouped(cells, keys)) > MOST_METHODS and len(keys) > 1:
        keys.pop()
    return render(
        "compare.html",
        summary=summary,
        cost=costs[0] if costs else None,
        plot=tradeoff_plot(methods, costs[0]) if costs else None,
        heatmaps=[*_heatmaps(cells, vary, ["gain", *costs[:1], "final_accuracy"])][:MOST_HEATMAPS],
    )


def tradeoff_plot(methods: Mapping[str, list[Cell]], cost: str) -> Markup:
    colours = charts.colours_for(list(methods))
    with charts.chart("gain, nats a token", f"{cost}, nats a token", (5.6, 3.6)) as drawn:
        for method, cells in methods.items():
            points = []
            for cell in cells:
                found = [cell["metrics"][name] for name in ("gain", cost)]
                if None not in (point := (found[0]["mean"], found[1]["mean"])):
                    points.append(point)
                    reach = [each["interval"] and each["interval"][1] - each["mean"] for each in found]
                    drawn.axes.errorbar(
                        x=point[0],
                        y=point[1],
                        xerr=reach[0],
                        yerr=reach[1],
                        fmt="o",
                        color=colours[method],
                        alpha=0.4,
                    )
            if points:
                line = np.transpose(frontier(points))
                drawn.axes.plot(*line, "o-", color=colours[method], markersize=6, label=charts.short(method))
        drawn.axes.set_ylim(bottom=-0.03 * drawn.axes.get_ylim()[1])  # so that a point at 0 is whole
        drawn.axes.grid()
    return drawn.svg


def _mean(cell: Cell, metric: str) -> float | None:
    return cell["metrics"][metric]["mean"]


def _grouped(cells: list[Cell], keys: list[str]) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        words = [
            cell["settings"][key]
            if key == "replay.strategy"
            else f"{key.split('.')[-1]} {cell['settings'][key]}"
            for key in keys
        ]
        groups.setdefault(", ".join(words), []).append(cell)
    return groups


def _heatmaps(cells: list[Cell], vary: dict[str, list[str]], metrics: list[str]) -> Iterator[dict[str, Any]]:
    """Over the last two keys, for each choice of the others. A metric has one scale in them all."""
    if len(vary) < 2:
        return
    *others, down, across = vary
    for label, group in _grouped(cells, others).items():
        for metric in metrics:
            known = [value for cell in cells if (value := _mean(cell, metric)) is not None]
            if not known:
                continue
            values = {
                (cell["settings"][down], cell["settings"][across]): _mean(cell, metric) for cell in group
            }
            sign = -1 if metric in ("gain", "final_accuracy") else 1
            scale = {"middle": (min(known) + max(known)) / 2, "reach": np.ptp(known) / 2, "sign": sign}
            yield {"metric": metric, "label": label, "down": down, "across": across, "cells": values, **scale}
