"""What users bring along: adapters, loggers, lm-eval, a bare config and other people's checkpoints."""

import json
import sys

import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from project import CPT
from references import nats_alone, plain_scores
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

NEWS = [record["text"] for record in tiny.documents("news", 12)]


@pytest.mark.parametrize("architecture", ["gpt2", "llama-tied"])
def test_adapters_are_merged_into_a_plain_export_and_resume_exactly(project, model_folder, architecture):
    base = model_folder(architecture)
    settings = {"model__name": str(base), "model__lora_rank": 2, "model__lora_alpha": 6}
    settings |= {"replay__strategy": "auto" if architecture == "gpt2" else "hybrid"}
    results = project.fit("whole", **settings)
    expected = [
        plain_scores(folder, NEWS, 16)["loss"] for folder in (base, project.folder / "whole/models/verse")
    ]
    assert results["R"]["loss"]["news"][::3] == pytest.approx(expected, abs=1e-5)
    before, after = load_file(base / "model.safetensors"), project.weights("whole")
    ranks = {
        name: torch.linalg.matrix_rank(torch.atleast_2d(after[name] - before[name]), atol=1e-6)
        for name in after
    }
    assert before.keys() == after.keys() and results["metrics"]["gain"] > 0
    assert all(
        rank == 2 * (after[name].ndim == 2 and name.split(".")[2].isdigit()) for name, rank in ranks.items()
    )
    project.fit(trainer__max_steps=8, **settings)
    project.fit(**settings)
    project.assert_identical("whole", "run")


def test_adapters_on_layers_that_the_model_lacks(project):
    project.attempt(model__lora_rank=2, model__lora_targets=["nothing"]).refuses(
        "model.lora_targets", "nothing"
    )


def test_pretraining_from_a_config_alone(project, tmp_path):
    folder = tiny.save_model("llama", tmp_path / "shape")
    (folder / "model.safetensors").unlink()
    settings = {
        "model__name": str(folder),
        "model__from_scratch": True,
        "model__lr": None,
        "replay__strategy": "auto",
    }
    whole = project.fit("whole", **settings)
    assert whole["metrics"]["gain"] > 0.1 and "base" not in whole["buffer"][-1]["rows"]
    project.fit(data__domains=project.domains(6), **settings)
    project.fit(**settings)
    project.assert_identical("whole", "run")
    assert (
        project.fit("other", seed_everything=1, **settings)["R"]["loss"]["law"][0]
        != whole["R"]["loss"]["law"][0]
    )


def test_validate_gives_the_same_r_and_a_report_from_a_series_of_models(project, tmp_path):
    fitted, models = project.fit(), [f"run/models/{name}" for name in ("law", "code", "verse")]
    assert project.attempt("validate", "theirs", evaluation__models=models, evaluation__report=True).code == 0
    found = project.results("theirs/validate")
    assert (found["R"], found["intervals"]) == (fitted["R"], fitted["intervals"])
    assert found["metrics"] | {"lca": 0, "lca_beta": 0} == fitted["metrics"] | {"lca": 0, "lca_beta": 0}
    assert "Take the model after" in (project.folder / "theirs/validate/report.html").read_text()
    project.attempt("validate", evaluation__models=[*models, models[0]]).refuses("more models")
    project.attempt("validate", evaluation__models=["./nowhere"]).refuses("nowhere")
    project.attempt(root="new", evaluation__models=models).refuses("cpt validate")


def test_each_export_has_a_card_with_its_results_and_no_path(project):
    results = project.fit()
    card = ModelCard.load(project.folder / "run/models/code/README.md")
    assert card.data.library_name == "transformers" and "law, then code" in card.text
    assert f"{results['R']['loss']['news'][2]:.3f}" in card.text and "verse" not in card.text
    assert project.config["model"]["name"] not in card.content


def test_tensorboard_and_wandb(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    loggers = [
        {"class_path": "TensorBoardLogger", "init_args": {"save_dir": "board", "name": "", "version": ""}},
        {"class_path": "WandbLogger", "init_args": {"offline": True}},
    ]
    quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
    finished = project.process([CPT, *project.arguments(trainer__logger=loggers)], env=quiet)
    assert finished.code == 0, finished.err
    events = EventAccumulator(str(project.folder / "board")).Reload()
    logged = [event.value for event in events.Scalars("eval/law/loss")]
    assert logged == pytest.approx(project.results()["R"]["loss"]["law"])
    assert len(events.Scalars("train/loss")) == 16
    assert b"eval/law/loss" in next(project.folder.glob("wandb/offline-*/*.wandb")).read_bytes()


def test_a_missing_extra_names_its_install_command(project, monkeypatch):
    for module in ("peft", "lm_eval", "lm_eval.tasks"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr("lightning.pytorch.loggers.wandb._WANDB_AVAILABLE", Absent())
    project.attempt(model__lora_rank=2).refuses("pip install 'cpt-lightning[lora]'")
    project.attempt(evaluation__tasks=["piqa"]).refuses("pip install 'cpt-lightning[tasks]'")
    project.attempt(trainer__logger="WandbLogger").refuses("pip install 'cpt-lightning[wandb]'")
    for flag in ("_TENSORBOARD_AVAILABLE", "_TENSORBOARDX_AVAILABLE"):
        monkeypatch.setattr(f"lightning.fabric.loggers.tensorboard.{flag}", Absent())
    board = {"class_path": "TensorBoardLogger", "init_args": {"save_dir": "board"}}
    project.attempt(trainer__logger=board).refuses("pip install 'cpt-lightning[tensorboard]'")
    assert not (project.folder / "run").exists()


class Absent:
    def __bool__(self):
        return False

    def __str__(self):
        return "Requirement 'wandb' not met."


def test_tasks_of_lm_eval_are_columns_of_r(project):
    choices = [
        [" " + tiny.documents(topic, 20, 5)[n]["text"][:9] for topic in ("law", "code")] for n in range(20)
    ]
    path = tiny.write_jsonl(project.folder / "task.jsonl", [{"choices": pair} for pair in choices])
    task = {
        "task": "legal",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(project.folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Z",
        "target_delimiter": "",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (project.folder / "tasks").mkdir()
    (project.folder / "tasks/legal.yaml").write_text(json.dumps(task))
    settings = {"data__domains": project.domains(30), "model__lr": 0.01}
    found = project.fit(evaluation__tasks=["legal"], evaluation__task_folder="tasks", **settings)["R"][
        "tasks"
    ]

    def accuracy(folder):
        model = AutoModelForCausalLM.from_pretrained(folder)
        tokens = [[torch.tensor(tiny.tokenizer().encode("Z" + text)) for text in pair] for pair in choices]
        return (
            sum(nats_alone(model, a[:-1], a[1:]) < nats_alone(model, b[:-1], b[1:]) for a, b in tokens).item()
            / 20
        )

    expected = [accuracy(project.config["model"]["name"]), accuracy(project.folder / "run/models/law")]
    assert found == {"legal/acc": expected} and expected[0] < expected[1]
    project.fit("without", **settings)
    torch.testing.assert_close(project.weights(), project.weights("without"), rtol=0, atol=0)
