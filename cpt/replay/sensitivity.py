"""MPE sensitivity: how far a row's own loss would move if the row were left out of training.

It is `g' P g`, where g is the gradient of the row's mean loss, and P is 1 for SGD and the preconditioner
for Adam (Nickl et al., 2024). Each layer's inputs and output gradients are enough to give its part of that
for every row, so one backward pass serves a whole batch.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.pytorch_utils import Conv1D

from cpt import ranks
from cpt.data.rows import Rows
from cpt.lm.gradients import LOSS_SCALE, map_gradient
from cpt.lm.head import FusedHead, Judged, Targets, places_of
from cpt.lm.isolation import probe_rows
from cpt.lm.model import LanguageModel
from cpt.lm.precision import FLOAT32

Root = Callable[[Tensor], Tensor | None]  # the square root of a parameter's P; None where P is 1
BLOCK = 2**20  # entries of rows' gradients made at once, so that they stay in a CPU's cache


def sgd_root(_parameter: Tensor) -> None:
    return None


def adam_root(optimizer: torch.optim.Optimizer, parameter: Tensor) -> Tensor | None:
    state, settings = optimizer.state.get(parameter), optimizer.defaults
    if not state:
        return None
    second_moment = state["exp_avg_sq"] / (1 - settings["betas"][1] ** float(state["step"]))
    return second_moment.sqrt_().add_(settings["eps"]).rsqrt_()


def row_by_row(lm: LanguageModel, rows: Rows, root: Root) -> tuple[Tensor, Judged]:
    """A backward pass for each row, for any model. With a sharded one, every rank must give the same rows."""
    lm.rest()
    parameters, score = [p for p in lm.parameters() if p.requires_grad], lm.scorer()
    values, parts = [], []

    def term(number: int, gradient: Tensor) -> Tensor:
        scale = root(parameters[number])
        return _squared(gradient[None], None if scale is None else ranks.local(scale))

    for row in rows.split(1):
        scored = score(row)
        values.append(sum(map_gradient(scored.objective / max(1, row.target_count), parameters, term)))
        parts.append(scored.judged)
    sums = torch.cat(values)  # type: ignore[arg-type]
    return ranks.total(sums).to(sums.device) if lm.sharded else sums, Judged.join(parts)


def in_one_pass(lm: LanguageModel, rows: Rows, root: Root) -> tuple[Tensor, Judged]:
    lm.rest()
    return _OnePass(lm, rows.to(lm.model.device), root).run()


def one_pass_suits(lm: LanguageModel) -> bool:
    """Not where a layer's weights are used outside it or twice, or where a row is run in pieces."""
    if not lm.packs or lm.logit_map is None:
        return False
    row = probe_rows(lm.model)
    rows, precision = Rows.join([row, Rows(row.targets, row.inputs, row.positions)]), lm.precision
    lm.use_precision(FLOAT32)
    try:
        return torch.allclose(
            in_one_pass(lm, rows, sgd_root)[0], row_by_row(lm, rows, sgd_root)[0], rtol=2e-3
        )
    except (RuntimeError, ValueError, IndexError):
        return False
    finally:
        lm.use_precision(precision)


