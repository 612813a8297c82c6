"""What only a GPU has. Where there is one, most other tests run on it too."""

import pytest
import tiny
import torch
from references import nats_alone
from transformers import AutoModelForCausalLM

from cpt.data.rows import Rows
from cpt.lm.model import LanguageModel
from cpt.lm.precision import MIXED
from cpt.lm.pretrained import Pretrained
from cpt.lm.scoring import with_predictions

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU.")


def in_bf16(folder):
    lm = LanguageModel(Pretrained(str(folder)).load().cuda())
    lm.use_precision(MIXED["bf16-mixed"][0])
    return lm


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters()])


@pytest.mark.parametrize("compiled", [None, (3, 16)])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_flash_attention_keeps_documents_apart(model_folder, architecture, compiled):
    lm = in_bf16(model_folder(architecture))
    reference = AutoModelForCausalLM.from_pretrained(model_folder(architecture), attn_implementation="eager")
    score, expected, found = lm.scorer(compiled), 0, 0
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for lengths in ([[5, 1, 10], [16], [2, 9]], [[16], [3, 3, 3, 7], [8, 4, 4]]):
            rows, pieces = tiny.packed_rows(lengths, 16)
            found += score(rows).objective
            expected += sum(nats_alone(reference, inputs, targets) for _, inputs, targets in pieces)
    (found + expected.cuda()).backward()
    assert any("varlen" in event.name for event in profile.events()) and not lm.compiled.failed
    assert found.item() == pytest.approx(expected.item(), rel=2e-3)
    assert (flat_gradient(lm) - flat_gradient(reference)).norm() < 0.03 * flat_gradient(reference).norm()


@pytest.mark.parametrize("compiled", [None, (3, 16)])
def test_a_pass_never_waits_for_the_device(model_folder, compiled):
    lm, (rows, _) = in_bf16(model_folder("llama")), tiny.packed_rows([[5, 1, 10], [2, 9], [16]], 16)
    rows = Rows.join([rows[:2], with_predictions(lm, rows[2:], 1).weighted(8)])
    lm.scorer(compiled)(rows).objective.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        objective = lm.scorer(compiled)(rows).objective
        objective.backward()
        with pytest.raises(RuntimeError, match="synchronizing"):
            objective.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_default_resumes_exactly_when_deterministic(project):
    settings = {
        "replay__strategy": "auto",
        "trainer__precision": "bf16-mixed",
        "trainer__deterministic": True,
    }
    try:
        assert project.fit("whole", **settings)["precision"] == "bf16"
        project.fit("cut", trainer__max_steps=9, **settings)
        project.fit("cut", **settings)
    finally:
        torch.use_deterministic_algorithms(False)
    project.assert_identical("whole", "cut")


def test_a_run_is_the_same_as_on_a_cpu(project):
    for accelerator in ("cpu", "cuda"):
        project.fit(accelerator, trainer__accelerator=accelerator)
    project.assert_alike("cpu", "cuda")
