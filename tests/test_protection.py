"""The parts of `auto`, each against a plain version."""

import math
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from cpt.data.rows import Rows
from cpt.lm import sampling
from cpt.lm.activity import _eigenpairs, _mixer, spectra
from cpt.lm.model import LanguageModel
from cpt.lm.pretrained import Pretrained
from cpt.lm.scoring import with_predictions
from cpt.lm.vocabulary import draw_tokens, top_tokens
from cpt.optim import shield as shields
from cpt.optim.adamw import make_adamw
from cpt.protect.regulator import steer


def load(folder, **options):
    pretrained = Pretrained(str(folder))
    return LanguageModel(pretrained.load(), **options), pretrained.tokenizer


@given(st.integers(0, 999), st.integers(40, 9000), st.integers(1, 32))
def test_top_tokens_are_those_of_a_sort(seed, vocabulary, count):
    logits = torch.randn(3, vocabulary, generator=torch.Generator().manual_seed(seed))
    for laid_out in (logits, logits.T.contiguous().T):
        assert torch.equal(top_tokens(laid_out, count), logits.topk(count).indices)


def test_draws_follow_the_distribution():
    logits, tokens = torch.full((300,), -torch.inf), [0, 5, 127, 128, 200, 299]
    logits[tokens] = torch.tensor([0.0, 1, -1, 2, 0.5, -2])
    uniforms = torch.rand(20_000, 2, generator=torch.Generator().manual_seed(0))
    uniforms[:2] = torch.tensor([[0], [1 - 2**-24]])
    counts = Counter(draw_tokens(logits.repeat(20_000, 1), uniforms).tolist())
    expected = 20_000 * 2**logits / (2**logits).sum()
    assert set(counts) == set(tokens)
    assert sum((counts[t] - expected[t]) ** 2 / expected[t] for t in tokens) < 20.5  # once in a thousand


# RoBERTa counts positions otherwise with a cache, once it has drawn its padding token.
@pytest.mark.parametrize("architecture", [name for name in tiny.ARCHITECTURES if "bert" not in name])
def test_sampling_with_a_cache_sees_the_models_own_logits(model_folder, monkeypatch, architecture):
    (lm, tokenizer), seen = load(model_folder(architecture), fused_head=architecture != "llama"), []
    monkeypatch.setattr(sampling, "draw_tokens", lambda x, u: seen.append(x.clone()) or draw_tokens(x, u))
    rows = sampling.sample_rows(lm, tokenizer, 0, 3, 10)
    assert torch.equal(rows.inputs[:, 1:], rows.targets[:, :-1]) and rows.targets.unique().numel() > 10
    plain = AutoModelForCausalLM.from_pretrained(model_folder(architecture), attn_implementation="eager")
    expected = plain(rows.inputs.long()).logits.log_softmax(-1)
    in_nats = torch.stack(seen, 1) * math.log(2)
    torch.testing.assert_close(in_nats.log_softmax(-1), expected, rtol=0, atol=1e-4)


def test_long_rows_pack_pieces_and_a_chat_model_opens_turns(tmp_path, monkeypatch):
    folder = tiny.save_model("llama", tmp_path)
    (folder / "chat_template.jinja").write_text("<|endoftext|>U:{{ messages[0].content }}!")
    monkeypatch.setattr(sampling, "LONGEST_PIECE", 10)
    lm, tokenizer = load(folder)
    rows = sampling.sample_rows(lm, tokenizer, 0, 4, 19)
    assert rows.positions[0].tolist() == [*range(10), *range(9)]
    assert {tokenizer.decode(row[10:13]) for row in rows.inputs.tolist()} == {"<|endoftext|>U:"}
    assert len({tuple(row[:3]) for row in rows.inputs.tolist()}) == 4
    monkeypatch.setattr(sampling, "sampling_batch", lambda *_: 3)
    assert torch.equal(sampling.sample_rows(lm, tokenizer, 0, 4, 19).targets, rows.targets)


@pytest.mark.parametrize(("architecture", "fused"), [("gemma2", True), ("phi", True), ("bloom", False)])
def test_stored_predictions_pull_only_once_the_model_has_moved(model_folder, architecture, fused):
    lm, _ = load(model_folder(architecture), fused_head=fused)
    rows, pieces = tiny.packed_rows([[5, 11], [9]], 16)
    stored = with_predictions(lm, rows, 1)
    plain = AutoModelForCausalLM.from_pretrained(model_folder(architecture), attn_implementation="eager")
    top = plain(pieces[1][1][None]).logits[0].softmax(-1).topk(32)
    assert torch.equal(stored.likeliest[0, 5:].long(), top.indices)
    torch.testing.assert_close(stored.probabilities[0, 5:].float(), top.values, rtol=1e-3, atol=1e-6)

    def gradient(of):
        lm.zero_grad()
        lm.scorer()(of).objective.backward()
        return torch.cat([parameter.grad.flatten() for parameter in lm.parameters()])

    assert gradient(stored).norm() < 1e-3 * gradient(rows).norm()
    lm.model.get_output_embeddings().weight.data.mul_(2)
    assert gradient(stored).norm() > 1e-3 * gradient(rows).norm()
    mixed = gradient(Rows.join([stored.weighted(3.0), rows]))
    torch.testing.assert_close(mixed, 3 * gradient(stored) + gradient(rows), rtol=1e-3, atol=1e-4)