class _OnePass:
    def __init__(self, lm: LanguageModel, rows: Rows, root: Root) -> None:
        self.lm, self.rows, self.root = lm, rows, root
        self.sums = torch.zeros(len(rows), device=rows.inputs.device)
        # Noted now, because a sharded model shows other tensors while it runs.
        self.owned = {module: dict(module.named_parameters(recurse=False)) for module in lm.modules()}
        self.embedding, self.linear = lm.model.get_input_embeddings(), lm.model.get_output_embeddings()
        self.tied = self.embedding.weight is self.linear.weight
        self.head_at_inputs: list[Tensor] = []  # each row's gradient for the head's rows of its input tokens
        self.first_outputs: list[Tensor] = []

    def run(self) -> tuple[Tensor, Judged]:
        with ExitStack() as hooks, torch.enable_grad():
            for module, parameters in self.owned.items():
                if parameters and module is not self.linear:
                    hooks.enter_context(module.register_forward_hook(self._watch, with_kwargs=True))
            states, places, _ = self.lm.states(self.rows)
        with torch.no_grad():
            back, judged = self._through_head(
                states.float(), Targets.real(self.rows.targets.flatten()[places])
            )
        # Asking only for the embeddings' outputs spares autograd the weights' gradients.
        torch.autograd.grad(states, self.first_outputs, back.to(states.dtype), allow_unused=True)
        counts = self.rows.target_counts.clamp(min=1)
        return self.sums / (counts * LOSS_SCALE).square(), judged.spread(places, self.rows.inputs.shape)

    def _scale(self, module: nn.Module, name: str) -> Tensor | None:
        scale = self.root(self.owned[module][name])
        return None if scale is None else ranks.whole(scale)

    def _through_head(self, states: Tensor, targets: Targets) -> tuple[Tensor, Judged]:
        head = self.lm.head()
        assert isinstance(head, FusedHead)
        scales = {name: self._scale(self.linear, name) for name in self.owned[self.linear]}
        scale = None if scales["weight"] is None else scales["weight"].to(head.weight.dtype)
        back, parts = torch.empty_like(states), []
        chunks = head.chunks(states, targets, errors=True, lengths=self.rows.target_counts.tolist())
        for row, (span, judged, errors) in enumerate(chunks):
            assert errors is not None
            parts.append(judged)
            back[span] = errors.hidden * LOSS_SCALE
            outputs = errors.shares.mul_((errors.tail * LOSS_SCALE).to(errors.shares.dtype))
            outputs[places_of(targets.tokens[span])] = (errors.chosen * LOSS_SCALE).to(outputs.dtype)
            self.sums[row] += _product_squared(outputs[None], states[None, span], scale)[0]
            if "bias" in scales:
                self.sums[row] += _squared(outputs.sum(0, dtype=torch.float32)[None], scales["bias"])[0]
            if self.tied:
                self.head_at_inputs.append(outputs[:, self.rows.inputs[row]].T.float() @ states[span])
        return back, Judged.join(parts)

    def _watch(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if not isinstance(output, Tensor):
            # One output may be made from another, as a router's are. Aliases get only outside gradients.
            output = tree_map_only(Tensor, lambda tensor: tensor.view_as(tensor), output)
        outputs = _differentiable(output)
        if isinstance(module, nn.Embedding):
            self.first_outputs += outputs
        if module is self.embedding or type(module) is nn.Embedding:
            output.register_hook(partial(self._add_embedding, module, args[0]))
        elif type(module) in (nn.Linear, Conv1D):
            output.register_hook(partial(self._add_linear, module, args[0].detach()))
        else:
            inputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
            torch.autograd.graph.register_multi_grad_hook(outputs, partial(self._add_other, module, inputs))
        return output

    def _by_row(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(len(self.rows), -1, tensor.shape[-1])

    def _add_linear(self, module: nn.Module, inputs: Tensor, outputs: Tensor) -> None:
        outputs = self._by_row(outputs.float() if outputs.dtype == torch.float16 else outputs)
        inputs = self._by_row(inputs).to(outputs.dtype)
        sides = (inputs, outputs) if isinstance(module, Conv1D) else (outputs, inputs)
        self.sums += _product_squared(*sides, self._scale(module, "weight"))
        if "bias" in self.owned[module]:
            self.sums += _squared(outputs.sum(1, dtype=torch.float32), self._scale(module, "bias"))

    def _add_embedding(self, module: Any, tokens: Tensor, outputs: Tensor) -> None:
        tokens = tokens.reshape(len(self.rows), -1)
        outputs = self._by_row(outputs).float() * getattr(module, "embed_scale", 1.0)
        if module.padding_idx is not None:
            outputs = outputs * (tokens != module.padding_idx)[..., None]
        partners = (tokens[:, :, None] == tokens[:, None]).float() @ outputs
        if self.tied and module is self.embedding:
            partners += 2 * torch.stack(self.head_at_inputs)
        scale = self._scale(module, "weight")
        self.sums += (outputs * partners * (1 if scale is None else scale[tokens].square())).sum((1, 2))

    def _add_other(self, module: nn.Module, inputs: Any, gradients: Any) -> None:
        """Norms, experts and the like: the layer alone is run again on each row."""
        count, (names, parameters) = len(self.rows), zip(*module.named_parameters(recurse=False), strict=True)
        scales = [self._scale(module, name) for name in names]
        for row in range(count):

            def own(tensor: Tensor, row: int = row) -> Tensor:
                return tensor.chunk(count)[row] if tensor.ndim and len(tensor) % count == 0 else tensor

            args, kwargs = tree_map_only(Tensor, own, inputs)
            with torch.enable_grad(), self.lm.autocast():
                outputs = _differentiable(module.forward(*args, **kwargs))
            pairs = [
                (out, own(back)) for out, back in zip(outputs, gradients, strict=True) if back is not None
            ]
            found = torch.autograd.grad([out for out, _ in pairs], parameters, [back for _, back in pairs])
            self.sums[row] += sum(
                _squared(part[None], scale)[0] for part, scale in zip(found, scales, strict=True)
            )


def _differentiable(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]


def _squared(gradients: Tensor, scale: Tensor | None) -> Tensor:
    """`g' P g` for each of a batch of gradients."""
    scaled = gradients if scale is None else gradients * scale
    return torch.linalg.vector_norm(scaled.flatten(1), dim=1).float().square()


def _product_squared(left: Tensor, right: Tensor, scale: Tensor | None) -> Tensor:
    """`_squared` of each row's `left' right`, which is a linear layer's gradient."""
    right = right.to(left.dtype)
    (rows, length, tall), wide = left.shape, right.shape[-1]
    if scale is None and length * (tall + wide) < tall * wide:
        return ((left @ left.mT).float() * (right @ right.mT).float()).sum((1, 2))
    step = max(1, (BLOCK if left.is_cpu else 64 * BLOCK) // (rows * wide))
    sums = torch.zeros(rows, device=left.device)
    for first in range(0, tall, step):
        block = left[..., first : first + step].mT @ right
        if scale is not None:
            block *= scale[first : first + step].to(block.dtype)
        sums += block.square_().sum(-1).float().sum(-1)
    return sums
