"""The fused head, packing and precision, against each model's own forward pass."""

import math

import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from references import nats_alone
from transformers import AutoModelForCausalLM

from cpt.data.rows import Rows
from cpt.errors import UserError
from cpt.lm import cpu_flash
from cpt.lm.head import FusedHead, LogitMap, OwnHead, Targets
from cpt.lm.model import LanguageModel
from cpt.lm.precision import MIXED
from cpt.lm.pretrained import Pretrained

PACKING = [name for name in tiny.ARCHITECTURES if name not in ("bloom", "mamba", "roberta", "bert")]


def load(folder, **options):
    return LanguageModel(Pretrained(str(folder)).load(), **options)


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("architecture", [name for name in tiny.ARCHITECTURES if name != "bert"])
def test_packed_rows_give_each_document_its_own_loss_and_gradient(model_folder, architecture, fused):
    lm, reference = load(model_folder(architecture), fused_head=fused), plain(model_folder(architecture))
    assert (lm.logit_map is not None) == fused
    assert lm.packs == (architecture in PACKING)
    assert_equal_to_documents_alone(lm, reference)


@pytest.mark.parametrize("dropout", [0, 1e-12])  # with any, attention takes a mask
def test_attention_in_long_rows(tmp_path, monkeypatch, dropout):
    monkeypatch.setattr(cpu_flash, "LONGEST_GROUP", 6)
    folder = tiny.save_model("llama", tmp_path, attention_dropout=dropout)
    lm = LanguageModel(Pretrained(str(folder), dropout=True).load())
    assert lm.longest_own_attention == math.inf
    assert_equal_to_documents_alone(lm, plain(folder), training=True)


