"""Memorization, influence and exposure."""

import itertools
import json
import random
import shutil

import numpy as np
import pytest
import tiny
from project import CPT

from cpt.data.planting import plant_
from cpt.metrics.exposure import exposure
from cpt.studies.subsets import effects, mask_of, significant


def masks_of(trials, documents):
    return np.stack([mask_of(0, trial, documents) for trial in range(trials)])


def test_the_estimate_is_the_mean_of_exact_leave_one_out_over_all_subsets():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(8, 3)), rng.normal(size=8)

    def scores(mask):  # of a ridge regression, on every point
        weights = np.linalg.solve(x[mask].T @ x[mask] + np.eye(3), x[mask].T @ y[mask])
        return -((x @ weights - y) ** 2)

    exact = np.zeros((8, 8))
    for mask in map(np.array, itertools.product([False, True], repeat=8)):
        chance = 0.7 ** mask.sum() * 0.3 ** (~mask).sum()
        for left_out in np.flatnonzero(mask):
            exact[left_out] += chance / 0.7 * (scores(mask) - scores(mask & (np.arange(8) != left_out)))
    masks = masks_of(4000, 8)
    found = np.stack(list(map(scores, masks)))
    values, errors = effects(masks, found)
    assert (masks.sum(0) == 2800).all() and errors.max() < 0.1 * np.abs(exact).max()
    assert 0.5 < np.std((values - exact) / errors) < 1.3
    np.testing.assert_allclose(effects(masks, found, own=True), [values.diagonal(), errors.diagonal()])


@pytest.mark.parametrize("coarse", [False, True])
def test_false_discoveries_are_rare_and_a_real_one_is_found(coarse):
    masks, rng = masks_of(60, 200), np.random.default_rng(0)
    scores = (rng.random((60, 50)) < 0.1).astype(float) if coarse else rng.normal(size=(60, 50))
    assert not significant(masks, scores, effects(masks, scores).values).any()
    scores[:, 7] += 4 * masks[:, 3]
    assert np.argwhere(significant(masks, scores, effects(masks, scores).values)).tolist() == [[3, 7]]


def test_a_study_finds_what_is_memorized_and_where_a_copy_came_from(project, browse):
    rng = random.Random(0)
    unique = [
        "<script>" + "".join(rng.choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", k=7)) for _ in range(6)
    ]
    records = [{"text": text, "group": "unique"} for text in unique] + [
        {"text": "%&()*+,-./", "group": "same"}
    ] * 8
    tiny.write_jsonl(project.folder / "train.jsonl", records)
    tiny.write_jsonl(project.folder / "eval.jsonl", [{"text": text} for text in ("=?@[]^_", unique[4])])
    domains = [*project.domains(3), {"path": "train.jsonl", "eval_path": "eval.jsonl", "steps": 14}]
    settings = {
        "data__domains": domains,
        "model__lr": 0.02,
        "data__batch_size": 16,
        "replay__fraction": 0.125,
    }
    settings |= {"replay__strategy": "auto"}

    def study(out, trials, **changes):
        return [
            *project.arguments("influence", None, **settings | changes),
            f"--out={out}",
            f"--trials={trials}",
        ]

    first = project.cpt(*study("study", 7))
    assert first.code == 0 and "10 trials on 14 documents" in first.err and "will take" in first.err, (
        first.err
    )
    (project.folder / "study/trials/000004.npz").unlink()
    assert project.cpt(*study("study", 30)).code == 0
    found = json.loads((project.folder / "study/influence.json").read_text())
    assert (
        min(found["memorization"][:6]) > max(found["memorization"][6:])
        and len(found["memorization_error"]) == 14
    )
    for part in (found, found["log_likelihood"]):
        assert [(pair["train"], pair["eval"]) for pair in part["influence"][:1]] == [(4, 1)]
    assert [pair["train"] for pair in found["log_likelihood"]["influence"] if pair["significant"]] == [4]
    assert unique[4] in browse(project.folder / "study/report.html", 360, "dark").inner_text("body")
    project.cpt(*study("study", 40, data__domains=[domains[0], {**domains[1], "steps": 9}])).refuses(
        "`steps`"
    )

    # On two workers, each trial follows another one than it did above.
    shutil.copytree(project.folder / "study/earlier", project.folder / "two/earlier")
    two = project.process([CPT, *study("two", 10, trainer__devices=2, trainer__accelerator="cpu")])
    assert two.code == 0, two.err
    for trial in range(10):
        one, other = (np.load(project.folder / f"{out}/trials/{trial:06d}.npz") for out in ("study", "two"))
        np.testing.assert_allclose(one["train_log_likelihood"], other["train_log_likelihood"], atol=2e-3)


def test_a_large_corpus_is_refused_or_sampled(project, monkeypatch):
    monkeypatch.setattr("cpt.studies.subjects.MOST_DOCUMENTS", 50)
    study = [
        *project.arguments("influence", None, data__domains=project.domains(1)),
        "--out=study",
        "--trials=10",
    ]
    project.cpt(*study).refuses("limits", "--sample")
    assert project.cpt(*study, "--sample=12").code == 0
    found = json.loads((project.folder / "study/influence.json").read_text())
    assert sum(value is not None for value in found["memorization"]) == 12
    assert sorted(found["train_documents"] + found["eval_documents"]) == list(range(120))
    project.cpt(*study, "--sample=13").refuses("--sample")


def test_exposure_in_bits():
    assert exposure([30.5, -1, 5000], np.arange(1023)).tolist() == [5, 10, 0]
    losses = np.random.default_rng(0).normal(size=9000)
    assert exposure(losses[1023:], losses[:1023]).mean() == pytest.approx(1.44, abs=0.1)


def test_a_planted_document_stands_alone():
    rows, _ = tiny.packed_rows([[7, 3]], 10)
    plant_(rows[0], [[0, 8, 0], [0, 9, 9, 0]])
    assert rows.positions[0].tolist() == [0, 1, 0, 1, 2, 0, 1, 0, 1, 2]
    assert (rows.inputs[0, :5].tolist(), rows.targets[0, :5].tolist()) == ([0, 8, 0, 9, 9], [8, 0, 9, 9, 0])


def test_planted_secrets_rise_and_fade_and_others_do_not(project):
    settings = {"exposure__canaries": 4, "exposure__repeats": [2, 30], "data__seq_len": 32, "model__lr": 0.01}
    settings |= {"data__domains": project.domains(80, 40), "replay__strategy": "none"}
    bits = project.fit("whole", **settings)["exposure"]
    assert bits["mean"][0] < 3 and bits["mean"][2] < bits["mean"][1] > 5 and bits["max"][1] == 10
    assert bits["by_repeats"]["2"][1] < bits["by_repeats"]["30"][1]
    assert bits["controls"] == pytest.approx([1.44] * 3, abs=0.35)
    project.fit(trainer__max_steps=50, **settings)
    project.fit(**settings)
    project.assert_identical("whole", "run")
    project.attempt(**settings | {"exposure__canaries": 0}).refuses("exposure.canaries")
