"""Fills R, follows the scores within each domain, and writes `results.json`."""

import math
from dataclasses import astuple
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from lightning import LightningModule, Trainer

from cpt import ranks
from cpt.bars import progress_bar, say
from cpt.callbacks.base import Callback
from cpt.data.module import domains_of
from cpt.data.plan import Batch, Stage
from cpt.disk import write_atomically
from cpt.errors import require
from cpt.lm.model import LanguageModel
from cpt.lm.scoring import WindowScores, score_windows
from cpt.metrics.text import Totals
from cpt.replay.looks import FORWARD_COST
from cpt.report.results import Measurements, build_results, to_json

if TYPE_CHECKING:
    from cpt.module import ContinualLM

PROBE_SHARE = 0.004  # of the first domain's tokens, which keeps LCA's eleven looks near 2% of its training
PROBE_RANGE = (1024, 16384)  # targets of each set
CURVE_SHARE = 0.025  # of the training, for the scores within a domain
MOST_POINTS = 200  # within a domain


class Evaluation(Callback):
    def __init__(self, every_steps: int | None = None, lca_steps: int = 10) -> None:
        """Scoring. Every set is scored whole before training and after each domain.

        Args:
            every_steps: How often a sample of the domains so far and of the watch sets is scored within a
                domain; 0 is never. By default it is as often as costs 2.5% of the training.
            lca_steps: LCA's beta: each domain's sample is scored after this many of its first steps.
        """
        for key, value in {"every_steps": every_steps, "lca_steps": lca_steps}.items():
            require(value is None or value >= 0, f"`evaluation.{key}` must be at least 0, not {value}.")
        self.every_steps, self.lca_steps = every_steps, lca_steps
        self.measured = Measurements()
        self.latest: dict[str, Any] = {}  # what `results.json` holds

    def result_settings(self) -> dict[str, Any]:
        return {"evaluation.lca_steps": self.lca_steps}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, self._module, self._data = trainer, cast("ContinualLM", pl_module), domains_of(trainer)
        self.measured = Measurements()  # a script may validate and then fit with the same callback

    def on_run_ready(self, trainer: Trainer, module: "ContinualLM") -> None:
        self.measured.keep_only({name: text.digest for name, text in self._data.corpus.eval_sets.items()})
        if module.tally.steps == 0:
            first = self._data.plan.stages[0]
            tokens = first.own_rows * self._data.row_length
            self.measured.probe_tokens = int(np.clip(PROBE_SHARE * tokens, *PROBE_RANGE))
            self._fill("base", module.lm)
        else:
            self._fill_earlier_stages()
        if not module.at_domain_end:
            self._write()

    def on_domain_end(self, trainer: Trainer, module: "ContinualLM", domain: str) -> None:
        self._fill(domain, module.lm)
        self._write()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        name = batch.stage.name
        if batch.step == 0:  # the last stage's scoring has just measured this
            self.measured.learning[name] = [self.measured.curve_end(name)]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        stage, steps = batch.stage, batch.step + 1
        if steps <= self.lca_steps and stage.name in self.measured.learning:
            self.measured.learning[stage.name].append(self._probe(stage.name).measures()["accuracy"])
        interval = self._interval(stage)
        if interval and steps % interval == 0 and not batch.ends_stage:
            self._add_points({name: self._probe(name) for name in self._followed(stage)})

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: str,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._record("base", batch, outputs["scores"])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        path = self._module.root(trainer, self._data) / "validate" / "results.json"
        self.latest = self._results({"train": {"steps": 0, "tokens": 0, "resumed_at": []}})

        def write() -> None:
            text = to_json(self.latest)
            if path.exists() and (earlier := path.read_text(encoding="utf-8")) != text:
                free = (path.with_suffix(f".{number}.json") for number in range(1, 2**31))
                write_atomically(next(name for name in free if not name.exists()), earlier)
            write_atomically(path, text)

        ranks.on_first(write)

    def _fill_earlier_stages(self) -> None:
        """A domain or watch set that was added later gets its earlier cells from the exported models."""
        module, models = self._module, self._module.run.folder.models
        finished = module.run.finished
        for stage in ["base", *(finished[:-1] if module.at_domain_end else finished)]:
            missing = self._missing(stage)
            if missing and (stage == "base" or ranks.on_first((models / stage).is_dir)):
                self._fill(stage, module.load_lm(None if stage == "base" else models / stage))
            elif missing:
                say(f"{models / stage} is gone, so R has no score there for {', '.join(missing)}.")
                self.measured.cells.setdefault(stage, {}).update({name: {} for name in missing})

    def _missing(self, stage: str) -> list[str]:
        return [
            name for name in self._data.corpus.eval_sets if name not in self.measured.cells.get(stage, {})
        ]

    def _fill(self, stage: str, lm: LanguageModel) -> None:
        sets, missing = self._data.corpus.eval_sets, self._missing(stage)
        total = sum(sets[name].target_count for name in missing)
        label = "scoring the base model" if stage == "base" else f"scoring after {stage}"
        points = {}
        with progress_bar(label, total, "tok", self._module.shows_progress and bool(missing)) as bar:
            for name in missing:
                windows = len(sets[name].lengths)
                scores = score_windows(lm, sets[name], windows, self._module.scoring_tokens, bar.update)
                self._record(stage, name, scores)
                points[name] = scores.totals(sets[name].windows_holding(self.measured.probe_tokens))
        step = [0, *self._module.tally.domain_ends][["base", *self._data.names].index(stage)]
        self._add_points(points, step)
        self._log({name: self.measured.total(stage, name) for name in missing}, "eval", step)

    def _record(self, stage: str, name: str, scores: WindowScores) -> None:
        groups = {group: list(astuple(totals)) for group, totals in scores.by_group().items()}
        self.measured.cells.setdefault(stage, {})[name] = groups

    def _followed(self, stage: Stage) -> list[str]:
        return [*self._data.names[: stage.index + 1], *(source.name for source in self._data.watch)]

    def _interval(self, stage: Stage) -> int:
        if self.every_steps is not None:
            return self.every_steps
        sets = [self._data.corpus.eval_sets[name] for name in self._followed(stage)]
        tokens = sum(text.lengths[: text.windows_holding(self.measured.probe_tokens)].sum() for text in sets)
        step_tokens = stage.batch_size * self._data.row_length
        return math.ceil(max(FORWARD_COST * tokens / (CURVE_SHARE * step_tokens), stage.steps / MOST_POINTS))

    def _probe(self, name: str) -> Totals:
        text, module = self._data.corpus.eval_sets[name], self._module
        windows = text.windows_holding(self.measured.probe_tokens)
        return score_windows(module.lm, text, windows, module.scoring_tokens).totals()

    def _add_points(self, totals: dict[str, Totals], step: int | None = None) -> None:
        step = self._module.tally.steps if step is None else step
        for name, total in totals.items():
            self.measured.add_point(name, step, total)
        self._log(totals, "sample", step)

    def _log(self, totals: dict[str, Totals], prefix: str, step: int) -> None:
        values = {
            f"{prefix}/{name}/{measure}": value
            for name, total in totals.items()
            for measure, value in total.measures().items()
            if math.isfinite(value)
        }
        self._trainer.callback_metrics.update({key: torch.tensor(value) for key, value in values.items()})
        for logger in self._trainer.loggers if values else ():
            logger.log_metrics(values, step)
            logger.save()

    def _results(self, entries: dict[str, Any]) -> dict[str, Any]:
        data, module = self._data, self._module
        tokens = {name: text.target_count for name, text in data.corpus.eval_sets.items()}
        about = {"model": module.pretrained.name, "precision": module.lm.precision.name}
        return build_results(self.measured, data.names, tokens, self.lca_steps, about | entries)

    def _write(self) -> None:
        self.latest = self._results(self._module.results())
        ranks.on_first(lambda: write_atomically(self._module.run.folder.results, to_json(self.latest)))

    def state_dict(self) -> dict[str, Any]:
        return vars(self.measured)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.measured = Measurements(**state_dict)
