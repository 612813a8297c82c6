"""The LightningModule: one optimizer step. `cpt.lifecycle` has all that comes before and after."""

import math
import time
from contextlib import nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from cpt import ranks
from cpt.callbacks.replay import Replay
from cpt.data.module import domains_of
from cpt.data.plan import Batch, Stage
from cpt.data.rows import Rows
from cpt.errors import require
from cpt.keyed import make_key
from cpt.lifecycle import RunModule
from cpt.lm.lora import Lora
from cpt.lm.memory import even_size
from cpt.lm.model import Scorer
from cpt.lm.pretrained import Pretrained
from cpt.optim.adamw import default_lr, make_adamw
from cpt.optim.schedule import DECAYS, Schedule, Shape
from cpt.optim.shield import Shield
from cpt.optim.surgery import Combiner, agem, conflict, group_tasks, pcgrad
from cpt.optim.tasks import TaskGradients

MOST_SKIPS_IN_A_ROW = 20  # fp16's loss scale needs up to 16 to come down at the start


class ContinualLM(RunModule):
    shield: Shield | None

    def __init__(
        self,
        name: str,
        lr: float | None = None,
        combiner: Combiner = "sum",
        max_tasks: int = 4,
        schedule: Shape = "linear",
        warmup_steps: int | None = None,
        final_lr_share: float = 0.0,
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.95),
        clip_norm: float | None = 1.0,
        dropout: bool = False,
        activation_checkpointing: bool = False,
        fused_head: bool = True,
        compile: bool | None = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: list[str] | None = None,
        from_scratch: bool = False,
        revision: str | None = None,
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        """A Hugging Face causal language model, and how it is trained.

        Args:
            name: A model on the hub, or a folder.
            lr: The peak learning rate, which is reached again in each domain. By default it follows the
                size of the model's weights, its width and the batch.
            combiner: How the gradients of the current domain and the replayed ones become one update.
            max_tasks: The most gradients that `pcgrad` keeps apart. Further domains share them.
            schedule: How the rate decays within each domain; `wsd` holds it until the last fifth.
            warmup_steps: Steps to the peak in each domain. Default: a tenth of them, and 1,000 at most.
            final_lr_share: The share of the peak that the rate decays to.
            weight_decay: AdamW's, for the matrices.
            betas: AdamW's.
            clip_norm: The longest that a gradient may be; null turns clipping off.
            dropout: Keep the model's own dropout on.
            activation_checkpointing: Run each layer again in the backward pass, to save memory.
            fused_head: Compute the loss without keeping the logits, where that suits the model.
            compile: Compile the model's blocks. Default: in a domain that is long enough to repay it.
            lora_rank: Train only adapters of this rank. Exports have them merged in.
            lora_alpha: An adapter's output is scaled by this over the rank. Default: the rank.
            lora_targets: The last parts of the adapted layers' names. Default: all linear ones but the head.
            from_scratch: Take only the model's config and tokenizer, and begin with random weights.
            revision: A branch, tag or commit on the hub.
            trust_remote_code: Run the Python code that comes with the model.
            allow_pickle: Load weights that aren't safetensors.
        """
        lora = (
            None if lora_rank is None else Lora(lora_rank, lora_alpha or lora_rank, tuple(lora_targets or ()))
        )
        require(
            lora is not None or not (lora_alpha or lora_targets), "LoRA's settings need `model.lora_rank`."
        )
        require(
            lora is None or not from_scratch, "`model.lora_rank` needs trained weights, not `from_scratch`."
        )
        pretrained = Pretrained(
            str(name), revision, trust_remote_code, allow_pickle, dropout, lora, from_scratch
        )
        super().__init__(pretrained, activation_checkpointing, fused_head)
        for key, value in {
            "lr": lr,
            "clip_norm": clip_norm,
            "lora_rank": lora_rank,
            "lora_alpha": lora_alpha,
        }.items():
            require(value is None or 0 < value < math.inf, f"`model.{key}` must be above 0, not {value}.")
        for key, value in {"warmup_steps": warmup_steps or 0, "weight_decay": weight_decay}.items():
            require(0 <= value < math.inf, f"`model.{key}` must be at least 0, not {value}.")
        require(all(0 <= beta < 1 for beta in betas), "`model.betas` must be at least 0 and below 1.")
        require(0 <= final_lr_share <= 1, "`model.final_lr_share` must be from 0 to 1.")
        require(max_tasks >= 2, f"`model.max_tasks` must be at least 2, not {max_tasks}.")
        require(schedule in DECAYS, f"`model.schedule` is one of {', '.join(DECAYS)}, not {schedule!r}.")
        require(combiner in ("sum", "pcgrad", "agem"), f"`model.combiner` can't be {combiner!r}.")
        self.lr, self.combiner, self.max_tasks, self.clip_norm = lr, combiner, max_tasks, clip_norm
        self.schedule, self.warmup_steps, self.final_lr_share = schedule, warmup_steps, final_lr_share
        self.weight_decay, self.betas, self.compiles = weight_decay, list(betas), compile
        self.automatic_optimization = False

    def result_settings(self) -> dict[str, Any]:
        keys = "lr combiner max_tasks schedule warmup_steps final_lr_share weight_decay betas clip_norm"
        return {f"model.{key}": getattr(self, key) for key in keys.split()} | super().result_settings()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        model, data = self.lm.model, domains_of(self.trainer)
        self.peak_lr = self.lr or default_lr(
            model, data.batch_size * data.row_length, self.pretrained.from_scratch
        )
        uses = next((each.ingredients for each in self.callbacks if isinstance(each, Replay)), None)
        self.shield = Shield(model) if uses is not None and uses.shield else None
        betas, coupled = (self.betas[0], self.betas[1]), uses is not None and uses.coupled_head
        # Plain Adam would scale up the sampling's noise in every rare token's row, and so learn otherwise.
        self._may_sample = coupled and self.trainer.precision != "32-true"
        optimizer = make_adamw(model, self.peak_lr, betas, self.weight_decay, coupled, self.shield)
        self._trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return optimizer

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        stage = batch.stage
        # Lightning's autocast would reach the backward pass, and the layers that the probe keeps in float32.
        with torch.autocast(self.device.type, enabled=False):
            score = self.lm.scorer(self._compiled_shape(stage), self._may_sample)
            if batch_idx == 0:
                self._settle_buckets(score)
            if self.pretrained.dropout:
                torch.manual_seed(make_key(stage.seed, "dropout", self.tally.steps, ranks.rank()))
            tasks = self._tasks(batch)
            conflicts: dict[str, float] = {}
            if len(tasks) == 1:
                nats = self._backward(tasks[0], score, batch.target_count, reduce=True)
            else:
                nats, conflicts = self._backward_with_surgery(tasks, score, batch)
            schedule = Schedule(self.schedule, self.warmup_steps, self.final_lr_share)
            lr = self.peak_lr * batch.pace * schedule.share_of_peak(batch.step, stage.steps)
            norm = self._gradient_norm()
            nats = ranks.total(nats)  # the step's first wait for the device
            length, stepped = self._update(lr, norm, finite_loss=bool(nats.isfinite().all()))

        self.tally.count_step(batch.position_after, batch.target_count, skipped=not stepped)
        if conflicts and stepped:
            self.tally.count_conflict(stage.name, conflicts)
        require(
            self.tally.skipped_in_a_row < MOST_SKIPS_IN_A_ROW,
            f"The loss or its gradient wasn't finite for {MOST_SKIPS_IN_A_ROW} steps in a row, up to step "
            f"{self.tally.steps}. None of them reached the weights. Try a lower `model.lr`.",
        )
        return self._report(batch, nats, {"lr": lr, "gradient_norm": length}, conflicts)

    def _compiled_shape(self, stage: Stage) -> tuple[int, int] | None:
        tokens = stage.steps * stage.batch_size * stage.text.seq_len // ranks.count()
        wanted = self.lm.compiled.repays(tokens) if self.compiles is None else self.compiles
        return (even_size(stage.batch_size, self.micro_batch_rows), stage.text.seq_len) if wanted else None

    def _tasks(self, batch: Batch) -> list[Rows]:
        names = [name for name, rows in batch.tasks.items() if len(rows)]
        combiner = self.combiner if batch.stage.name in names else "sum"  # a tiny batch can be all replay
        groups = group_tasks(names, combiner, self.max_tasks, batch.step)
        return [Rows.join([batch.tasks[name] for name in group]) for group in groups]

    def _backward(self, rows: Rows, score: Scorer, step_targets: int, reduce: bool) -> Tensor:
        """Adds this rank's share of the rows to the gradient, and gives each of those rows' summed loss."""
        nats = torch.zeros(len(rows), device=self.device)
        size = even_size(len(rows), self.micro_batch_rows)
        micro_batches = ranks.in_turn(
            [slice(first, first + size) for first in range(0, len(rows), size)], None
        )
        for turn, span in enumerate(micro_batches, 1):
            more = turn < len(micro_batches)
            with self._reduction(reduce and not more):
                objective, judged = score(Rows.blank() if span is None else rows[span], more)
                # The ranks' gradients are averaged, and the loss is a mean over all the step's targets.
                self.manual_backward(objective * (ranks.count() / step_targets))
            if span is not None:
                nats[span] = judged.nats.sum(-1)
        return nats

    def _backward_with_surgery(
        self, tasks: list[Rows], score: Scorer, batch: Batch
    ) -> tuple[Tensor, dict[str, float]]:
        gradients, nats = TaskGradients(self._trained), []
        for rows in tasks:
            nats.append(self._backward(rows, score, batch.target_count, reduce=False))
            gradients.take()
        gram = gradients.gram()
        rng = np.random.default_rng(make_key(batch.stage.seed, "surgery", batch.stage.index, batch.step))
        with np.errstate(all="ignore"):  # a gradient that isn't finite is caught with the update
            gradients.give_back(pcgrad(gram, rng) if self.combiner == "pcgrad" else agem(gram))
            return torch.cat(nats), conflict(gram)

    def _gradient_norm(self) -> Tensor:
        if (scaler := getattr(self.trainer.precision_plugin, "scaler", None)) is not None:
            scaler.unscale_(self.trainer.optimizers[0])
        gradients = [parameter.grad for parameter in self._trained if parameter.grad is not None]
        return torch.nn.utils.get_total_norm(gradients)

    def _update(self, lr: float, norm: Tensor, finite_loss: bool) -> tuple[float, bool]:
        optimizer, length = self.trainer.optimizers[0], float(ranks.whole(norm))
        sound = finite_loss and math.isfinite(length)
        if not sound:
            optimizer.zero_grad()  # the step then changes nothing, but Lightning and the scaler count it
        elif self.clip_norm is not None and length > self.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(self._trained, self.clip_norm, norm)
        for group in optimizer.param_groups:
            group["lr"] = lr
        cast(Any, self.optimizers()).step()
        optimizer.zero_grad()
        return length, sound

    def _reduction(self, wanted: bool) -> Any:
        wrapper = self.trainer.strategy.model
        return (
            wrapper.no_sync()
            if isinstance(wrapper, DistributedDataParallel) and not wanted
            else nullcontext()
        )

    def _settle_buckets(self, score: Scorer) -> None:
        """DDP regroups its sums after its first pass, which changes their rounding. Get that over with."""
        if isinstance(self.trainer.strategy.model, DistributedDataParallel):
            self._backward(Rows.blank(), score, 1, reduce=True)
            self.trainer.optimizers[0].zero_grad()

    def _report(
        self, batch: Batch, nats: Tensor, values: dict[str, float], conflicts: dict[str, float]
    ) -> dict[str, Any]:
        own = batch.tasks[batch.stage.name]
        parts = {"loss": (nats[: len(own)], own.target_count)}
        parts["replay_loss"] = nats[len(own) :], batch.target_count - own.target_count
        losses = {key: part.sum() / count for key, (part, count) in parts.items() if count}
        values = {**values, "domain": batch.stage.index, "tokens": self.tally.tokens}
        logged = {f"train/{key}": float(value) for key, value in (losses | values).items()}
        self.log_dict(logged | {f"conflict/{key}": value for key, value in conflicts.items()}, batch_size=1)
        return {"loss": next(iter(losses.values())), "finished_at": time.perf_counter()}
