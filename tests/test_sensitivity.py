from functools import partial

import pytest
import tiny
import torch
from references import nats_alone
from transformers import AutoModelForCausalLM

from cpt.lm.model import LanguageModel
from cpt.lm.pretrained import Pretrained
from cpt.replay.looks import Looker
from cpt.replay.sensitivity import adam_root, in_one_pass, one_pass_suits


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("architecture", [name for name in tiny.ARCHITECTURES if name != "bert"])
def test_scores_equal_a_loop_over_the_rows(model_folder, architecture, optimizer):
    lm = LanguageModel(Pretrained(str(model_folder(architecture))).load())
    reference = AutoModelForCausalLM.from_pretrained(model_folder(architecture), attn_implementation="eager")
    adam = torch.optim.AdamW(lm.parameters(), lr=0.0, betas=(0.9, 0.95), eps=1e-3)
    for seed in range(3):
        lm.scorer()(tiny.packed_rows([[12], [12]], 12, seed + 1)[0]).objective.backward()
        adam.step()
        adam.zero_grad()
    rows, pieces = tiny.packed_rows([[5, 7], [12], [2, 6], [12], [3, 3, 3]], 12)

    looker = Looker(lm, 3, adam if optimizer == "adam" else None)
    found = looker.look(rows, ["sensitivity", "accuracy", "confidence"])
    assert one_pass_suits(lm.eval()) == lm.packs
    assert all(parameter.grad is None for parameter in lm.parameters())
    for row in range(len(rows)):
        own = [(inputs, targets) for number, inputs, targets in pieces if number == row]
        targets = torch.cat([targets for _, targets in own])
        loss = sum(nats_alone(reference, *piece) for piece in own) / len(targets)
        expected = 0.0
        for gradient, parameter in zip(
            torch.autograd.grad(loss, reference.parameters()), lm.parameters(), strict=True
        ):
            second_moment = adam.state[parameter]["exp_avg_sq"] / (1 - 0.95**3)
            expected += (
                gradient.square() / (second_moment.sqrt() + 1e-3 if optimizer == "adam" else 1)
            ).sum()
        predicted = torch.cat([reference(inputs[None]).logits[0] for inputs, _ in own]).softmax(-1).detach()
        assert found["sensitivity"][row] == pytest.approx(expected.item(), rel=2e-4)
        assert found["confidence"][row] == pytest.approx(
            predicted.gather(1, targets[:, None]).mean().item(), 1e-4
        )
        assert found["accuracy"][row] == pytest.approx(
            (predicted.argmax(-1) == targets).float().mean().item()
        )
    assert looker.look(rows, ["confidence"])["confidence"] == pytest.approx(found["confidence"])


def test_one_backward_pass_serves_all_rows(model_folder):
    lm, passes = LanguageModel(Pretrained(str(model_folder("gpt2"))).load()), []
    lm.model.transformer.h[0].mlp.register_full_backward_hook(lambda *_: passes.append(1))
    rows, _ = tiny.packed_rows([[8]] * 6, 8)
    values, _ = in_one_pass(lm, rows, partial(adam_root, torch.optim.AdamW(lm.parameters())))
    assert len(passes) == 1 and len(values.unique()) == 6


def test_a_layer_that_is_used_twice_falls_back_to_the_loop(model_folder):
    model = Pretrained(str(model_folder("llama"))).load()
    model.model.layers[1].mlp = model.model.layers[0].mlp
    assert not one_pass_suits(LanguageModel(model))


@pytest.mark.parametrize("fused", [True, False])
def test_features_are_mean_last_hidden_states(model_folder, fused):
    lm = LanguageModel(Pretrained(str(model_folder("llama"))).load(), fused_head=fused)
    rows, pieces = tiny.packed_rows([[4, 3], [8]], 8)
    states = [lm.model.model(inputs[None]).last_hidden_state[0].detach() for _, inputs, _ in pieces]
    expected = torch.stack([torch.cat(states[:2]).mean(0), states[2].mean(0)])
    torch.testing.assert_close(torch.from_numpy(Looker(lm, 1, None).features(rows)), expected)
