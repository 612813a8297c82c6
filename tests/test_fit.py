"""Whole runs of the command, against plain transformers."""

import csv
import json
import math

import pytest
import tiny
import torch
import yaml
from project import CPT
from references import plain_scores
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mixtral", "bloom"])
def test_r_is_what_plain_transformers_gives_for_each_export(project, model_folder, architecture):
    texts = {topic: tiny.documents(topic, 6, seed=1) for topic in ("law", "code", "news")}
    texts["news"].append({"text": "Größe <|endoftext|> 🙂", "group": "odd"})
    for topic, records in texts.items():
        tiny.write_jsonl(project.folder / f"{topic}.eval.jsonl", records)
    domains = [{"path": f"{t}.jsonl", "eval_path": f"{t}.eval.jsonl", "steps": 8} for t in ("law", "code")]
    base, watch = model_folder(architecture), [{"name": "news", "path": "news.eval.jsonl"}]
    results = project.fit(model__name=str(base), data__domains=domains, data__watch=watch)

    assert (results["stages"], results["domains"], results["watch"]) == (
        ["base", "law", "code"],
        ["law", "code"],
        ["news"],
    )
    for stage, folder in enumerate(
        [base, project.folder / "run/models/law", project.folder / "run/models/code"]
    ):
        for name, records in texts.items():
            expected = plain_scores(folder, [record["text"] for record in records], 16)
            assert results["eval_tokens"][name] == expected.pop("tokens")
            found = {measure: results["R"][measure][name][stage] for measure in expected}
            assert found == pytest.approx(expected, rel=1e-5)
    odd = plain_scores(folder, [texts["news"][-1]["text"]], 16)
    assert results["groups"]["news"]["odd"]["bits_per_byte"][-1] == pytest.approx(
        odd["bits_per_byte"], rel=1e-5
    )
    assert results["R"]["loss"]["law"][1] < results["R"]["loss"]["law"][0] - 0.05


def test_the_metrics_follow_from_r(project):
    results = project.fit(data__domains=project.domains(20, 20), data__eval_share=0.5)
    loss, accuracy, metrics = results["R"]["loss"], results["R"]["accuracy"], results["metrics"]
    (law, code), (_, law_1, law_2), (_, code_1, code_2) = (
        (loss["law"], loss["code"]),
        accuracy["law"],
        accuracy["code"],
    )
    assert metrics["gain"] == pytest.approx((law[0] - law[2] + code[0] - code[2]) / 2)
    assert metrics["forgetting"] == pytest.approx(max(0, law[2] - law[1]))
    assert metrics["drift"] == pytest.approx(max(0, loss["news"][2] - loss["news"][0]))
    assert metrics["average_accuracy"] == pytest.approx((law_1 + law_2 + code_2) / 3)
    assert (metrics["bwt"], metrics["fwt"]) == pytest.approx((law_2 - law_1, code_1))
    assert metrics["bwt_loss"] == pytest.approx(law[1] - law[2])
    groups = [group for name in ("law", "code") for group in results["groups"][name].values()]
    assert min(group["tokens"] for group in groups) >= 512
    assert metrics["mica"][1] == min(group["accuracy"][2] for group in groups)
    curves = results["learning_curves"]
    assert metrics["lca"] == pytest.approx(sum(curves["law"] + curves["code"]) / 6)
    assert results["train"] | {"steps": 40, "resumed_at": []} == results["train"]
    assert 40 * 7 * 16 - 3 * 16 < results["train"]["tokens"] <= 40 * 7 * 16


def test_lca_sees_the_model_after_each_first_step(project):
    settings = {"model__schedule": "wsd", "model__warmup_steps": 0, "model__lr": 0.03}
    long = project.fit("long", data__domains=project.domains(9), evaluation__lca_steps=3, **settings)
    short = project.fit("short", data__domains=project.domains(3), evaluation__lca_steps=10, **settings)
    # The set is smaller than a sample, and both runs take the same first three steps.
    base, after_three = short["R"]["accuracy"]["law"]
    assert base < after_three
    assert long["learning_curves"]["law"][::3] == [base, after_three]
    assert short["metrics"]["lca_beta"] == 3


def test_one_domain_leaves_the_undefined_metrics_null(project):
    metrics = project.fit(data__domains=project.domains(2), data__watch=[])["metrics"]
    assert [metrics[name] for name in ("bwt", "rem", "bwt_plus", "fwt", "forgetting", "drift")] == [None] * 6


def test_replay_removes_most_of_the_forgetting(project):
    settings = {"data__domains": project.domains(50, 50), "model__lr": 0.01, "replay__capacity": 300}
    without = project.fit("none", replay__strategy="none", **settings)["metrics"]["forgetting"]
    assert without > 0.5
    assert project.fit("uniform", **settings)["metrics"]["forgetting"] < without / 4


@pytest.mark.parametrize("combiner", ["sum", "pcgrad", "agem"])
def test_micro_batches_change_nothing(project, combiner):
    project.fit("whole", model__combiner=combiner)
    project.fit(
        "split", model__combiner=combiner, data__micro_batch_size=2, model__activation_checkpointing=True
    )
    project.assert_alike("whole", "split")


