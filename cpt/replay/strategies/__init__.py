"""The rules for which rows a domain leaves in the buffer, by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from cpt.errors import require
from cpt.replay.strategies.base import Strategy
from cpt.replay.strategies.core import Core
from cpt.replay.strategies.goldilocks import Confidence, Goldilocks
from cpt.replay.strategies.hybrid import Hybrid
from cpt.replay.strategies.sensitivity import Sensitivity
from cpt.replay.strategies.uniform import Uniform
from cpt.replay.strategies.weighted import Weighted

Name = Literal[
    "auto", "none", "uniform", "goldilocks", "confidence", "weighted", "sensitivity", "hybrid", "core"
]
STRATEGIES: dict[str, Any] = {
    "auto": Uniform,  # with all of `cpt.protect`
    "none": Uniform,  # with no share of the batch
    "uniform": Uniform,
    "goldilocks": Goldilocks,
    "confidence": Confidence,
    "weighted": Weighted,
    "sensitivity": Sensitivity,
    "hybrid": Hybrid,
    "core": Core,
}


def make_strategy(name: str, options: Mapping[str, Any]) -> Strategy:
    require(name in STRATEGIES, f"`replay.strategy` is one of {', '.join(STRATEGIES)}, not {name!r}.")
    defaults = {field.name: field.default for field in dataclasses.fields(STRATEGIES[name])}
    for key, value in options.items():
        known = ", ".join(defaults) or "none"
        require(key in defaults, f"`replay.options`: {name} has no option {key!r}. Its options: {known}.")
        kind, types = ("a word", str) if isinstance(defaults[key], str) else ("a number", int | float)
        require(isinstance(value, types), f"`replay.options.{key}` must be {kind}, not {value!r}.")
    return STRATEGIES[name](**options)
