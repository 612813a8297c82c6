"""Whole runs of `auto`, on a tiny model that has been pretrained and so has something to forget."""

import json

import pytest
import tiny
from project import Project

AUTO = {"replay__strategy": "auto", "replay__capacity": 400, "replay__fraction": 0.25}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory, model_folder):
    project = Project(tmp_path_factory.mktemp("pretraining"), model_folder("llama"))
    tiny.write_jsonl(project.folder / "all.jsonl", tiny.documents("news", 500, seed=1))
    domains = [{"path": "all.jsonl", "steps": 120}]
    project.fit(data__domains=domains, data__batch_size=16, model__lr=0.01, model__from_scratch=True)
    return project.folder / "run/models/all"


@pytest.fixture
def project(tmp_path, pretrained):
    return Project(tmp_path, pretrained)


def rows_of(project, root):
    return [json.loads(line) for line in project.cpt("buffer", root).out.splitlines()]


def test_it_keeps_what_the_base_model_knew_and_a_budget_keeps_more(project):
    settings = {"data__domains": project.domains(40, 40), "data__batch_size": 16}
    plain = project.fit("uniform", **settings, **AUTO | {"replay__strategy": "uniform"})["metrics"]
    auto = project.fit("auto", **settings, **AUTO)
    assert auto["metrics"]["drift"] < plain["drift"] / 4 and auto["metrics"]["gain"] > plain["gain"] / 2
    assert auto["budget"] is None and len(auto["regulation"]) > 2

    limit = 0.75 * auto["regulation"][-1]["rises"]["base"]
    finished = project.attempt(root="tight", replay__budget=limit, **settings, **AUTO)
    tight = project.results("tight")
    assert tight["budget"]["held"] == {"base": True, "law": True} and "held" in finished.out
    assert tight["metrics"]["gain"] > 0 and tight["metrics"]["drift"] < auto["metrics"]["drift"]


def test_a_budget_that_cannot_be_held_is_said_early(project):
    finished = project.attempt(data__domains=project.domains(30), model__lr=0.05, replay__budget=1e-4, **AUTO)
    first = project.results()["regulation"][0]["step"]
    assert first < 10 and f"At step {first}, 'base' has risen" in finished.err and "NOT held" in finished.out


def test_sizes_follow_the_domains_so_far_and_stay_within_the_capacity(project):
    def held(root, *steps, **changes):
        results = project.fit(
            root, data__domains=project.domains(*steps), data__batch_size=32, **AUTO | changes
        )
        return [entry["rows"] for entry in results["buffer"]]

    (short, later), (long,) = held("short", 2, 30), held("long", 30)
    assert short["base"] < later["base"] and short["base"] < long["base"]
    assert all(sum(rows.values()) <= 10 for rows in held("small", 2, 2, 2, replay__capacity=10))


def test_base_data_stands_in_for_sampled_rows_and_may_then_go(project):
    path = tiny.write_jsonl(project.folder / "own.jsonl", [{"text": f"OWN {n}" * 9} for n in range(99)])
    settings = {**AUTO, "replay__base_data": "own.jsonl"}
    project.fit("whole", **settings)
    base = [row["text"] for row in rows_of(project, "whole") if row["domain"] == "base"]
    assert len(base) > 20 and all("OWN" in text for text in base)
    project.fit(data__domains=project.domains(6), **settings)
    tiny.write_jsonl(path, [{"text": "other"}])
    project.attempt(**settings).refuses("replay.base_data", "changed")
    path.unlink()
    project.fit(**settings)
    project.assert_identical("whole", "run")
    assert "aren't those of unseen text" in project.attempt("plan", replay__base_data="news.jsonl").err


def test_each_ingredient_can_be_had_alone_or_left_out(project):
    switches = [
        f"replay__{name}" for name in ("protect_base", "predictions", "coupled_head", "shield", "regulate")
    ]
    runs = [{}, AUTO, *({key: True} for key in switches), *({**AUTO, key: False} for key in switches)]
    found = [
        project.fit(f"{n}", data__domains=project.domains(2, 3), **each)["R"] for n, each in enumerate(runs)
    ]
    assert len({R["loss"]["law"][-1] for R in found}) == len(runs)


def test_only_a_coupled_head_samples_its_tail_and_that_resumes_exactly(project, monkeypatch):
    monkeypatch.setattr("cpt.lm.precision.has_fast_bf16", lambda device: False)
    mixed = {"trainer__precision": "bf16-mixed", "trainer__accelerator": "cpu"}
    mixed["data__domains"] = project.domains(4, 3)
    runs = {"auto": mixed | AUTO, "uniform": mixed, "true": mixed | AUTO | {"trainer__precision": "32-true"}}
    exact = {name: project.fit(f"exact-{name}", **settings)["R"]["loss"] for name, settings in runs.items()}
    monkeypatch.setattr("cpt.lm.vocabulary.FEWEST_SAMPLED", 60)
    found = {name: project.fit(name, **settings)["R"]["loss"] for name, settings in runs.items()}
    assert [name for name in runs if found[name] != exact[name]] == ["auto"]
    assert found["auto"]["code"] == pytest.approx(exact["auto"]["code"], rel=0.01)
    project.fit("cut", trainer__max_steps=5, **runs["auto"])
    project.fit("cut", **runs["auto"])
    project.assert_identical("auto", "cut")


def test_a_fork_can_turn_it_on_and_off(project):
    project.fit("plain", trainer__max_steps=8)
    project.fit("auto", ckpt_path="plain", trainer__max_steps=13, **AUTO)
    assert {row["domain"] for row in rows_of(project, "auto")} == {"base", "law", "code"}
    assert project.fit("again", ckpt_path="auto")["stages"][-1] == "verse"
    assert {row["domain"] for row in rows_of(project, "again")} == {"law", "code", "verse"}


@pytest.mark.parametrize("architecture", ["mixtral", "mamba", "opt"])
def test_unusual_models(project, model_folder, architecture):
    results = project.fit(
        model__name=str(model_folder(architecture)), data__domains=project.domains(8, 4), **AUTO
    )
    assert results["metrics"]["gain"] > 0 and results["train"]["skipped_steps"] == 0
