"""The step, through the Python API, against a plain loop."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import Trainer, seed_everything
from lightning.pytorch.plugins import MixedPrecision
from references import documents_in, nats_alone
from transformers import AutoModelForCausalLM

import cpt
from cpt.optim.adamw import default_lr
from cpt.optim.schedule import Schedule
from cpt.optim.surgery import Combiner


class Recorder(cpt.Callback):
    def __init__(self):
        self.batches, self.gradients = [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append(
            torch.cat(
                [p.grad.flatten().cpu() for p in module.parameters() if p.grad is not None]
                or [torch.zeros(0)]
            )
        )

    def on_step_settled(self, trainer, module, batch):
        self.batches.append(batch)


def train(project, root, steps, trainer=(), **settings):
    seed_everything(0, verbose=False)
    domains = [{**d, "path": project.folder / d["path"]} for d in project.domains(*steps)]
    module, recorder = cpt.ContinualLM(project.config["model"]["name"], **settings), Recorder()
    Trainer(
        default_root_dir=project.folder / root,
        callbacks=[cpt.Replay("uniform", fraction=0.5), recorder],
        **{"max_epochs": 1, "devices": 1, "logger": False, "enable_checkpointing": False, **dict(trainer)},
    ).fit(module, cpt.Domains(domains, seq_len=16, batch_size=8, micro_batch_size=3))
    return module, recorder


def flat_gradient(model, rows, targets):
    loss = sum(nats_alone(model, *document) for document in documents_in(rows)) / targets
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())])


def project_off(gradient, other):
    return gradient - min(gradient @ other, 0) / (other @ other) * other


@pytest.mark.parametrize("combiner", Combiner.__args__)
def test_training_equals_a_plain_loop(project, combiner):
    module, recorder = train(
        project, "run", (10, 10), lr=0.01, clip_norm=1.3, warmup_steps=2, combiner=combiner
    )
    model = AutoModelForCausalLM.from_pretrained(project.config["model"]["name"])
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if (p.ndim > 1) == matrix], "weight_decay": 0.1 * matrix}
        for matrix in (1, 0)
    ]
    optimizer, clipped, conflicts = torch.optim.AdamW(groups, betas=(0.9, 0.95)), 0, 0
    shares = [0.5, *(1 - step / 9 for step in range(9))] * 2
    for batch, share in zip(recorder.batches, shares, strict=True):
        own, *others = (flat_gradient(model, rows, batch.target_count) for rows in batch.tasks.values())
        gradient = own + sum(others)
        if others and combiner != "sum":
            conflicts += bool(own @ others[0] < 0)
            gradient = project_off(own, others[0]) + (combiner == "pcgrad") * project_off(others[0], own)
        for parameter, part in zip(parameters, gradient.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = part.view_as(parameter).clone()
        clipped += bool(torch.nn.utils.clip_grad_norm_(parameters, 1.3) > 1.3)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * share
        optimizer.step()
    assert 0 < clipped < 20
    torch.testing.assert_close(module.lm.model.cpu().state_dict(), model.state_dict(), rtol=0, atol=2e-4)
    if combiner != "sum":
        assert conflicts > 0 and module.results()["conflict"]["code"]["share"] == conflicts / 10


@pytest.mark.parametrize("combiner", ["sum", "pcgrad"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_low_precision_gives_nearly_the_same_clipped_gradients(project, monkeypatch, precision, combiner):
    monkeypatch.setattr("cpt.lm.precision.has_fast_bf16", lambda device: True)
    settings = {"lr": 1e-3, "clip_norm": 0.5, "combiner": combiner}
    _, true = train(project, "true", (3, 3), **settings)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    module, found = train(
        project, "low", (3, 3), {"plugins": [MixedPrecision(precision, device)]}, **settings
    )
    assert module.lm.precision.body == (torch.bfloat16 if precision == "bf16-mixed" else torch.float16)
    for low, exact in zip(found.gradients, true.gradients, strict=True):
        assert low.norm() == pytest.approx(0.5, rel=1e-3)
        assert 0 < (low - exact).norm() < 0.1 * exact.norm()


def test_an_fp16_overflow_skips_the_step_and_lowers_the_scale(project):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plugin = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=2.0**26))
    module, _ = train(project, "run", (16,), {"plugins": [plugin]})
    assert 0 < module.tally.skipped_steps < 16
    assert plugin.scaler.get_scale() == 2.0 ** (26 - module.tally.skipped_steps)
    assert all(parameter.isfinite().all() for parameter in module.parameters())


@given(
    st.sampled_from(["linear", "cosine", "wsd"]),
    st.integers(1, 300),
    st.none() | st.integers(0, 400),
    st.sampled_from([0, 0.1]),
)
def test_the_rate_rises_to_its_peak_and_falls_without_touching_zero(shape, steps, warmup, final):
    shares = [Schedule(shape, warmup, final).share_of_peak(step, steps) for step in range(steps)]
    peak = shares.index(max(shares))
    assert shares[peak] == 1 and min(shares) > 0 and min(shares[peak:]) >= final
    assert shares[:peak] == sorted(shares[:peak]) and shares[peak:] == sorted(shares[peak:], reverse=True)


def test_the_shapes_of_decay():
    at = {
        shape: [Schedule(shape, 1, 0).share_of_peak(s, 100) for s in (25, 90)]
        for shape in ("linear", "cosine", "wsd")
    }
    torch.testing.assert_close(
        at, {"linear": [0.75, 0.1], "cosine": [0.85355, 0.02447], "wsd": [1.0, 0.5]}, atol=1e-5, rtol=0
    )


def test_the_default_rate_follows_the_weights_the_width_and_the_batch():
    def rate(width=100, size=0.02, tokens=2048):
        layer = torch.nn.Linear(width, 4 * width)
        torch.nn.init.constant_(layer.weight, size)
        return default_lr(layer, tokens)

    assert rate(width=400) == pytest.approx(rate() / 2, rel=0.05)
    assert rate(size=0.06) == pytest.approx(rate() * 3, rel=0.05)
    assert rate(tokens=2048 * 16) == pytest.approx(rate() * 2, rel=0.05)
