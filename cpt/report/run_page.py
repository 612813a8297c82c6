"""A run's `report.html`, from its results alone."""

from collections.abc import Iterator
from typing import Any

from markupsafe import Markup

from cpt.report import charts
from cpt.report.pages import render
from cpt.report.tables import MEANINGS
from cpt.report.verdict import verdict

Figure = tuple[str, str, Markup]  # title, note, chart
GROUPS_SHOWN = 8


def run_page(results: dict[str, Any], passages: list[dict[str, Any]]) -> str:
    colours = charts.colours_for([*results["domains"], *results["watch"]])
    changes = {name: _less_first(losses) for name, losses in results["R"]["loss"].items()}
    sections = {
        "Through the run": [*_curves(results, colours), *_exposure(results)],
        "Replay": [*_replay(results, colours)],
    }
    return render(
        "run.html",
        results=results,
        sentences=verdict(results),
        changes=changes,
        largest=max(abs(change or 0) for column in changes.values() for change in column),
        sections={title: figures for title, figures in sections.items() if figures},
        groups=_worst_groups(results),
        passages=passages,
        meanings=MEANINGS,
    )


def _less_first(values: list[float | None]) -> list[float | None]:
    return [None if value is None or values[0] is None else value - values[0] for value in values]


def _curves(results: dict[str, Any], colours: dict[str, str]) -> Iterator[Figure]:
    ends = results["train"].get("domain_ends", [])[:-1]
    series = {name: (curve["step"], _less_first(curve["loss"])) for name, curve in results["curves"].items()}
    if any(len(steps) > 1 for steps, _ in series.values()):
        chart = charts.lines(series, "step", "change in loss, nats", colours, results["watch"], ends, level=0)
        yield (
            "Loss",
            "On a fixed sample of each set. Watch sets are dashed, and upright lines part the domains.",
            chart,
        )
    learning = {name: (range(len(curve)), curve) for name, curve in results["learning_curves"].items()}
    if any(len(curve) > 1 for _, curve in learning.values()):
        chart = charts.lines(learning, "steps into the domain", "accuracy", colours)
        yield "Speed of learning", "Each domain's accuracy over its first steps. LCA is their mean.", chart


def _exposure(results: dict[str, Any]) -> Iterator[Figure]:
    exposure = results["exposure"]
    if exposure["mean"]:
        names = {"mean": "planted, mean", "max": "planted, highest", "controls": "never planted"}
        series = {label: (range(len(exposure[key])), exposure[key]) for key, label in names.items()}
        chart = charts.lines(series, "domains trained", "exposure, bits", charts.colours_for([*series][:2]))
        yield "Planted secrets", "A secret that the model doesn't know has about 1.4 bits.", chart


def _replay(results: dict[str, Any], colours: dict[str, str]) -> Iterator[Figure]:
    ends, checks = results["train"].get("domain_ends", [])[:-1], results.get("regulation")
    if held := {f"after {entry['after']}": entry for entry in results.get("buffer", [])}:
        rows = {label: entry["rows"] for label, entry in held.items()}
        yield (
            "The buffer",
            "Rows kept of each set. With stored predictions, a domain's are cut down when the next begins.",
            charts.stacked_bars(rows, "rows", colours),
        )
    if not checks:
        if held:
            shares = {label: entry["shares"] for label, entry in held.items()}
            yield "Shares", "Of the replay that followed.", charts.stacked_bars(shares, "share", colours)
        return

    def by_set(key: str) -> charts.Series:
        series: dict[str, tuple[list[float], list[float]]] = {}
        for check in checks:
            for name, value in check[key].items():
                steps, values = series.setdefault(name, ([], []))
                steps.append(check["step"])
                values.append(value)
        return series

    budget = results["budget"] and results["budget"]["limit"]
    chart = charts.lines(by_set("rises"), "step", "rise in loss, nats", colours, (), ends, budget or 0)
    note = "On rows that were never trained on." + " The line is the budget." * bool(budget)
    yield "What replay measured", note, chart
    chart = charts.lines(by_set("shares"), "step", "share of the replay", colours, (), ends)
    yield "Shares", "They move toward the sets whose loss has risen.", chart


def _worst_groups(results: dict[str, Any]) -> list[dict[str, Any]]:
    """The labelled groups with the lowest last accuracy."""
    groups = [
        {"domain": domain, "name": name, **scores}
        for domain in results["stages"][1:]
        for name, scores in results["groups"][domain].items()
        if len(results["groups"][domain]) > 1 and scores["accuracy"][-1] is not None
    ]
    return sorted(groups, key=lambda group: group["accuracy"][-1])[:GROUPS_SHOWN]
