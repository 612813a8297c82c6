"""Each finished domain's accuracy after each stage, on rows kept out of training, for a strategy's shares."""

from typing import Any

import numpy as np

from cpt.data.plan import Stage
from cpt.data.rows import Rows
from cpt.replay.looks import Looker

PROBE_SHARE = 0.02  # of a domain's rows


class Accuracies:
    def __init__(self) -> None:
        self.probes: dict[str, Rows] = {}
        self.series: dict[str, list[float]] = {}

    def after(self, stage: Stage, names: list[str], looker: Looker) -> list[list[float]]:
        """Measures the domains, the last of which is the stage's, and gives each one's series so far."""
        self.probes[stage.name] = stage.probe()
        for age, name in enumerate(reversed(names)):
            # A domain with no probe, too small or from before a fork, counts as not forgotten.
            probe, accuracy = self.probes.get(name), 0.0
            if probe is not None and len(probe):
                by_row = looker.look(probe, ["accuracy"])["accuracy"]
                accuracy = float(np.average(by_row, weights=probe.target_counts))
            self.series.setdefault(name, [accuracy] * age).append(accuracy)
        return [self.series[name] for name in names]

    def state_dict(self) -> dict[str, Any]:
        return {"probes": {name: vars(rows) for name, rows in self.probes.items()}, "series": self.series}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.probes = {name: Rows.from_state(rows) for name, rows in state["probes"].items()}
        self.series = state["series"]
