"""Continual learning's metrics, for anybody's R matrix. They need no Lightning and no run.

A function returns None where its metric is undefined, and a class returns NaN.
"""

from cpt.metrics.classes import (
    LCA,
    MICA,
    WAMICA,
    AccuracyForgetting,
    AverageAccuracy,
    BackwardTransfer,
    Drift,
    FinalAccuracy,
    FinalBackwardTransfer,
    Forgetting,
    ForwardTransfer,
    Gain,
    PositiveBackwardTransfer,
    Remembering,
    TextScores,
)
from cpt.metrics.groups import mica, pool_groups, wamica
from cpt.metrics.matrix import (
    accuracy_forgetting,
    average_accuracy,
    bwt,
    bwt_plus,
    final_accuracy,
    final_bwt,
    fwt,
    rem,
)
from cpt.metrics.speed import lca
from cpt.metrics.text import Totals
from cpt.metrics.tradeoff import damage, drift, forgetting, gain

__all__ = [
    "LCA",
    "MICA",
    "WAMICA",
    "AccuracyForgetting",
    "AverageAccuracy",
    "BackwardTransfer",
    "Drift",
    "FinalAccuracy",
    "FinalBackwardTransfer",
    "Forgetting",
    "ForwardTransfer",
    "Gain",
    "PositiveBackwardTransfer",
    "Remembering",
    "TextScores",
    "Totals",
    "accuracy_forgetting",
    "average_accuracy",
    "bwt",
    "bwt_plus",
    "damage",
    "drift",
    "final_accuracy",
    "final_bwt",
    "forgetting",
    "fwt",
    "gain",
    "lca",
    "mica",
    "pool_groups",
    "rem",
    "wamica",
]
