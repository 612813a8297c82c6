"""Which protections a run uses. `auto` has them all unless told otherwise, and other strategies have none."""

import math
from dataclasses import dataclass
from typing import Any

from cpt.data.sources import Source
from cpt.errors import require

PREDICTION_WEIGHT = 8.0


@dataclass(frozen=True)
class Ingredients:
    """`cpt.Replay` documents each."""

    protect_base: bool
    predictions: bool
    coupled_head: bool
    shield: bool
    regulate: bool
    weight: float
    budget: float | None
    base_data: Source | None

    @staticmethod
    def choose(
        auto: bool,
        replays: bool,
        weight: float | None,
        budget: float | None,
        base_data: Any,
        **switches: bool | None,
    ) -> "Ingredients":
        for key, value in {"weight": weight, "budget": budget}.items():
            require(value is None or 0 < value < math.inf, f"`replay.{key}` must be above 0, not {value}.")
        require(budget is None or auto, "`replay.budget` needs `replay.strategy: auto`.")
        for key, switch, value in (("base_data", "protect_base", base_data), ("budget", "regulate", budget)):
            if value is not None:
                require(switches[switch] is not False, f"`replay.{key}` needs `replay.{switch}`.")
                switches[switch] = True
        on = {key: auto if value is None else value for key, value in switches.items()}
        for key in ("protect_base", "predictions", "shield", "regulate"):
            require(
                replays or not on[key],
                f"`replay.{key}` needs rows to replay. Raise `replay.fraction`, or turn it off with "
                "`replay.strategy: none` alone.",
            )
        if weight is None:
            weight = PREDICTION_WEIGHT if on["predictions"] else 1.0
        source = None if base_data is None else Source.of(base_data)
        return Ingredients(**on, weight=weight, budget=budget, base_data=source)

    def result_settings(self) -> dict[str, Any]:
        """The base text itself is compared by its content."""
        return vars(self) | {"base_data": None if self.base_data is None else "given"}