def test_a_real_process_shows_progress_and_no_warning(project):
    arguments = project.arguments(
        root=None,
        trainer__enable_progress_bar=True,
        evaluation__every_steps=2,
        evaluation__report=True,
        replay__strategy="auto",
    )
    finished = project.process([CPT, *arguments], env={"XDG_CACHE_HOME": str(project.folder / "cache")})
    assert finished.code == 0, finished.err
    assert "R: loss" in finished.out and "forgetting" in finished.out
    lines = [line for line in finished.err.replace("\r", "\n").splitlines() if line]
    known = (
        "tokenizing ",
        "scoring ",
        "sampling ",
        "storing ",
        "law (",
        "code (",
        "verse (",
        "16 steps",
        project.config["model"]["name"],
    )
    assert [line for line in lines if not line.startswith(known)] == []
    assert all(
        word in finished.err for word in ("tokenizing law", "scoring after code", "loss", "tok/s", "left")
    )

    (root,) = (project.folder / "runs").iterdir()
    assert yaml.safe_load((root / "config.yaml").read_text())["data"]["seq_len"] == 16
    logged = list(csv.DictReader((root / "lightning_logs/version_0/metrics.csv").open()))
    assert [int(row["step"]) for row in logged if row["train/loss"]] == list(range(16))
    assert [int(row["step"]) for row in logged if row["sample/news/loss"]] == list(range(0, 17, 2))
    again = project.cpt("fit", "--config", root / "config.yaml")
    assert "is complete" in again.out and not (root / "lightning_logs/version_1").exists()


def test_validate_scores_the_model_and_keeps_earlier_results(project):
    fitted = project.fit()
    assert project.attempt("validate").code == 0
    assert project.attempt("validate", model__name="run/models/verse").code == 0
    first = json.loads((project.folder / "run/validate/results.1.json").read_text())
    second = project.results("run/validate")
    assert first["stages"] == ["base"] and first["metrics"]["gain"] is None
    for name, losses in fitted["R"]["loss"].items():
        assert first["R"]["loss"][name] + second["R"]["loss"][name] == pytest.approx([losses[0], losses[-1]])
    assert project.results() == fitted


def test_plan_needs_no_weights_and_foretells_the_run(project, tmp_path):
    model = tiny.save_model("gpt2", tmp_path / "model")
    settings = {
        "model__name": str(model),
        "data__domains": ["law.jsonl", {"path": "code.jsonl", "epochs": 0.5}],
    }
    steps = project.fit(**settings)["train"]["steps"]
    (model / "model.safetensors").unlink()
    assert f"{steps} steps of 7 rows" in project.attempt("plan", "other", **settings).out
    assert not (project.folder / "other").exists()


def test_dropout_is_off_unless_asked_for_and_the_export_keeps_it(project, model_folder):
    settings = {"model__name": str(model_folder("gpt2"))}
    whole = project.fit("whole", **settings)
    project.fit("split", data__micro_batch_size=3, **settings)
    project.assert_alike("whole", "split")
    assert AutoConfig.from_pretrained(project.folder / "whole/models/law").resid_pdrop == 0.1
    dropped = project.fit("dropped", model__dropout=True, **settings)
    assert dropped["R"]["loss"]["law"][0] == whole["R"]["loss"]["law"][0]
    assert abs(dropped["R"]["loss"]["law"][1] - whole["R"]["loss"]["law"][1]) > 1e-3


def test_an_export_keeps_the_chat_template_and_even_odd_generation_settings(project, tmp_path):
    folder = tiny.save_model("llama", tmp_path / "chat")
    (folder / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.6}')
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    project.fit(model__name=str(folder), data__domains=project.domains(1))
    export = project.folder / "run/models/law"
    assert AutoModelForCausalLM.from_pretrained(export).generation_config.temperature == 0.6
    assert (
        AutoTokenizer.from_pretrained(export).apply_chat_template([{"content": "a"}], tokenize=False) == "a!"
    )


def test_a_16_bit_checkpoint_trains_on_float32_weights(project, tmp_path):
    folder = tiny.save_model("llama", tmp_path / "half")
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    project.fit(model__name=str(folder), model__lr=1e-6)
    name = "model.layers.0.mlp.up_proj.weight"
    assert (project.weights()[name] != load_file(folder / "model.safetensors")[name]).float().mean() > 0.99


def test_a_loss_that_is_not_finite_never_reaches_the_weights(project, tmp_path):
    folder = tiny.save_model("llama", tmp_path / "poisoned")
    weights, (poison,) = load_file(folder / "model.safetensors"), tiny.tokenizer().encode("#")
    weights["model.embed_tokens.weight"][poison] = math.nan
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tiny.write_jsonl(project.folder / "law.jsonl", [*tiny.documents("law", 20), {"text": "a#b"}])
    domains = [{"path": "law.jsonl", "eval_path": "news.jsonl", "epochs": 2}]
    results = project.fit(model__name=str(folder), data__domains=domains, data__watch=[])
    assert results["train"]["skipped_steps"] == 2
    assert sum(int(weight.isnan().sum()) for weight in project.weights().values()) == 32
    assert results["R"]["loss"]["law"][1] < results["R"]["loss"]["law"][0]

    tiny.write_jsonl(project.folder / "law.jsonl", [{"text": "a#" * 2000}])
    project.attempt(root="hopeless", model__name=str(folder), data__domains=domains).refuses(
        "20 steps in a row"
    )
