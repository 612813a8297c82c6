"""A domain's candidates for the buffer, gathered and scored as the domain streams by."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cpt.data.plan import Batch, Stage
from cpt.data.rows import Rows
from cpt.keyed import make_key
from cpt.replay.candidates import Candidates
from cpt.replay.looks import FORWARD_COST, Looker, look_cost
from cpt.replay.reservoir import Reservoir

SCORING_SHARE = 0.1  # of the domain's training, by default
FEWEST_CANDIDATES = 32
ROWS_AT_ONCE = 256  # packing rows takes many times their size


@dataclass(frozen=True)
class Scoring:
    needs: tuple[str, ...]
    looks: int
    decay: float  # each look's weight, against the next one's

    def default_size(self, stage: Stage, room: int) -> int:
        """Twice what the buffer has room for, so that there is a choice, if scoring that many is cheap."""
        cost = self.looks * look_cost(self.needs) + FORWARD_COST * ("features" in self.needs)
        if not cost:
            return room
        affordable = int(SCORING_SHARE * stage.steps * stage.batch_size / cost)
        return max(FEWEST_CANDIDATES, min(2 * room, affordable))

    def look_steps(self, stage: Stage) -> set[int]:
        """Evenly spread, and the last at the domain's end."""
        looks = self.looks if look_cost(self.needs) else 1
        return {math.ceil(stage.steps * look / looks) - 1 for look in range(1, looks + 1)}


class Pool:
    """A uniform sample of the rows trained on before the first look. Every look then sees all of them.

    Rows that were each looked at on arrival would be scored by how late they came, not by how they learn.
    """

    def __init__(self, stage: Stage, size: int, scoring: Scoring) -> None:
        self.stage, self.scoring, self.look_steps = stage, scoring, scoring.look_steps(stage)
        self.reservoir = Reservoir(size, make_key(stage.seed, "keep", stage.index))
        self.candidates: Candidates | None = None
        self.weight = 0.0  # of the looks so far

    def follow(self, batch: Batch, looker: Looker) -> None:
        """Call after each of the domain's steps."""
        if self.candidates is None:
            self.reservoir.offer(batch.row_numbers)
        if batch.step not in self.look_steps:
            return
        if self.candidates is None:
            numbers, text = self.reservoir.numbers(), self.stage.text
            if not len(numbers):
                return
            parts = np.array_split(numbers, math.ceil(len(numbers) / ROWS_AT_ONCE))
            groups = [group for part in parts for group in text.groups(part)]
            self.candidates = Candidates(Rows.join([self.stage.rows(part) for part in parts]), groups)
        means = self.candidates.scores
        self.weight = self.weight * self.scoring.decay + 1
        for name, values in looker.look(self.candidates.rows, self.scoring.needs).items():
            mean = means.get(name, values)
            means[name] = mean + (values - mean) / self.weight
        if batch.ends_stage and "features" in self.scoring.needs:
            means["features"] = looker.features(self.candidates.rows)

    def state_dict(self) -> dict[str, Any]:
        candidates = None if self.candidates is None else self.candidates.state_dict()
        return {"numbers": self.reservoir.numbers().tolist(), "candidates": candidates, "weight": self.weight}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reservoir.offer(state["numbers"])
        self.weight = state["weight"]
        self.candidates = None if state["candidates"] is None else Candidates.from_state(state["candidates"])