@given(st.integers(0, 999), st.floats(0, 1))
def test_a_prediction_leans_to_the_real_token(seed, share):
    torch.manual_seed(seed)
    top, targets = torch.randn(2, 5, 9).softmax(-1).topk(4), torch.randint(0, 9, (2, 5))
    found = Rows(targets, targets, targets, None, top.indices, top.values).leaning_to_targets(share)
    stored = torch.zeros(2, 5, 9).scatter(-1, top.indices, top.values)
    expected = stored.lerp(torch.nn.functional.one_hot(targets, 9).float(), share)
    torch.testing.assert_close(found.probabilities, expected.gather(-1, found.likeliest))
    assert ((found.likeliest == targets[..., None]).sum(-1) == 1).all()
    assert torch.equal(found.likeliest[..., :3], top.indices[..., :3])


def test_a_sketch_finds_the_leading_directions():
    torch.manual_seed(0)
    vectors, values = torch.linalg.qr(torch.randn(200, 200))[0], 1e4 / torch.arange(1, 201) ** 2.5
    mix = _mixer(200, 64, torch.device("cpu"))
    found_vectors, found_values = _eigenpairs(vectors * values @ vectors.T @ mix, mix)
    torch.testing.assert_close(found_values[:10], values[:10], rtol=0.1, atol=0)
    assert (found_vectors[:, :10] * vectors[:, :10]).sum(0).abs().min() > 0.97


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "llama-tied"])
def test_the_shaped_step_equals_dense_matrices_around_plain_adam(model_folder, architecture):
    (lm, _), (reference, _) = load(model_folder(architecture)), load(model_folder(architecture))
    protected, rows = (tiny.packed_rows([[32]] * 6, 32, seed)[0] for seed in (0, 1))
    shield = shields.Shield(lm.model)
    found = spectra(lm, protected, 4, 1000)
    tokens = torch.cat([protected.targets.flatten(), rows.inputs[0, :4].repeat(30)])
    shield.raise_against(found, 8, tokens)
    assert max(len(spectrum.layers) for spectrum in found) == (1 if architecture == "gpt2" else 3)
    optimizer = make_adamw(lm.model, 0.01, (0.9, 0.95), 0.1, coupled_head=True, shield=shield)

    def damping(values):
        values, vectors = torch.linalg.eigh((flat := values.flatten(0, 1).double()).T @ flat)
        return (vectors * (values[-9] / values.clamp(min=values[-9])).sqrt() @ vectors.T).float()

    model, seen, dense = reference.model, {}, {}
    head = model.get_output_embeddings()
    for layer in model.modules():
        if type(layer).__name__ in ("Linear", "Conv1D"):
            layer.register_forward_hook(
                lambda layer, inputs, output: seen.update({layer: (inputs[0], output)})
            )
    loss = torch.nn.functional.cross_entropy(model(protected.inputs).logits.mT, protected.targets)
    for layer, (inputs, output) in seen.items():
        (back,) = torch.autograd.grad(loss, output, retain_graph=True)
        sides = torch.eye(len(head.weight)) if layer is head else damping(back), damping(inputs.detach())
        dense[layer.weight] = sides[::-1] if type(layer).__name__ == "Conv1D" else sides

    def damp(parameter, matrix):
        return dense[parameter][0] @ matrix @ dense[parameter][1] if parameter in dense else matrix

    def rate_of(parameter, tuning=shield.tuning):
        if parameter not in dense:
            embedding = parameter is model.get_input_embeddings().weight
            return tuning.embedding_rate if embedding else tuning.other_rate
        left, right = (side.norm() / len(side) ** 0.5 for side in dense[parameter])
        return (tuning.head_rate if parameter is head.weight else tuning.shielded_rate) / (left * right)

    moments = dict.fromkeys(model.parameters(), (0, 0))
    for step in range(1, 4):
        lm.scorer()(rows).objective.backward()
        for parameter, twin in zip(model.parameters(), lm.parameters(), strict=True):
            gradient, (m, v) = damp(parameter, twin.grad), moments[parameter]
            moments[parameter] = m, v = 0.9 * m + 0.1 * gradient, 0.95 * v + 0.05 * gradient**2
            v = v.mean(0) if parameter is model.get_output_embeddings().weight else v
            move = m / (1 - 0.9**step) / ((v / (1 - 0.95**step)).sqrt() + 1e-8)
            move += 0.1 * (parameter.ndim > 1) * parameter.data
            if parameter is head.weight or parameter is model.get_input_embeddings().weight:
                for token, count in Counter(tokens.tolist()).items():
                    move[token] *= min(1, 3 * len(tokens) / tiny.VOCABULARY / count) ** 0.5
            parameter.data -= 0.01 * rate_of(parameter) * damp(parameter, move)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(lm.state_dict(), reference.state_dict(), rtol=0, atol=5e-4)


RISE = st.floats(-0.1, 1)


@given(RISE, RISE, st.floats(0.001, 0.2), st.sampled_from([None, 0.05]))
def test_steering_leans_on_what_has_risen(first, second, more, budget):
    shares = {"base": 0.5, "law": 0.25, "unmeasured": 0.25}
    before = steer(shares, {"base": first, "law": second}, budget, 1.6)
    after = steer(shares, {"base": first, "law": second + more}, budget, 1.6)
    assert sum(after.shares.values()) == pytest.approx(1)
    assert after.shares["law"] >= before.shares["law"] - 1e-9
    assert after.weight >= before.weight and after.pace <= before.pace
    assert (after.pace < 0.1) or budget is None or max(first, second + more) < budget
    assert np.isfinite([after.weight, after.pace]).all() and after.pace <= 1.6
    assert budget or (after.pace > 1) == (max(first, second + more) < 0.05)
