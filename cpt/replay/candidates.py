"""Rows of one domain with what is known of each: the pool that a strategy chooses from, and what it keeps."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from cpt.data.rows import Rows

Score = Literal["accuracy", "confidence", "sensitivity", "features"]


@dataclass
class Candidates:
    rows: Rows
    groups: list[str]
    scores: dict[str, NDArray[Any]] = field(default_factory=dict)  # by `Score`, with an entry for each row

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, numbers: NDArray[np.int64]) -> "Candidates":
        """A copy of some rows, in the given order."""
        scores = {name: values[numbers] for name, values in self.scores.items()}
        return Candidates(self.rows[torch.from_numpy(numbers)], [self.groups[n] for n in numbers], scores)

    def state_dict(self) -> dict[str, Any]:
        scores = {name: torch.from_numpy(values) for name, values in self.scores.items()}
        return {"rows": vars(self.rows), "groups": self.groups, "scores": scores}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Candidates":
        scores = {name: values.clone().numpy() for name, values in state["scores"].items()}
        return Candidates(Rows.from_state(state["rows"]), state["groups"], scores)
