"""All that the module does around its steps: opening the run, loading the model, restoring and scoring."""

import warnings
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh

from cpt import ranks
from cpt.bars import progress_bar, say
from cpt.callbacks.base import Callback
from cpt.callbacks.checkpoint import Checkpoint
from cpt.callbacks.evaluation import Evaluation
from cpt.data.module import Domains, domains_of
from cpt.data.plan import Batch
from cpt.data.rows import Rows
from cpt.errors import UserError, import_extra
from cpt.lm.memory import micro_batch_tokens
from cpt.lm.model import LanguageModel
from cpt.lm.pretrained import Pretrained
from cpt.lm.products import prefer_onednn
from cpt.lm.scoring import score_windows
from cpt.lm.sharding import load_sharded
from cpt.metrics.text import Totals
from cpt.run import checkpoints
from cpt.run.folder import default_root
from cpt.run.opening import Run
from cpt.run.tally import Tally
from cpt.run.trainer_settings import check_trainer

PRECISION_PROBE_TOKENS = 512


class RunModule(LightningModule):
    lm: LanguageModel
    run: Run
    peak_lr: float

    def __init__(self, pretrained: Pretrained, activation_checkpointing: bool, fused_head: bool) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.activation_checkpointing, self.fused_head = activation_checkpointing, fused_head
        self.given_root: Path | None = None
        self._opened = False

    @property
    def tally(self) -> Tally:
        return self.run.tally

    @property
    def at_domain_end(self) -> bool:
        return self.tally.steps > 0 and self.tally.position.step == 0

    @property
    def callbacks(self) -> list[Any]:
        return callbacks_of(self.trainer)

    @property
    def shows_progress(self) -> bool:
        return self.trainer.progress_bar_callback is not None

    def result_settings(self) -> dict[str, Any]:
        lora = self.pretrained.lora
        settings = {"dropout": self.pretrained.dropout, "from_scratch": self.pretrained.from_scratch}
        rank, alpha, targets = (None, None, ()) if lora is None else astuple(lora)
        adapters = {"lora_rank": rank, "lora_alpha": alpha, "lora_targets": list(targets)}
        return {f"model.{key}": value for key, value in (settings | adapters).items()}

    def attune(self, callbacks: list[Any], data: Domains) -> None:
        """Tells the model, the data and the callbacks what they need of each other."""
        self.pretrained.seed = data.seed
        if self.pretrained.lora is not None:
            import_extra("peft", "lora", "`model.lora_rank`")
        for callback in callbacks:
            if isinstance(callback, Callback):
                callback.on_settings(self, data)

    def all_settings(self, callbacks: list[Any], data: Domains, precision: str) -> dict[str, Any]:
        self.attune(callbacks, data)
        settings = {"replay.strategy": "none", **data.result_settings(), **self.result_settings()}
        for callback in callbacks:
            settings |= callback.result_settings() if isinstance(callback, Callback) else {}
        return settings | {"trainer.precision": precision}

    def default_root(self, callbacks: list[Any], data: Domains, precision: str) -> Path:
        settings = self.all_settings(callbacks, data, precision)
        start = [callback.start_from for callback in callbacks if isinstance(callback, Checkpoint)]
        inputs = (
            self.pretrained.name,
            data.domains,
            data.watch,
            sorted(settings.items()),
            [*filter(None, start)],
        )
        return default_root(self.pretrained.name, data.names, inputs)

    def root(self, trainer: Trainer, data: Domains) -> Path:
        """Lightning's default is the current folder, which is no place for a run."""
        root = Path(trainer.default_root_dir)
        if self.given_root is None and root == Path.cwd():
            return self.default_root(callbacks_of(trainer), data, str(trainer.precision))
        return self.given_root or root

    def open_run(self, trainer: Trainer, data: Domains, start_from: Path | None = None) -> Run:
        """Checks the settings, the folder and the data. `setup` calls it, unless it has been called."""
        check_trainer(trainer)
        callbacks = callbacks_of(trainer)
        start_from = next((each.start_from for each in callbacks if isinstance(each, Checkpoint)), start_from)
        settings = self.all_settings(callbacks, data, str(trainer.precision))
        show = trainer.progress_bar_callback is not None
        self.run = Run(self.root(trainer, data), settings, self.pretrained, data, start_from, show)
        self._opened = True
        return self.run

    def setup(self, stage: str) -> None:
        trainer, data = self.trainer, domains_of(self.trainer)
        # Lightning's own use of torch, which users can do nothing about.
        warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
        warnings.filterwarnings("ignore", ".*not supported by the model summary")
        if trainer.strategy.root_device.type == "cpu":
            prefer_onednn()
        trainer.limit_val_batches = 0 if stage == "fit" else 1.0  # in `fit`, Evaluation does the scoring
        if stage != "fit":
            check_trainer(trainer)
            self.attune(self.callbacks, data)
            with ranks.together():
                data.prepare(self.pretrained, self.shows_progress)
        else:
            if self._opened and ranks.count() > 1:  # the other ranks have yet to open it, and it takes all
                self.run.folder.unlock()
            if not self._opened or ranks.count() > 1:
                self.open_run(trainer, data)
            self._opened = False
            self.run.require_a_way_on()
        for note in data.corpus.notes:
            say(note)
        if stage == "fit" or not hasattr(self, "lm"):
            earlier = self.run.saved.get("cpt", {}).get("precision") if stage == "fit" else None
            self.lm = self._load(self.pretrained)
            if self.activation_checkpointing:
                self.lm.checkpoint_activations()
            self.lm.choose_precision(str(trainer.precision), _precision_probe(data), earlier)
        # The ranks divide a step by this size, so it must be the same even where their devices aren't.
        tokens = ranks.on_first(lambda: micro_batch_tokens(self.lm, data.row_length))
        self.micro_batch_rows = data.micro_batch_size or max(1, tokens // data.row_length)
        self.scoring_tokens = self.micro_batch_rows * data.row_length if data.micro_batch_size else tokens
        if isinstance(trainer.strategy, DDPStrategy) and self.lm.has_unused_weights():
            trainer.strategy._ddp_kwargs["find_unused_parameters"] = True

    def configure_callbacks(self) -> list[Any]:
        return [_Unlock()]

    def configure_model(self) -> None:
        """`ModelParallelStrategy` requires this hook, but runs it on the meta device. `setup` shards."""

    def load_lm(self, name: Path | str | None) -> LanguageModel:
        """The base model, or one that was trained from it, in this run's precision."""
        lm = self._load(
            replace(self.pretrained, lora=None) if name is None else self.pretrained.sibling(str(name))
        )
        lm.use_precision(self.lm.precision)
        return lm

    def _load(self, pretrained: Pretrained) -> LanguageModel:
        device = self.trainer.strategy.root_device
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            # All the ranks: the strategy's own mesh gives data parallelism only across nodes by default.
            model = load_sharded(pretrained, init_device_mesh(device.type, (ranks.count(),)), device)
        else:
            with ranks.together():
                model = pretrained.load().to(device)
        return LanguageModel(model, self.fused_head)

    def on_fit_start(self) -> None:
        run, trainer, data = self.run, self.trainer, domains_of(self.trainer)
        if run.checkpoint is not None:
            self._restore(run.checkpoint, run.saved)
            run.saved = {}
        run.begin()
        self.first_step = self.tally.steps
        devices = f"{ranks.count()} x {self.device.type}" + ", sharded" * self.lm.sharded
        say(f"{self.pretrained.name} on {devices}: {self.lm.describe()}; learning rate {self.peak_lr:g}.")
        start = "" if run.checkpoint is None else f" from {run.checkpoint}"
        say(f"{len(data.plan):,} steps to go{start}, in {run.folder.root}")
        if not len(data.plan):
            trainer.limit_train_batches = 0
        for callback in self._own_callbacks():
            callback.on_run_ready(trainer, self)
        if self.at_domain_end:
            self._end_domain()

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        for callback in self._own_callbacks():
            callback.on_step_settled(self.trainer, self, batch)
        if batch.ends_stage:
            self._end_domain()

    def on_train_epoch_end(self) -> None:
        self.trainer.should_stop = True  # the stream is the whole run

    def validation_step(self, name: str, batch_idx: int) -> dict[str, Any]:
        text = domains_of(self.trainer).corpus.eval_sets[name]
        with progress_bar(f"scoring {name}", text.target_count, "tok", self.shows_progress) as bar:
            scores = score_windows(self.lm, text, len(text.lengths), self.scoring_tokens, bar.update)
        totals = sum(scores.by_group().values(), Totals())
        self.log_dict({f"eval/{name}/{key}": value for key, value in totals.measures().items()}, batch_size=1)
        return {"scores": scores}

    def results(self) -> dict[str, Any]:
        tally = self.tally
        train = {"steps": tally.steps, "tokens": tally.tokens, "resumed_at": self.run.record.resumed_at}
        train |= {"skipped_steps": tally.skipped_steps, "domain_ends": tally.domain_ends, "lr": self.peak_lr}
        strategy = self.run.record.identity.settings["replay.strategy"]
        entries = {"train": train, "strategy": strategy, "conflict": tally.conflict()}
        for callback in self._own_callbacks():
            entries |= callback.results()
        return entries

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["cpt"] = {
            "format": checkpoints.FORMAT,
            "identity": asdict(self.run.record.identity),
            "tally": self.tally.state_dict(),
            "precision": self.lm.precision.name,
            "loss_scale": self.trainer.precision_plugin.state_dict(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        raise UserError("Lightning's `ckpt_path` can't continue a run. Use `cpt.Checkpoint(start_from=...)`.")

    def _restore(self, path: Path, saved: dict[str, Any]) -> None:
        trainer = self.trainer
        checkpoints.restore(path, self, trainer.optimizers[0])
        if saved["cpt"]["loss_scale"]:
            trainer.precision_plugin.load_state_dict(saved["cpt"]["loss_scale"])
        for callback in self.callbacks:
            # `max_time` limits one sitting, not the run.
            if (state := saved["callbacks"].get(callback.state_key)) and not isinstance(callback, Timer):
                callback.load_state_dict(state)
        # Lightning's count of steps drives the loggers and `max_steps`, and has no setter.
        loop = trainer.fit_loop.epoch_loop
        loop.manual_optimization.optim_step_progress.total.completed = self.tally.steps
        loop._batches_that_stepped = self.tally.steps

    def _end_domain(self) -> None:
        for callback in self._own_callbacks():
            callback.on_domain_end(self.trainer, self, self.run.finished[-1])

    def _own_callbacks(self) -> list[Any]:
        """The results are written last, since they gather from the rest and say that a domain is done."""
        own = [callback for callback in self.callbacks if isinstance(callback, Callback)]
        return sorted(own, key=lambda callback: isinstance(callback, Evaluation))


class _Unlock(Callback):
    """Frees the folder however the run ends, since a notebook's process lives on."""

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if hasattr(pl_module, "run"):
            cast(RunModule, pl_module).run.folder.unlock()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")


def callbacks_of(trainer: Trainer) -> list[Any]:
    return vars(trainer)["callbacks"]


def _precision_probe(data: Domains) -> Rows:
    """Rows from across the first training text at hand. Errors grow along a row, so they are long."""
    length = min(data.row_length, PRECISION_PROBE_TOKENS)
    count = PRECISION_PROBE_TOKENS // length
    for text in data.corpus.training.values():
        return text.rows(np.unique(np.arange(count) * len(text) // count))[:, :length]
    return next(iter(data.corpus.eval_sets.values())).rows(np.arange(1))
