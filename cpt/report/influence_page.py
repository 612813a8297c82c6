"""The page of `cpt influence`."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from cpt.report import charts
from cpt.report.pages import render

SHOWN = 8
MOST_POINTS = 200

Describe = Callable[[int], dict[str, str]]


def influence_page(found: dict[str, Any], train: Describe, evaluation: Describe) -> str:
    studied = [place for place, value in enumerate(found["memorization"]) if value is not None]
    sections = []
    for unit, part in (("accuracy", found), ("log-likelihood", found["log_likelihood"])):
        values = part["memorization"]
        most = sorted(studied, key=lambda place, values=values: -values[place])[:SHOWN]  # type: ignore[misc]
        pairs = sorted(part["influence"], key=lambda pair: not pair["significant"])[: SHOWN // 2]
        sections.append(
            {
                "unit": unit,
                "tail": _long_tail({place: values[place] for place in studied}, found["groups"], unit),
                "mean": np.mean([values[place] for place in studied]),
                "significant": part["significant_pairs"],
                "documents": [
                    {"place": place, "value": values[place], "error": part["memorization_error"][place]}
                    | train(place)
                    for place in most
                ],
                "pairs": [
                    pair | {"sides": (train(pair["train"]), evaluation(pair["eval"]))} for pair in pairs
                ],
            }
        )
    return render("influence.html", found=found, studied=len(studied), sections=sections)


def _long_tail(values: dict[int, float], groups: list[str], unit: str) -> str:
    largest = [
        name for name, _ in Counter(groups[place] for place in values).most_common(len(charts.COLOURS))
    ]
    series = {}
    for name in largest:
        own = [value for place, value in values.items() if groups[place] == name]
        shares = np.linspace(0, 100, min(len(own), MOST_POINTS))
        series[f"{name or 'unlabelled'} ({len(own):,})"] = (
            shares.tolist(),
            np.percentile(own, 100 - shares).tolist(),
        )
    colours = charts.colours_for(list(series))
    return charts.lines(
        series, "% of the group, most memorized first", f"memorization, {unit}", colours, level=0
    )
