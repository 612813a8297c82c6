"""All that a run has measured. It goes into checkpoints, so it holds only plain values and tensors."""

from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from cpt.data.sources import BASE
from cpt.lm.scoring import WindowScores
from cpt.metrics.text import Totals


@dataclass
class Measurements:
    cells: dict[str, dict[str, dict[str, list[float]]]] = field(default_factory=dict)  # stage, set, group
    digests: dict[str, str] = field(default_factory=dict)  # of each set's text
    probe_tokens: int = 0  # the size of the sample of each set that the next two are measured on
    learning: dict[str, list[float]] = field(default_factory=dict)  # accuracy over a domain's first steps
    curves: dict[str, dict[int, list[float]]] = field(default_factory=dict)  # set, step: loss and accuracy
    unit_nats: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # set, stage; for intervals
    unit_targets: dict[str, list[float]] = field(default_factory=dict)
    # Each token's loss in a set's leading windows: once it was learned (a watch set, at the start), and now.
    known: dict[str, Tensor] = field(default_factory=dict)
    latest: dict[str, Tensor] = field(default_factory=dict)
    tasks: dict[str, dict[str, float]] = field(default_factory=dict)  # stage, column

    def record(self, stage: str, name: str, scores: WindowScores, watched: bool) -> None:
        groups = {group: list(astuple(totals)) for group, totals in scores.by_group().items()}
        self.cells.setdefault(stage, {})[name] = groups
        units = scores.text.units()
        self.unit_nats.setdefault(name, {})[stage] = np.bincount(units, scores.nats).tolist()
        self.unit_targets[name] = np.bincount(units, scores.text.lengths).tolist()
        self.latest[name] = scores.token_nats
        if stage == (BASE if watched else name):
            self.known[name] = scores.token_nats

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
            tables: list[dict[str, Any]] = [self.curves, self.unit_nats, self.known, self.latest]
            for by_set in (*tables, *self.cells.values()):
                by_set.pop(name, None)
        self.digests = digests