@pytest.mark.parametrize("architecture", ["llama", "llama-tied", "gpt2"])
def test_rows_taken_one_at_a_time_add_up_to_the_same_gradient(model_folder, architecture):
    lm, reference = load(model_folder(architecture)), plain(model_folder(architecture))
    rows, pieces = tiny.packed_rows([[5, 1, 10], [16], [2, 9]], 16)
    score = lm.eval().scorer()
    for number, row in enumerate(rows.split(1), 1):
        (score(row, more=number < len(rows)).objective / 4).backward()
    sum(nats_alone(reference, inputs, targets) / 4 for _, inputs, targets in pieces).backward()
    torch.testing.assert_close(gradients(lm.model), gradients(reference), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("longest_own", [math.inf, 8])  # as with a sliding window
def test_gradients_stay_true_when_the_keys_share_a_large_offset(model_folder, longest_own):
    lm, reference = load(model_folder("neox")), plain(model_folder("neox")).double()
    lm.longest_own_attention = longest_own
    for layer in (*lm.model.gpt_neox.layers, *reference.gpt_neox.layers):
        layer.attention.query_key_value.bias.data.view(4, 3, 8)[:, 1, 2:] = 4096
    rows, pieces = tiny.packed_rows([[20, 12], [32]], 32)
    lm.scorer()(rows).objective.backward()
    sum(nats_alone(reference, inputs, targets) for _, inputs, targets in pieces).backward()
    found, true = (model.get_input_embeddings().weight.grad for model in (lm.model, reference))
    assert (found - true).norm() < 1e-3 * true.norm()


@pytest.mark.parametrize("window", [9, 16])
def test_a_sliding_window_is_kept(tmp_path, window):
    changes = {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 1}
    folder = tiny.save_model("qwen2", tmp_path, **changes)
    lm = load(folder)
    assert lm.longest_own_attention in (0, window)
    assert_equal_to_documents_alone(lm, plain(folder))


def test_blocks_that_cannot_be_compiled_run_as_they_are(model_folder, capsys):
    lm = load(model_folder("llama"))
    lm.model.model.layers[0].mlp.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    assert_equal_to_documents_alone(lm, plain(model_folder("llama")), compiled_shape=(3, 16))
    assert capsys.readouterr().err.count("run uncompiled") == 1


def test_compiled_blocks_change_nothing_and_are_compiled_once(model_folder):
    lm, graphs = load(model_folder("llama")), torch._dynamo.utils.counters["stats"]
    lm.checkpoint_activations()
    before = graphs["unique_graphs"]
    lm.scorer((3, 16))(tiny.packed_rows([[8, 8], [16], [16]], 16)[0]).objective.backward()
    lm.zero_grad()
    assert_equal_to_documents_alone(lm, plain(model_folder("llama")), compiled_shape=(3, 16), training=True)
    assert graphs["unique_graphs"] == before + 1 and not lm.compiled.failed


def assert_equal_to_documents_alone(lm, reference, compiled_shape=None, training=False):
    rows, pieces = tiny.packed_rows([[5, 1, 10], [16], [2, 9]], 16)
    objective, judged = lm.train(training).scorer(compiled_shape)(rows)
    objective.backward()

    expected = torch.zeros(3)
    for row, inputs, targets in pieces:
        nats = nats_alone(reference, inputs, targets)
        nats.backward()
        expected[row] += nats.item()
    torch.testing.assert_close(judged.nats.sum(-1), expected)
    torch.testing.assert_close(objective, expected.sum())
    torch.testing.assert_close(gradients(lm.model), gradients(reference), rtol=1e-3, atol=1e-4)


def test_a_mixture_of_experts_gets_its_balancing_loss(model_folder):
    lm, reference = load(model_folder("mixtral")), plain(model_folder("mixtral"))
    tokens = torch.randint(0, 100, (3, 12), generator=torch.Generator().manual_seed(0))
    rows = Rows(tokens, F.pad(tokens[:, 1:], (0, 1), value=-1), torch.arange(12).expand(3, -1))
    objective, judged = lm.scorer()(rows)
    (objective / rows.target_count).backward()
    own = reference(tokens, labels=tokens, output_router_logits=True)
    own.loss.backward()
    assert own.aux_loss > 1
    torch.testing.assert_close(objective / rows.target_count, own.loss)
    torch.testing.assert_close(judged.nats.sum() / rows.target_count, own.loss - 0.5 * own.aux_loss)
    torch.testing.assert_close(gradients(lm.model), gradients(reference), rtol=1e-3, atol=1e-5)


def test_a_model_that_does_something_else_to_its_logits_keeps_its_own_head(model_folder):
    model = plain(model_folder("llama"))

    def bend(_module, _inputs, output):
        output.logits = output.logits.abs()

    model.register_forward_hook(bend)
    lm = LanguageModel(model)
    rows, [(_, inputs, targets)] = tiny.packed_rows([[8]], 8)
    assert lm.logit_map is None
    torch.testing.assert_close(lm.scorer()(rows).objective, nats_alone(model, inputs, targets))


def test_a_model_that_sees_ahead_is_refused(model_folder):
    with pytest.raises(UserError, match="isn't causal"):
        load(model_folder("bert"))


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 40), st.sampled_from([None, 2.0]))
def test_top_k_targets_with_a_tail(seed, k, chunk, cap):
    torch.manual_seed(seed)
    linear, hidden = torch.nn.Linear(6, 17), torch.randn(30, 6, requires_grad=True)
    logit_map = LogitMap(0.7, cap)
    top = torch.randn(30, 17).softmax(-1).topk(k)
    weights, real = torch.rand(30) * 4, top.indices[:10, 0]
    kinds = Targets.real(real, weights[:10]), Targets(top.indices, top.values, weights).part(slice(10, None))
    inputs = [hidden, linear.weight, linear.bias]
    head = FusedHead(linear, logit_map, torch.float32)
    head.chunk = chunk

    predicted = logit_map(linear(hidden)).softmax(-1)
    chosen = predicted.gather(1, top.indices)
    aims, found = (torch.cat([part, 1 - part.sum(1, keepdim=True)], 1) for part in (top.values, chosen))
    losses = torch.cat([-chosen[:10, 0].log(), F.kl_div(found.log(), aims, reduction="none").sum(1)[10:]])
    expected = weights @ losses
    expected_gradients = torch.autograd.grad(3 * expected, inputs)
    for total, judged in (head(hidden, *kinds), OwnHead()(logit_map(linear(hidden)), *kinds)):
        torch.testing.assert_close(total, expected)
        torch.testing.assert_close(
            torch.autograd.grad(3 * total, inputs), expected_gradients, rtol=1e-4, atol=1e-4
        )
        torch.testing.assert_close(judged.confidence, chosen[:, 0].detach())
        assert torch.equal(judged.correct, predicted.argmax(-1) == top.indices[:, 0])


