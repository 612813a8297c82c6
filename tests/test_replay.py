import json
import random
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpt.data.rows import Rows
from cpt.replay.buffer import Buffer, quotas
from cpt.replay.candidates import Candidates
from cpt.replay.looks import Looker
from cpt.replay.reservoir import Reservoir
from cpt.replay.strategies import make_strategy
from cpt.replay.strategies.core import Core, herding_order

CHI_SQUARED_999 = {11: 31.3, 19: 43.8}  # by degrees of freedom: exceeded once in a thousand


def numbered(count, groups=None, **scores):
    column = torch.arange(count)[:, None]
    return Candidates(Rows(column, column, column * 0), groups or [""] * count, scores)


def chi_squared(counts, expected):
    return sum((counts[key] - value) ** 2 / value for key, value in expected.items())


def test_the_reservoir_is_uniform_however_often_a_row_comes():
    kept, first = Counter(), Counter()
    for key in range(2000):
        reservoir = Reservoir(5, key)
        for batch in ([0, 1, 2], range(20), [0, 0, 1]):
            reservoir.offer(batch)
        kept.update(reservoir.numbers().tolist())
        first[reservoir.numbers()[0]] += 1
    assert chi_squared(kept, dict.fromkeys(range(20), 500)) / 0.75 < CHI_SQUARED_999[19]
    assert chi_squared(first, dict.fromkeys(range(20), 100)) < CHI_SQUARED_999[19]


@pytest.mark.parametrize("alpha", [0, 1, 2])
def test_the_weighted_sample_draws_without_replacement(alpha):
    speeds, rng = np.array([0.2, 0.3, 0.45, 0.6]), np.random.default_rng(0)
    strategy, pool = make_strategy("weighted", {"alpha": alpha}), numbered(4, confidence=speeds)
    pairs = Counter(tuple(strategy.order(pool, rng)) for _ in range(6000))
    p = speeds**-alpha / (speeds**-alpha).sum()
    expected = {(i, j): 6000 * p[i] * p[j] / (1 - p[i]) for i in range(4) for j in range(4) if i != j}
    assert set(pairs) == set(expected) and chi_squared(pairs, expected) < CHI_SQUARED_999[11]


@pytest.mark.parametrize(
    ("name", "options", "kept"),
    [
        ("goldilocks", {}, range(36, 88)),
        ("confidence", {"quick": 0.44, "slow": 0.12}, range(12, 56)),
        ("sensitivity", {"least": 0.2, "most": 0}, range(80)),
        ("sensitivity", {"least": 0, "most": 0.2}, range(20, 100)),
        ("hybrid", {"least": 0.5, "most": 0}, range(10, 50)),
    ],
)
def test_thresholds(name, options, kept):
    strategy, rising = make_strategy(name, options), np.linspace(0, 1, 100)
    scores = {score: -rising if score == "sensitivity" else rising for score in strategy.needs}
    order = strategy.order(numbered(100, **scores), np.random.default_rng(0)).tolist()
    assert sorted(order) == list(kept) and order not in (list(kept), list(kept)[::-1])


def test_cores_quotas():
    accuracies = [[0.7, 0.9, 0.55], [0.8, 0.7], [0.6]]
    assert Core().shares(accuracies) == pytest.approx([0.3879, 0.2801, 0.3320], abs=5e-5)
    assert Core(attention="code").shares(accuracies) == pytest.approx([0.5362, 0.1536, 0.3102], abs=5e-5)
    assert Core(temperature=0.01).shares(accuracies) == pytest.approx([13 / 15, 1 / 15, 1 / 15])


@given(st.integers(0, 999))
def test_herding_equals_its_definition(seed):
    features, picked = np.random.default_rng(seed).normal(3, size=(12, 4)), []
    while len(picked) < 12:
        left = [row for row in range(12) if row not in picked]
        picked.append(
            min(left, key=lambda row: np.linalg.norm(features[[*picked, row]].mean(0) - features.mean(0)))
        )
    assert herding_order(features).tolist() == picked


def test_core_takes_the_groups_in_turn():
    features, groups = np.random.default_rng(0).normal(size=(20, 3)), ["big"] * 17 + ["small"] * 3
    order = Core().order(numbered(20, groups, features=features), np.random.default_rng(0))
    assert Counter(groups[row] for row in order[:6]) == {"big": 3, "small": 3}
    assert [row for row in order if row < 17] == herding_order(features[:17])[:7].tolist()


