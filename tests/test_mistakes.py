"""A user's mistake ends in a short message, before any weights are loaded or any folder is made."""

import json

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from cpt.lm.pretrained import Pretrained

MISTAKES = [
    ({"data__domains": ["law.jsonl", "nowhere.jsonl"]}, ["nowhere.jsonl", "no such file"]),
    ({"data__watch": ["nowhere/"]}, ["nowhere", "no such file"]),
    ({"data__domains": ["empty.jsonl"]}, ["empty.jsonl", "no documents"]),
    ({"data__domains": ["word.txt"]}, ["word.txt", "too little"]),
    ({"data__domains": []}, ["data.domains"]),
    ({"data__domains": "law.jsonl"}, ["data.domains", "list"]),
    ({"data__domains": ["law.jsonl", {"path": "code.jsonl", "name": "Law"}]}, ["'Law'", "repeated"]),
    ({"data__domains": [{"path": "law.jsonl", "name": "../up"}]}, ["../up"]),
    ({"data__domains": [{"path": "law.jsonl", "name": "base"}]}, ["'base'"]),
    ({"data__domains": [{"path": "law.jsonl", "stepz": 1}]}, ["stepz"]),
    ({"data__domains": [{"path": "law.jsonl", "steps": "many"}]}, ["`steps`", "whole number"]),
    ({"data__domains": [{"path": "law.jsonl", "steps": 1, "epochs": 1}]}, ["steps and epochs"]),
    ({"data__seq_len": 65}, ["data.seq_len", "64"]),
    ({"data__batch_size": 0}, ["data.batch_size"]),
    ({"model__name": "./nowhere"}, ["model.name", "./nowhere"]),
    ({"model__name": "not a name"}, ["model.name", "not a name"]),
    ({"model__rate": 1}, ["model.rate"]),
    ({"model__lr": "fast"}, ["model.lr", "fast"]),
    ({"seed_everything": -1}, ["seed_everything"]),
    ({"model__lr": -1}, ["model.lr"]),
    ({"replay__strategy": "best"}, ["replay.strategy", "goldilocks"]),
    ({"replay__fraction": 1}, ["replay.fraction"]),
    ({"replay__strategy": "goldilocks", "replay__options": {"fast": 0.1}}, ["'fast'", "quick"]),
    ({"replay__strategy": "goldilocks", "replay__options": {"quick": 0.9}}, ["quick and slow"]),
    ({"replay__budget": 0.05}, ["replay.budget", "auto"]),
    ({"replay__strategy": "auto", "replay__budget": -1}, ["replay.budget", "above 0"]),
    ({"replay__strategy": "auto", "replay__fraction": 0}, ["replay.fraction"]),
    ({"replay__base_data": "nowhere.jsonl"}, ["nowhere.jsonl", "no such file"]),
    ({"replay__base_data": "news.jsonl", "replay__protect_base": False}, ["replay.protect_base"]),
    ({"data__domains": [{"path": "law.jsonl", "split": "line"}]}, ["law.jsonl", "`unit`"]),
    ({"data__domains": [{"mix": []}]}, ["`mix`"]),
    ({"data__domains": [{"mix": [{"path": "law.jsonl", "weight": 0}]}]}, ["`weight`", "above 0"]),
    ({"data__domains": [{"mix": ["law.jsonl"], "path": "code.jsonl"}]}, ["`mix`", "`path`"]),
    ({"model__lora_alpha": 4}, ["model.lora_rank"]),
    ({"model__lora_rank": 4, "model__from_scratch": True}, ["from_scratch"]),
    ({"exposure__canaries": 500}, ["exposure.canaries", "don't fit"]),
    ({"exposure__repeats": [1, 0]}, ["exposure.repeats"]),
    ({"trainer__gradient_clip_val": 1}, ["model.clip_norm"]),
    ({"trainer__accumulate_grad_batches": 2}, ["data.micro_batch_size"]),
    ({"trainer__max_epochs": 3}, ["`epochs`"]),
    ({"trainer__precision": "bf16-true"}, ["trainer.precision", "bf16-mixed"]),
    ({"trainer__accelerator": "abacus"}, ["abacus"]),
    ({"ckpt_path": "nowhere.ckpt"}, ["nowhere.ckpt"]),
    ({"config": "nowhere.yaml"}, ["nowhere.yaml"]),
    ({"config": "broken.yaml"}, ["broken.yaml, line 2"]),
    ({"config": "unknown.yaml"}, ["model.nmae"]),
]


@pytest.mark.parametrize(("settings", "words"), MISTAKES, ids=[" ".join(words) for _, words in MISTAKES])
def test_settings_and_data(project, monkeypatch, settings, words):
    files = {
        "empty.jsonl": "\n",
        "word.txt": "a",
        "broken.yaml": "a: [1\nb: 2",
        "unknown.yaml": "model: {nmae: x}",
    }
    for name, content in files.items():
        (project.folder / name).write_text(content)
    monkeypatch.setattr(Pretrained, "load", None)
    project.attempt(**settings).refuses(*words)
    assert not (project.folder / "run").exists()


@pytest.fixture
def model(tmp_path):
    return tiny.save_model("llama", tmp_path / "model")


def test_a_tokenizer_larger_than_the_embedding(project, tmp_path):
    model = tiny.save_model("llama", tmp_path / "small", vocab_size=300)
    project.attempt(model__name=str(model)).refuses("320 tokens", "300 rows")


def test_a_model_without_its_tokenizer(project, model):
    for path in model.glob("tokenizer*"):
        path.unlink()
    project.attempt(model__name=str(model)).refuses("tokenizer")


def test_missing_and_damaged_weights(project, model):
    path = model / "model.safetensors"
    save_file(
        {name: weight for name, weight in load_file(path).items() if "lm_head" not in name},
        path,
        {"format": "pt"},
    )
    project.attempt(model__name=str(model)).refuses("lm_head.weight")
    path.write_bytes(path.read_bytes()[:5000])
    project.attempt(model__name=str(model)).refuses("no weights that can be loaded")


def test_pickled_weights_load_only_when_asked(project, model):
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    project.attempt(model__name=str(model)).refuses("model.allow_pickle")
    assert project.fit(model__name=str(model), model__allow_pickle=True)["train"]["steps"] == 16


def test_a_models_own_code_does_not_run(project, model):
    (model / "code.py").write_text(f"open({str(model / 'ran')!r}, 'w')")
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"},
    }
    (model / "config.json").write_text(json.dumps(own))
    project.attempt(model__name=str(model)).refuses("model.trust_remote_code")
    assert not (model / "ran").exists()
