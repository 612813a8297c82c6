"""Pretrained models from the hub, on the demo's text."""

import pydoc_data.topics

import pytest
import tiny
import torch
from references import plain_scores

from cpt.lm.precision import has_fast_bf16

TOPICS = [text[:700] for _, text in sorted(pydoc_data.topics.topics.items())]


@pytest.fixture
def settings(project):
    tiny.write_jsonl(project.folder / "train.jsonl", [{"text": text} for text in TOPICS[8:]])
    tiny.write_jsonl(project.folder / "eval.jsonl", [{"text": text} for text in TOPICS[:8]])
    domains = [{"path": "train.jsonl", "eval_path": "eval.jsonl", "steps": 6}]
    sizes = {"data__seq_len": 128, "data__batch_size": 4, "evaluation__lca_steps": 0}
    return {
        "data__domains": domains,
        "data__watch": [],
        "model__lr": 5e-5,
        "trainer__enable_checkpointing": False,
        **sizes,
    }


def test_pythia_70m_which_plain_bf16_ruins_scores_and_learns_as_in_float32(project, settings):
    name = settings["model__name"] = "EleutherAI/pythia-70m"
    true = project.fit("true", **settings)["R"]["loss"]["train"]
    expected = [
        plain_scores(model, TOPICS[:8], 128)["loss"] for model in (name, project.folder / "true/models/train")
    ]
    assert true == pytest.approx(expected, abs=0.002) and true[1] < true[0] - 0.1

    mixed = project.fit("mixed", trainer__precision="bf16-mixed", **settings)
    # Forced on a CPU that has to emulate it, bf16 would take this model over eight minutes.
    fast = has_fast_bf16(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    chosen = ("bf16 with float32 attention", "float32 with a bf16 head") if fast else ("float32",)
    assert mixed["precision"] in chosen
    assert mixed["R"]["loss"]["train"] == pytest.approx(true, abs=0.02)
