"""From what was measured to what `results.json` says."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map_only

from cpt import metrics
from cpt.metrics.text import MEASURES, Totals

FORMAT = 1
LEAST_GROUP_TOKENS = 512  # an accuracy on fewer is uncertain by more than about two points


@dataclass
class Measurements:
    """Plain values only, since it goes into checkpoints."""

    cells: dict[str, dict[str, dict[str, list[float]]]] = field(default_factory=dict)  # stage, set, group
    digests: dict[str, str] = field(default_factory=dict)  # of each set's text
    probe_tokens: int = 0  # the size of the sample of each set that the next two are measured on
    learning: dict[str, list[float]] = field(default_factory=dict)  # accuracy over a domain's first steps
    curves: dict[str, dict[int, list[float]]] = field(default_factory=dict)  # set, step: loss and accuracy

    def groups(self, stage: str, name: str) -> dict[str, Totals]:
        return {group: Totals(*sums) for group, sums in self.cells[stage][name].items()}

    def total(self, stage: str, name: str) -> Totals:
        return sum(self.groups(stage, name).values(), Totals())

    def add_point(self, name: str, step: int, totals: Totals) -> None:
        measures = totals.measures()
        self.curves.setdefault(name, {})[step] = [measures["loss"], measures["accuracy"]]

    def curve_end(self, name: str) -> float:
        return self.curves[name][max(self.curves[name])][1]

    def keep_only(self, digests: dict[str, str]) -> None:
        """Forgets the sets that a fork has dropped or changed."""
        for name in [name for name, digest in self.digests.items() if digests.get(name) != digest]:
            self.curves.pop(name, None)
            for by_set in self.cells.values():
                by_set.pop(name, None)
        self.digests = digests


def build_results(
    measured: Measurements, domains: list[str], tokens: dict[str, int], beta: int, entries: dict[str, Any]
) -> dict[str, Any]:
    trained = [name for name in domains if name in measured.cells]
    stages, watch = ["base", *trained], [name for name in tokens if name not in domains]
    scores = {name: [measured.total(stage, name).measures() for stage in stages] for name in tokens}
    R = {measure: {name: [s[measure] for s in scores[name]] for name in tokens} for measure in MEASURES}
    results = {
        "format": FORMAT,
        "stages": stages,
        "domains": domains,
        "watch": watch,
        "R": R,
        "eval_tokens": tokens,
        "metrics": _from_r(R, trained, watch)
        | _worst_groups(measured, trained)
        | _speed(measured, trained, beta),
        "exposure": {"mean": [], "max": []},
        **entries,
        "groups": {name: _by_group(measured, stages, name) for name in tokens},
        "learning_curves": {name: curve for name, curve in measured.learning.items() if name in trained},
        "curves": {name: _curve(measured.curves[name]) for name in tokens if name in measured.curves},
    }
    return tree_map_only(float, lambda value: value if math.isfinite(value) else None, results)


def to_json(results: dict[str, Any]) -> str:
    return json.dumps(results, indent=1, allow_nan=False) + "\n"


def _from_r(R: dict[str, dict[str, list[float]]], trained: list[str], watch: list[str]) -> dict[str, Any]:
    def columns(measure: str, names: list[str]) -> Any:
        return np.array([R[measure][name] for name in names]).reshape(len(names), len(trained) + 1).T

    def of(function: Any, measure: str, **options: Any) -> float | None:
        with np.errstate(invalid="ignore"):  # a diverged run has infinite scores
            return function(columns(measure, trained)[1:], **options) if trained else None

    loss, watched = columns("loss", trained), columns("loss", watch)
    forgetting = of(metrics.forgetting, "loss")
    drift = metrics.drift(watched[0], watched[-1]) if trained else None
    by_accuracy = ("average_accuracy", "final_accuracy", "bwt", "final_bwt", "rem", "bwt_plus", "fwt")
    return {
        "gain": metrics.gain(loss[0], loss[-1]),
        "forgetting": forgetting,
        "drift": drift,
        "damage": metrics.damage(forgetting, drift),
        **{name: of(getattr(metrics, name), "accuracy") for name in (*by_accuracy, "accuracy_forgetting")},
        **{f"average_{measure}": of(metrics.average_accuracy, measure) for measure in MEASURES[:2]},
        **{f"bwt_{measure}": of(metrics.bwt, measure, higher_is_better=False) for measure in MEASURES[:2]},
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
