"""From what was measured to what `results.json` says."""

import json
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpt import metrics
from cpt.data.sources import BASE
from cpt.keyed import make_key
from cpt.metrics.bootstrap import interval, resampled_losses
from cpt.metrics.text import MEASURES, Totals
from cpt.report import RESULTS_FORMAT
from cpt.report.measurements import Measurements

LEAST_GROUP_TOKENS = 512  # an accuracy on fewer is uncertain by more than about two points


def build_results(
    measured: Measurements, domains: list[str], tokens: dict[str, int], beta: int, entries: dict[str, Any]
) -> dict[str, Any]:
    trained = [name for name in domains if name in measured.cells]
    stages, watch = [BASE, *trained], [name for name in tokens if name not in domains]
    scores = {name: [measured.total(stage, name).measures() for stage in stages] for name in tokens}
    R = {measure: {name: [s[measure] for s in scores[name]] for name in tokens} for measure in MEASURES}
    results = {
        "format": RESULTS_FORMAT,
        "stages": stages,
        "domains": domains,
        "watch": watch,
        "R": R | _tasks(measured, stages),
        "eval_tokens": tokens,
        "metrics": _from_r(R, trained, watch)
        | _worst_groups(measured, trained)
        | _speed(measured, trained, beta),
        "exposure": {"mean": [], "max": []},
        **entries,
        "intervals": _intervals(measured, stages, list(tokens), watch),
        "groups": {name: _by_group(measured, stages, name) for name in tokens},
        "learning_curves": {name: curve for name, curve in measured.learning.items() if name in trained},
        "curves": {name: _curve(measured.curves[name]) for name in tokens if name in measured.curves},
    }
    return json.loads(json.dumps(results), parse_constant=lambda _: None)  # JSON has no NaN or infinity


def _from_r(R: dict[str, dict[str, list[float]]], trained: list[str], watch: list[str]) -> dict[str, Any]:
    def columns(measure: str, names: list[str]) -> Any:
        return np.array([R[measure][name] for name in names]).reshape(len(names), len(trained) + 1).T

    def of(function: Any, measure: str, **options: Any) -> float | None:
        with np.errstate(invalid="ignore"):  # a diverged run has infinite scores
            return function(columns(measure, trained)[1:], **options) if trained else None

    with np.errstate(invalid="ignore"):
        tradeoff = _tradeoff(columns("loss", trained), columns("loss", watch))
    by_accuracy = ("average_accuracy", "final_accuracy", "bwt", "final_bwt", "rem", "bwt_plus", "fwt")
    return {
        **tradeoff,
        **{name: of(getattr(metrics, name), "accuracy") for name in (*by_accuracy, "accuracy_forgetting")},
        **{f"average_{measure}": of(metrics.average_accuracy, measure) for measure in MEASURES[:2]},
        **{f"bwt_{measure}": of(metrics.bwt, measure, higher_is_better=False) for measure in MEASURES[:2]},
    }


def _tasks(measured: Measurements, stages: list[str]) -> dict[str, Any]:
    names = dict.fromkeys(name for scores in measured.tasks.values() for name in scores)
    columns = {name: [measured.tasks.get(stage, {}).get(name) for stage in stages] for name in names}
    return {"tasks": columns} if columns else {}


def _intervals(
    measured: Measurements, stages: list[str], names: list[str], watch: list[str]
) -> dict[str, Any]:
    draws = {}
    for name in names:
        targets = measured.unit_targets[name]
        nats = [measured.unit_nats[name].get(stage, [math.nan] * len(targets)) for stage in stages]
        draws[name] = resampled_losses(nats, targets, make_key("bootstrap", name))
    with np.errstate(invalid="ignore"):  # a diverged run has infinite scores
        found = {"change": {name: [*map(interval, (each - each[:, :1]).T)] for name, each in draws.items()}}
        by_draw = np.stack([draws[name] for name in (*stages[1:], *watch)] or [*draws.values()], -1)
        tradeoffs = [_tradeoff(*np.split(R, [len(stages) - 1], 1)) for R in by_draw] if stages[1:] else [{}]
        defined = [key for key, value in tradeoffs[0].items() if value is not None]
        return found | {key: interval([each[key] for each in tradeoffs]) for key in defined}


def _tradeoff(loss: NDArray[np.float64], watched: NDArray[np.float64]) -> dict[str, Any]:
    """From losses by stage, the base model's first, and by trained domain or watch set."""
    trained = len(loss) > 1
    forgetting = metrics.forgetting(loss[1:]) if trained else None
    drift = metrics.drift(watched[0], watched[-1]) if trained else None
    gain = metrics.gain(loss[0], loss[-1])
    return {
        "gain": gain,
        "forgetting": forgetting,
        "drift": drift,
        "damage": metrics.damage(forgetting, drift),
    }


def _worst_groups(measured: Measurements, trained: list[str]) -> dict[str, Any]:
    series, worst = [], []
    for count, stage in enumerate(trained, 1):
        accuracies = {}
        for domain in trained[:count]:
            groups = measured.groups(stage, domain)
            sizes = {group: totals.targets for group, totals in groups.items()}
            for pool in metrics.pool_groups(sizes, LEAST_GROUP_TOKENS):
                accuracies[domain, tuple(pool)] = sum(map(groups.__getitem__, pool), Totals()).measures()[
                    "accuracy"
                ]
        (domain, names), accuracy = metrics.mica(accuracies) if accuracies else (("", ()), math.nan)
        series.append(accuracy)
        worst.append({"domain": domain, "groups": list(names)})  # several groups: they were pooled
    return {"mica": series, "mica_groups": worst, "wamica": metrics.wamica(series) if series else None}


def _speed(measured: Measurements, trained: list[str], beta: int) -> dict[str, Any]:
    curves = [measured.learning[name] for name in trained if name in measured.learning]
    beta = min([beta, *(len(curve) - 1 for curve in curves)])  # a domain may have fewer steps
    return {"lca": metrics.lca(curves, beta) if curves else None, "lca_beta": beta}


def _by_group(measured: Measurements, stages: list[str], name: str) -> dict[str, Any]:
    cells, found = [measured.groups(stage, name) for stage in stages], {}
    for group, totals in cells[0].items():
        scores = [cell.get(group, Totals()).measures() for cell in cells]
        found[group] = {"tokens": int(totals.targets), **{key: [s[key] for s in scores] for key in MEASURES}}
    return found


def _curve(points: dict[int, list[float]]) -> dict[str, list[Any]]:
    steps = sorted(points)
    return {"step": steps, "loss": [points[s][0] for s in steps], "accuracy": [points[s][1] for s in steps]}
