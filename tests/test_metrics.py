import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cpt import metrics

R = [[0.8, 0.3, 0.2], [0.85, 0.7, 0.4], [0.5, 0.6, 0.9]]
Z = [0.09812353, 0.1610647, 0.17345884, 0.20008238, 0.19457644, 0.23791176]
Z += [0.26005882, 0.27361766, 0.30264702, 0.32512945, 0.32201171]
squares = st.integers(2, 6).flatmap(lambda n: arrays(float, (n, n), elements=st.floats(0, 1)))


def computed(metric, rows):
    for row in rows:
        metric.update(row)
    return metric.compute().item()


@pytest.mark.parametrize(
    ("function", "kind", "matrix", "expected"),
    [
        (metrics.average_accuracy, metrics.AverageAccuracy, R, 0.725),
        (metrics.final_accuracy, metrics.FinalAccuracy, R, 0.6667),
        (metrics.bwt, metrics.BackwardTransfer, R, -0.1167),
        (metrics.final_bwt, metrics.FinalBackwardTransfer, R, -0.2),
        (metrics.rem, metrics.Remembering, R, 0.8833),
        (metrics.bwt_plus, metrics.PositiveBackwardTransfer, R, 0),
        (metrics.fwt, metrics.ForwardTransfer, R, 0.3),
        (metrics.accuracy_forgetting, metrics.AccuracyForgetting, R, 0.225),
        (metrics.average_accuracy, metrics.AverageAccuracy, [[1, 0.25], [0.25, 0.25]], 0.5),
        (metrics.rem, metrics.Remembering, [[1, 0.25], [0.25, 0.25]], 0.25),
        (metrics.bwt, metrics.BackwardTransfer, [[1, 0.5], [0.5, 0]], -0.5),
        (metrics.bwt_plus, metrics.PositiveBackwardTransfer, [[0.75, 0.25], [1, 0.25]], 0.25),
        (metrics.forgetting, metrics.Forgetting, [[3, 1, 9], [2, 4, 9], [2.5, 3, 1]], 0.25),
    ],
)
def test_published_values(function, kind, matrix, expected):
    assert function(matrix) == pytest.approx(expected, abs=5e-5)
    assert computed(kind(), matrix) == pytest.approx(expected, abs=5e-5)


def test_lca_and_mica():
    assert metrics.lca([Z]) == pytest.approx(0.231698, abs=1e-6)
    assert computed(metrics.LCA(), [np.add(Z, 0.1), np.subtract(Z, 0.1)]) == pytest.approx(0.231698, abs=1e-6)
    assert metrics.lca([Z], beta=1) == pytest.approx((Z[0] + Z[1]) / 2)
    assert metrics.mica({"a": 0.9, "b": 0.4, "c": 0.6}) == ("b", 0.4)
    assert metrics.wamica([0.8, 0.7, 0.5]) == pytest.approx(0.4667, abs=5e-5)
    stages = [[0.8, 0.9], [0.7, 0.9, 0.8], [0.6, 0.5, 1.0, 0.9]]
    assert computed(metrics.MICA(), stages) == 0.5
    assert computed(metrics.WAMICA(), stages) == pytest.approx(0.4667, abs=5e-5)


def test_the_trade_off():
    assert metrics.gain([4, 5], [3, 5.5]) == computed(metrics.Gain(), [[4, 5], [0, 0], [3, 5.5]]) == 0.25
    assert metrics.drift([4, 5], [3, 5.5]) == computed(metrics.Drift(), [[4, 5], [3, 5.5]]) == 0.25
    assert (metrics.damage(0.1, 0.3), metrics.damage(0.1, None), metrics.drift([], [])) == (0.2, None, None)


def test_undefined_and_misshapen():
    assert [f([[0.5]]) for f in (metrics.bwt, metrics.fwt, metrics.rem, metrics.forgetting)] == [None] * 4
    assert math.isnan(computed(metrics.BackwardTransfer(), R[:1]))
    with pytest.raises(ValueError, match="no base row"):
        metrics.bwt([[0.1, 0.1, 0.1], *R])
    with pytest.raises(ValueError, match="0 to 10 steps"):
        metrics.lca([Z[:10]])


@given(squares)
def test_negative_bwt_always_means_forgetting(accuracies):
    assert metrics.bwt(1 - accuracies, higher_is_better=False) == pytest.approx(
        metrics.bwt(accuracies), abs=1e-9
    )
    assert metrics.rem(accuracies) - 1 + metrics.bwt_plus(accuracies) == pytest.approx(
        metrics.bwt(accuracies)
    )
    assert metrics.accuracy_forgetting(accuracies) >= -metrics.final_bwt(accuracies) - 1e-9


@given(st.dictionaries(st.text(max_size=2), st.integers(1, 300), min_size=1, max_size=8))
def test_pooling_loses_no_group_and_leaves_none_too_small(tokens):
    pools = metrics.pool_groups(tokens, 100)
    assert sorted(name for pool in pools for name in pool) == sorted(tokens)
    assert all(sum(tokens[name] for name in pool) >= min(100, sum(tokens.values())) for pool in pools)
    assert all(len(pool) == 1 for pool in pools[:-1])


def test_text_scores_add_up_before_they_divide():
    scores = metrics.TextScores()
    scores.update(torch.full((30_000,), 12.0, dtype=torch.float16), torch.zeros(30_000), 1000)
    scores.update(torch.full((10_000,), 8.0, dtype=torch.float16), torch.ones(10_000), 3000)
    found = {name: value.item() for name, value in scores.compute().items()}
    expected = {"loss": 11, "perplexity": math.exp(11), "bits_per_byte": 110 / math.log(2), "accuracy": 0.25}
    assert found == pytest.approx(expected)


def test_the_metrics_import_without_lightning():
    subprocess.run(
        [sys.executable, "-c", "import sys, cpt.metrics; assert 'lightning' not in sys.modules"], check=True
    )