@pytest.mark.parametrize("cap", [None, 9.0])
def test_a_sampled_tail_keeps_the_loss_and_its_gradient_is_right_on_average(monkeypatch, cap):
    monkeypatch.setattr("cpt.lm.vocabulary.FEWEST_SAMPLED", 20)
    torch.manual_seed(0)
    linear, hidden = torch.nn.Linear(6, 120), (3 * torch.randn(8, 6)).requires_grad_()
    head, inputs = FusedHead(linear, LogitMap(1, cap), torch.float32, True), [hidden, *linear.parameters()]
    weights, errors = torch.randn(8), []  # a stored prediction's tail can err on either side
    for tokens in torch.randint(0, 120, (400, 8)):
        expected = weights @ F.cross_entropy(LogitMap(1, cap)(linear(hidden)), tokens, reduction="none")
        found = head(hidden, Targets.real(tokens, weights))[0]
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
        errors.append(torch.autograd.grad(found - expected, inputs))
    for error in (torch.stack(each).flatten(1) for each in zip(*errors, strict=True)):
        assert error.norm(dim=1).mean() > 0.01
        assert error.mean(0).norm() < 0.15 * error.norm(dim=1).mean()


@given(st.integers(0, 999), st.floats(1, 300))
def test_logits_of_any_size_stay_in_range(seed, size):
    torch.manual_seed(seed)
    linear, hidden = torch.nn.Linear(6, 17), (size * torch.randn(8, 6)).requires_grad_()
    tokens, inputs = torch.randint(0, 17, (8,)), [hidden, linear.weight]
    found = FusedHead(linear, LogitMap(), torch.float32)(hidden, Targets.real(tokens))[0]
    expected = F.cross_entropy(linear(hidden), tokens, reduction="sum")
    both = [(loss, torch.autograd.grad(loss, inputs)) for loss in (found, expected)]
    torch.testing.assert_close(*both, rtol=1e-3, atol=1e-4 * size)


def test_a_bf16_head_stays_true_when_the_logits_share_a_large_offset():
    torch.manual_seed(0)
    linear, hidden = torch.nn.Linear(32, 500, bias=False), torch.randn(2000, 32) + 1
    linear.weight.data += 30
    tokens = torch.randint(0, 500, (2000,))
    expected = F.cross_entropy(linear(hidden).double(), tokens)
    assert abs(F.cross_entropy(linear(hidden).bfloat16().double(), tokens) - expected) > 0.1
    head = FusedHead(linear, LogitMap(), torch.bfloat16)
    head.chunk = 50  # enough chunks to move the sum to float32 more than once
    loss = head(hidden, Targets.real(tokens))[0] / 2000
    (found,), (true,) = torch.autograd.grad(loss, linear.weight), torch.autograd.grad(expected, linear.weight)
    assert loss.item() == pytest.approx(expected.item(), abs=1e-3)
    assert (found - true).norm() < 0.02 * true.norm()


def test_the_probe_takes_bf16_only_where_it_is_true(model_folder, monkeypatch):
    monkeypatch.setattr("cpt.lm.precision.has_fast_bf16", lambda device: True)
    rows, _ = tiny.packed_rows([[32], [32]], 32)
    lm = load(model_folder("neox"))
    lm.choose_precision("bf16-mixed", rows)
    assert lm.precision.name == "bf16"
    # Softmax ignores what all keys share, but bfloat16 rounds away what they don't.
    for layer in lm.model.gpt_neox.layers:
        layer.attention.query_key_value.bias.data.view(4, 3, 8)[:, 1, 2:] += 500
    lm.choose_precision("bf16-mixed", rows)
    assert lm.precision.name == "bf16 with float32 attention"
    assert lm.training and all(parameter.grad is None for parameter in lm.parameters())


@pytest.mark.parametrize("precision", MIXED["bf16-mixed"], ids=lambda precision: precision.name)
def test_activation_checkpointing_runs_layers_twice_and_changes_nothing(model_folder, precision):
    rows, found, calls = tiny.packed_rows([[5, 11], [16]], 16)[0], [], []
    for checkpointed in (False, True):
        lm = load(model_folder("llama"))
        lm.use_precision(precision)
        if checkpointed:
            lm.checkpoint_activations()
        lm.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_, c=checkpointed: calls.append(c))
        lm.scorer()(rows).objective.backward()
        found.append(gradients(lm))
    assert calls == [False, True, True]
    torch.testing.assert_close(*found, rtol=0, atol=0)