@given(st.integers(1, 200), st.lists(st.integers(0, 90), min_size=1, max_size=8))
def test_the_buffer_fills_its_capacity_fairly_and_shrinks_in_order(capacity, sizes):
    buffer = Buffer(capacity)
    for number, size in enumerate(sizes, 1):
        room = buffer.room()
        buffer.add(str(number), numbered(size))
        assert len(buffer) == min(capacity, sum(sizes[:number]))
        assert len(buffer.domains[str(number)]) <= room + 1
    held = list(buffer.sizes().values())
    assert all(count == size or count >= max(held) - 1 for count, size in zip(held, sizes, strict=True))
    assert all(
        kept.rows.inputs.flatten().tolist() == list(range(len(kept))) for kept in buffer.domains.values()
    )


def test_draws_cover_the_buffer_or_follow_its_shares():
    buffer = Buffer(100)
    buffer.add("a", numbered(7))
    buffer.add("b", numbered(20))
    drawn = buffer.draw(1, np.arange(27, 54))
    assert {name: sorted(rows.inputs.flatten().tolist()) for name, rows in drawn.items()} == {
        "a": [*range(7)],
        "b": [*range(20)],
    }
    buffer.add("c", numbered(200), {"a": 0.5, "b": 0.1, "c": 0.4})
    assert buffer.sizes() == {"a": 7, "b": 18, "c": 75}
    assert [len(rows) for rows in buffer.draw(1, np.arange(100)).values()] == pytest.approx(
        [50, 10, 40], abs=1
    )
    assert quotas(10, [100, 100], [1.0, 0.0]) == [10, 0]


@pytest.mark.parametrize("strategy", ["goldilocks", "confidence"])
def test_noise_is_slowest_and_a_repeated_row_quickest_and_both_are_dropped(project, strategy):
    rng, tokenizer = random.Random(0), tiny.tokenizer()

    def row_of(text):  # 15 tokens and EOS, so that each document is one row
        text = tokenizer.decode(tokenizer.encode(text)[:15])
        assert len(tokenizer.encode(text)) == 15
        return text

    records = [{"text": row_of(tiny.text_of("law", rng, 30)), "group": "plain"} for _ in range(54)]
    records += [
        {"text": "".join(rng.choices("0123456789ABCDEFGHIJKLMNOP", k=15)), "group": "noise"} for _ in range(3)
    ]
    tiny.write_jsonl(project.folder / "planted.jsonl", records + [{"text": "Z" * 15, "group": "easy"}] * 3)
    settings = {"data__domains": [{"path": "planted.jsonl", "eval_path": "code.jsonl", "epochs": 6}]}
    settings |= {
        "replay__strategy": strategy,
        "replay__capacity": 60,
        "replay__candidates": 60,
        "model__lr": 0.01,
    }

    def kept(root, **options):
        project.fit(root, replay__options=options, **settings)
        rows = [json.loads(line) for line in project.cpt("buffer", root).out.splitlines()]
        return sorted(rows, key=lambda row: max(row["scores"].values()))

    everything = kept("all", quick=0, slow=0)
    assert [row["group"] for row in everything] == ["noise"] * 3 + ["plain"] * 54 + ["easy"] * 3
    assert (everything[-1]["text"], everything[-1]["domain"]) == ("Z" * 15 + "<|endoftext|>", "planted")
    assert [row["group"] for row in kept("middle", quick=0.1, slow=0.1)] == ["plain"] * 48


@pytest.mark.parametrize("decay", [1.0, 0.5])
def test_a_score_is_the_mean_of_looks_at_the_same_rows(project, monkeypatch, decay):
    looks, look = [], Looker.look

    def noted(self, rows, needs):
        looks.append((rows.targets.tolist(), look(self, rows, needs)))
        return dict(looks[-1][1])

    monkeypatch.setattr(Looker, "look", noted)
    settings = {
        "replay__strategy": "confidence",
        "replay__options": {"quick": 0, "slow": 0},
        "replay__candidates": 9,
    }
    project.fit(data__domains=project.domains(9), replay__look_decay=decay, **settings)
    assert [(rows, list(scores)) for rows, scores in looks] == [(looks[0][0], ["confidence"])] * 3
    expected = np.average([scores["confidence"] for _, scores in looks], 0, [decay**2, decay, 1])
    found = [
        json.loads(line)["scores"]["confidence"] for line in project.cpt("buffer", "run").out.splitlines()
    ]
    assert sorted(found) == pytest.approx(sorted(expected))


def test_core_gives_more_to_what_was_forgotten(project):
    settings = {
        "replay__strategy": "core",
        "replay__options": {"temperature": 0.02},
        "replay__fraction": 0.01,
    }
    results = project.fit(
        data__domains=project.domains(40, 1, 30), model__lr=0.01, replay__capacity=20, **settings
    )
    last = results["buffer"][-1]
    assert last["shares"]["law"] > 2 * last["shares"]["code"] and sum(
        last["shares"].values()
    ) == pytest.approx(1)
    assert last["rows"]["law"] > last["rows"]["code"]
    assert all(sum(entry["rows"].values()) <= 20 for entry in results["buffer"])
    assert results["train"]["steps"] == 71
