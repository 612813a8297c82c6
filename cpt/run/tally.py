"""What the training steps have added up to so far."""

from dataclasses import asdict, dataclass, field
from typing import Any

from cpt.data.plan import Position


@dataclass
class Tally:
    position: Position = field(default_factory=Position)
    steps: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    domain_ends: list[int] = field(default_factory=list)  # in steps of the run
    conflict_sums: dict[str, dict[str, float]] = field(default_factory=dict)  # by domain

    def count_step(self, position: Position, tokens: int, skipped: bool) -> None:
        self.position = position
        self.steps += 1
        self.tokens += 0 if skipped else tokens
        self.skipped_steps += skipped
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if position.step == 0:
            self.domain_ends.append(self.steps)

    def count_conflict(self, domain: str, measures: dict[str, float]) -> None:
        sums = self.conflict_sums.setdefault(domain, {})
        for name, value in {"steps": 1, **measures}.items():
            sums[name] = sums.get(name, 0) + value

    def conflict(self) -> dict[str, dict[str, float]]:
        """For each domain, the number of steps with surgery and the means over them."""
        return {
            domain: {
                name: value if name == "steps" else value / sums["steps"] for name, value in sums.items()
            }
            for domain, sums in self.conflict_sums.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {**asdict(self), "position": list(self.position)}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Tally":
        return Tally(**{**state, "position": Position(*state["position"])})
