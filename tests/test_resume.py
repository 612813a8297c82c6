"""A run that was stopped, extended or forked, against one that wasn't."""

import json
import shutil
import time

import pytest
import tiny
import torch
from hooks import given
from project import CPT, wait

from cpt.callbacks.evaluation import Evaluation
from cpt.lm.pretrained import Pretrained
from cpt.replay.strategies import STRATEGIES


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_stopping_anywhere_changes_nothing(project, model_folder, strategy):
    settings = {"replay__strategy": strategy, "model__combiner": "pcgrad", "evaluation__every_steps": 2}
    settings |= {"model__name": str(model_folder("gpt2")), "model__dropout": True}
    project.fit("whole", **settings)
    for step in (1, 6, 9, 13):
        assert project.fit("parts", trainer__max_steps=step, **settings)["train"]["steps"] == step
    assert project.fit("parts", **settings)["train"]["resumed_at"] == [1, 6, 9, 13]
    project.assert_identical("whole", "parts")


@pytest.mark.parametrize(("precision", "strategy"), [("32-true", "hybrid"), ("bf16-mixed", "auto")])
def test_a_run_killed_twice_ends_bit_for_bit_the_same(project, precision, strategy):
    settings = {"checkpoint__every_steps": 4, "replay__strategy": strategy, "trainer__precision": precision}
    project.fit("whole", **settings)
    for step in (6, 11):
        killer = given("Signal", name="SIGKILL", step=step)
        assert project.process([CPT, *project.arguments(trainer__callbacks=killer, **settings)]).code == -9
    assert project.fit(**settings)["train"]["resumed_at"] == [4, 8]
    project.assert_identical("whole", "run")


@pytest.mark.parametrize("step", [6, 16])
@pytest.mark.parametrize(("owner", "method"), [(Pretrained, "export"), (Evaluation, "_record")])
def test_a_crash_during_export_or_scoring_loses_no_step(project, monkeypatch, owner, method, step):
    project.fit("whole")
    project.fit(trainer__max_steps=step - 1)
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            project.fit()
    assert project.fit()["train"]["resumed_at"] == [step - 1, 6][: 1 + (step == 6)]
    project.assert_identical("whole", "run")


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_a_signal_finishes_the_step_and_saves(project, name, code):
    finished = project.process(
        [CPT, *project.arguments(trainer__callbacks=given("Signal", name=name, step=9))]
    )
    assert (
        finished.code == code and f"{name} after step 9" in finished.err and "Traceback" not in finished.err
    )
    assert project.fit()["train"]["resumed_at"] == [9]


def test_another_micro_batch_size_and_moved_files(project):
    project.fit("whole")
    project.fit(trainer__max_steps=8)
    (project.folder / "code.jsonl").rename(project.folder / "moved.jsonl")
    domains = project.domains(6, 6, 4)
    domains[1] |= {"path": "moved.jsonl", "name": "code"}
    project.fit(data__micro_batch_size=2, data__domains=domains)
    project.assert_alike("whole", "run")


@pytest.mark.parametrize("strategy", ["auto", "core", "hybrid"])
def test_a_domain_appended_when_the_earlier_files_are_gone(project, strategy):
    overlapping = tiny.documents("verse", 60) + tiny.documents("law", 120)[:60]
    tiny.write_jsonl(project.folder / "verse.jsonl", overlapping)
    settings = {"replay__strategy": strategy, "evaluation__every_steps": 2}
    project.fit("whole", **settings)
    project.fit(data__domains=project.domains(6, 6), **settings)
    for name in ("law", "code", "news"):
        (project.folder / f"{name}.jsonl").unlink()
    assert project.fit(data__cache_dir="new cache", **settings)["train"]["resumed_at"] == [12]
    project.assert_identical("whole", "run")


def test_a_watch_set_added_later_and_an_export_that_is_gone(project):
    whole = project.fit("whole")
    project.fit(data__watch=[])
    shutil.rmtree(project.folder / "run/models/law")
    finished = project.attempt()
    expected = whole["R"]["loss"]["news"]
    assert "law is gone" in finished.err
    assert project.results()["R"]["loss"]["news"] == [expected[0], None, *expected[2:]]


def test_changes_are_refused_by_name_and_touch_nothing(project, model_folder):
    project.fit(trainer__max_steps=8)
    before = files_in(project.folder / "run")
    changes = {
        "model.lr": {"model__lr": 1},
        "seed_everything": {"seed_everything": 1},
        "data.batch_size": {"data__batch_size": 8},
        "replay.strategy": {"replay__strategy": "core"},
        "trainer.precision": {"trainer__precision": "bf16-mixed"},
        "model.name": {"model__name": str(model_folder("llama"))},
        "`steps` of domain 'verse'": {"data__domains": project.domains(6, 6, 5)},
        "data.domains": {"data__domains": project.domains(6, 6, 4)[::-1]},
        "data.watch": {"data__watch": []},
    }
    for name, change in changes.items():
        project.attempt(**change).refuses(name)
    tiny.write_jsonl(project.folder / "news.jsonl", tiny.documents("news", 12, seed=1))
    project.attempt().refuses("evaluation text of 'news'")
    tiny.write_jsonl(project.folder / "law.jsonl", tiny.documents("law", 121))
    project.attempt().refuses("text of domain 'law'")
    (project.folder / "code.jsonl").unlink()
    project.attempt().refuses("code.jsonl", "no such file")
    assert files_in(project.folder / "run") == before


