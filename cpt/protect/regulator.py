"""Measures each protected set on rows that are never trained on, and leans on what is being forgotten.

The steering is a function of the latest measurement alone. It has no memory that could wind up or oscillate.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cpt.bars import say
from cpt.data.plan import Stage
from cpt.data.rows import Rows
from cpt.lm.model import LanguageModel
from cpt.lm.scoring import summed_losses
from cpt.replay.looks import FORWARD_COST

PROBE_SHARE = 0.005  # of a domain's rows
CHECK_SHARE, BUDGET_CHECK_SHARE = 0.025, 0.1  # of the training
MOST_CHECKS = 200  # within a domain
USUAL_RISE = 0.05  # nats; without a budget, replay has its plain weight at this rise
SHARE_RANGE = (0.5, 2.0)  # times a set's plain share
SLOWEST_PACE = 0.05
BRAKING = 0.4  # the last part of the budget, over which the learning rate falls


class Steering(NamedTuple):
    shares: dict[str, float] | None
    weight: float = 1.0  # times `replay.weight`
    pace: float = 1.0  # times the learning rate


def steer(
    shares: dict[str, float], rises: dict[str, float], budget: float | None, fastest_pace: float
) -> Steering:
    """A set that has no measurement counts as having risen by the mean."""
    if not rises:
        return Steering(shares)
    level = budget or USUAL_RISE
    needs = {name: max(rise, 0) + level / 2 for name, rise in rises.items()}
    mean = float(np.mean(list(needs.values())))
    moved = {
        name: share * np.clip(needs.get(name, mean) / mean, *SHARE_RANGE) for name, share in shares.items()
    }
    moved = {name: float(share / sum(moved.values())) for name, share in moved.items()}
    used = max(0, *rises.values()) / level
    if budget is None:
        weight = float(np.clip(math.sqrt(used), 0.5, 4))
        return Steering(moved, weight, float(np.clip(1 / weight, 1, fastest_pace)))
    pace = float(np.clip((1 - used) / BRAKING, SLOWEST_PACE, 1))
    return Steering(moved, 4 ** min(2 * used - 1, 1.5), pace)


class Regulator:
    def __init__(self, budget: float | None) -> None:
        self.budget = budget
        self.probes: dict[str, Rows] = {}
        self.starts: dict[str, float] = {}  # each probe's loss when its protection began
        self.rises: dict[str, float] = {}
        self.worst: dict[str, float] = {}  # rise at any domain's end, which is where models are exported
        self.warned: list[str] = []
        self.checks: list[dict[str, Any]] = []

    def protect(self, name: str, probe: Rows, lm: LanguageModel, batch_rows: int) -> None:
        if len(probe):
            self.probes[name], self.rises[name] = probe, 0.0
            self.starts[name] = float(summed_losses(lm, probe, batch_rows).sum()) / probe.target_count

    def release(self, name: str) -> None:
        for by_set in (self.probes, self.starts, self.rises):
            by_set.pop(name, None)

    def is_due(self, stage: Stage, step: int, run_steps: int) -> bool:
        """After this step of the stage, which makes `run_steps` in all."""
        cost = FORWARD_COST * sum(map(len, self.probes.values())) / stage.batch_size
        share = CHECK_SHARE if self.budget is None else BUDGET_CHECK_SHARE
        interval = math.ceil(max(cost / share, stage.steps / MOST_CHECKS))
        done = step + 1
        # A new domain's first steps do the most harm, so a budget is also checked after 1, 2, 4... of them.
        early = self.budget is not None and done < interval and done.bit_count() == 1
        regular = done % interval == 0 or done == stage.steps
        return bool(self.probes) and (regular or early or self._nears_budget(run_steps))

    def _nears_budget(self, run_steps: int) -> bool:
        """Whether a set, rising as it last did, has by now used half of the budget that it had left."""
        if self.budget is None or len(self.checks) < 2:
            return False
        before, last = self.checks[-2:]
        ahead = (run_steps - last["step"]) / (last["step"] - before["step"])
        return any(
            0 < self.budget - rise <= 2 * ahead * (rise - before["rises"].get(name, rise))
            for name, rise in last["rises"].items()
        )

    def check(self, lm: LanguageModel, batch_rows: int, step: int, domain_end: bool) -> None:
        losses = summed_losses(lm, Rows.join(list(self.probes.values())), batch_rows)
        parts = losses.split([len(probe) for probe in self.probes.values()])
        for (name, probe), part in zip(self.probes.items(), parts, strict=True):
            rise = float(part.sum()) / probe.target_count - self.starts[name]
            self.rises[name] = rise if math.isfinite(rise) else self.rises[name]
            if domain_end:
                self.worst[name] = max(self.rises[name], self.worst.get(name, -math.inf))
            if self.budget is not None and rise > self.budget and name not in self.warned:
                self.warned.append(name)
                say(
                    f"At step {step}, {name!r} has risen by {rise:.3f} nats, past `replay.budget`. Learning "
                    "all but stops until replay brings it back. If it doesn't, the budget can't be held: "
                    "lower `model.lr`, or raise `replay.fraction`."
                )

    def record(self, step: int, steering: Steering) -> None:
        self.checks.append({"step": step, "rises": dict(self.rises), **steering._asdict()})

    def results(self, protected: list[str]) -> dict[str, Any]:
        budget = None
        if (limit := self.budget) is not None:
            rises = {name: self.worst.get(name) for name in protected}
            held = {name: None if rise is None else rise <= limit for name, rise in rises.items()}
            budget = {"limit": limit, "rises": rises, "held": held}
        return {"regulation": self.checks, "budget": budget}

    def state_dict(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "budget"}
        return state | {"probes": {name: vars(rows) for name, rows in self.probes.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.probes = {name: Rows.from_state(rows) for name, rows in state["probes"].items()}