def test_a_folder_with_other_things_in_it(project):
    (project.folder / "run/models/mine").mkdir(parents=True)
    project.attempt().refuses("run/models", "in the way")
    (project.folder / "other").mkdir()
    (project.folder / "other/config.yaml").write_text("mine: 1\n")
    project.fit("other")
    assert (project.folder / "other/config.original.yaml").read_text() == "mine: 1\n"
    shutil.rmtree(project.folder / "other/checkpoints")
    assert "is complete" in project.attempt(root="other").out
    project.attempt(root="other", data__watch=["news.jsonl", {"path": "law.jsonl", "name": "again"}]).refuses(
        "no whole checkpoint"
    )


def test_a_fork_may_change_settings(project):
    parent = project.fit("parent", checkpoint__every_steps=1, checkpoint__keep=99)
    before, start = files_in(project.folder / "parent"), "parent/checkpoints/step-00000008.ckpt"
    project.fit("same", ckpt_path=start)
    project.assert_identical("parent", "same")
    assert project.fit("copy", ckpt_path="parent")["R"] == parent["R"]

    changes = {"model__lr": 1e-9, "replay__strategy": "goldilocks", "data__domains": project.domains(6, 3)}
    project.fit("fork", ckpt_path=start, **changes)
    fork = project.fit("fork", ckpt_path=start, **changes)
    assert (fork["stages"], fork["train"]["steps"], fork["train"]["resumed_at"]) == (
        ["base", "law", "code"],
        9,
        [8],
    )
    assert fork["R"]["loss"]["law"][:2] == parent["R"]["loss"]["law"][:2]
    saved = torch.load(project.folder / start, weights_only=True)["state_dict"]
    torch.testing.assert_close(
        project.weights("fork"), {name: saved[f"lm.model.{name}"] for name in project.weights("fork")}
    )
    assert (project.folder / "fork/models/law/model.safetensors").exists()

    wider = project.fit("wider", ckpt_path=start, data__batch_size=14)
    assert wider["train"]["domain_ends"] == [6, 13, 17]  # the 9 rows that `code` has had make one step now
    project.attempt(root="bad", ckpt_path=start, data__seq_len=8).refuses("data.seq_len")
    project.attempt(root="bad", ckpt_path=start, data__domains=project.domains(6, 2)).refuses("more `steps`")
    project.attempt(root="same", ckpt_path="parent/checkpoints/step-00000007.ckpt").refuses(
        "holds another run"
    )
    assert files_in(project.folder / "parent") == before


def test_pruning_and_damage(project):
    project.fit("whole")
    project.fit(checkpoint__every_steps=1, trainer__max_steps=11)
    folder = project.folder / "run/checkpoints"
    assert sorted(path.name for path in folder.iterdir()) == [f"step-{step:08d}.ckpt" for step in (6, 10, 11)]
    newest, flipped = folder / "step-00000011.ckpt", folder / "step-00000010.ckpt"
    newest.write_bytes(newest.read_bytes()[:-100])
    content = bytearray(flipped.read_bytes())
    content[60_000:60_200] = bytes(200)
    flipped.write_bytes(content)
    project.attempt(ckpt_path=str(flipped)).refuses(flipped.name, "damaged")
    finished = project.attempt()
    assert f"{newest.name} is damaged" in finished.err and f"{flipped.name} is damaged" in finished.err
    assert project.results()["train"]["resumed_at"] == [6]
    project.assert_identical("whole", "run")


def test_checkpoints_of_lightning_of_the_future_and_with_code(project):
    project.fit("whole")
    saver = {"dirpath": "mine", "filename": "last", "every_n_train_steps": 9}
    project.fit(
        trainer__callbacks=[{"class_path": "ModelCheckpoint", "init_args": saver}], trainer__max_steps=10
    )
    project.fit("fork", ckpt_path="mine/last.ckpt")
    assert project.results("fork")["R"] == project.results("whole")["R"]

    state = torch.load(project.folder / "mine/last.ckpt", weights_only=True)
    torch.save({**state, "cpt": {"format": 99}}, project.folder / "future.ckpt")
    project.attempt(root="new", ckpt_path="future.ckpt").refuses("newer cpt")
    torch.save({**state, "code": json.JSONDecoder}, project.folder / "code.ckpt")
    project.attempt(root="new", ckpt_path="code.ckpt").refuses("pickled")


def test_a_full_disk_stops_the_run_with_its_last_checkpoint_whole(project):
    arguments = project.arguments(
        checkpoint__every_steps=2, checkpoint__keep=1, trainer__callbacks=given("FullDisk", step=3)
    )
    project.process([CPT, *arguments]).refuses("step-00000004.ckpt", "File too large")
    assert [path.name for path in (project.folder / "run/checkpoints").iterdir()] == ["step-00000002.ckpt"]
    assert project.fit()["train"]["resumed_at"] == [2]


def test_two_runs_cannot_write_one_folder(project):
    first = project.start([CPT, *project.arguments(trainer__callbacks=given("Hold"))])
    while not (project.folder / "holding").exists() and first.poll() is None:
        time.sleep(0.1)
    project.attempt().refuses("Another run")
    first.kill()
    wait(first)
    assert project.fit()["train"]["steps"] == 16
