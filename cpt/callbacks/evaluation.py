"""Fills R, follows the scores within each domain, and has the results written."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy

from cpt import ranks
from cpt.bars import progress_bar, say
from cpt.callbacks.base import Callback
from cpt.data.module import Domains, domains_of
from cpt.data.plan import Batch, Stage
from cpt.data.sources import BASE
from cpt.errors import require
from cpt.lm.model import LanguageModel
from cpt.lm.score_cache import cached_scores
from cpt.lm.scoring import WindowScores, score_windows
from cpt.lm.tasks import Tasks
from cpt.metrics.text import Totals
from cpt.replay.looks import FORWARD_COST
from cpt.report.measurements import Measurements
from cpt.report.results import build_results
from cpt.report.writing import Writer, set_earlier_aside

if TYPE_CHECKING:
    from cpt.lifecycle import RunModule
    from cpt.module import ContinualLM

PROBE_SHARE = 0.004  # of the first domain's tokens, which keeps LCA's eleven looks near 2% of its training
PROBE_RANGE = (1024, 16384)  # targets of each set
CURVE_SHARE = 0.025  # of the training, for the scores within a domain
MOST_POINTS = 200  # within a domain


class Evaluation(Callback):
    def __init__(
        self,
        every_steps: int | None = None,
        lca_steps: int = 10,
        tasks: list[str] | None = None,
        task_folder: str | None = None,
        task_limit: int | None = None,
        models: list[str] | None = None,
        report: bool = True,
        passages: int = 6,
        score_cache: str | None = None,
    ) -> None:
        """Scoring. Every set is scored whole before training and after each domain.

        Args:
            every_steps: How often a sample of the domains so far and of the watch sets is scored within a
                domain; 0 is never. By default it is as often as costs 2.5% of the training.
            lca_steps: LCA's beta: each domain's sample is scored after this many of its first steps.
            tasks: Tasks of lm-eval, as further columns of R.
            task_folder: A folder with your own tasks' YAML files.
            task_limit: The most examples of each task.
            models: For `validate`: the model after each domain, by whoever trained it. They fill R.
            report: Write `report.html`.
            passages: How many of the most forgotten passages to keep, for the report to quote.
            score_cache: A folder in which runs share the base model's scores.
        """
        require(
            task_limit is None or task_limit > 0,
            f"`evaluation.task_limit` must be above 0, not {task_limit}.",
        )
        for key, value in {"every_steps": every_steps, "lca_steps": lca_steps, "passages": passages}.items():
            require(value is None or value >= 0, f"`evaluation.{key}` must be at least 0, not {value}.")
        self.every_steps, self.lca_steps = every_steps, lca_steps
        self.tasks = Tasks(list(tasks), task_folder, task_limit) if tasks else None
        self.models, self.report, self.passages, self.score_cache = (
            models or [],
            report,
            passages,
            score_cache,
        )
        self.measured = Measurements()
        self.latest: dict[str, Any] = {}  # what `results.json` holds

    def result_settings(self) -> dict[str, Any]:
        tasks = {"tasks": self.tasks and self.tasks.names, "task_limit": self.tasks and self.tasks.limit}
        return {f"evaluation.{key}": value for key, value in {"lca_steps": self.lca_steps, **tasks}.items()}

    def on_settings(self, module: "RunModule", data: Domains) -> None:
        if self.tasks is not None:
            _ = self.tasks.manager
        require(
            len(self.models) <= len(data.domains),
            "`evaluation.models` has more models than there are domains.",
        )
        for name in self.models:
            require(
                module.pretrained.tokenizer.matches(module.pretrained.sibling(name).tokenizer),
                f"`evaluation.models`: {name} has another tokenizer, so its losses can't be compared.",
            )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, self._module, self._data = trainer, cast("ContinualLM", pl_module), domains_of(trainer)
        self.measured = Measurements()  # a script may validate and then fit with the same callback
        self._writer = Writer(self._module.pretrained, self._data, self.report, self.passages)
        require(stage != "fit" or not self.models, "`evaluation.models` is for `cpt validate`.")
        require(
            self.tasks is None or not isinstance(trainer.strategy, ModelParallelStrategy),
            "lm-eval can't run a sharded model. Give `evaluation.tasks` to `cpt validate` on the exports.",
        )

    def on_run_ready(self, trainer: Trainer, module: "ContinualLM") -> None:
        self.measured.keep_only({name: text.digest for name, text in self._data.corpus.eval_sets.items()})
        if module.tally.steps == 0:
            first = self._data.plan.stages[0]
            tokens = first.own_rows * self._data.row_length
            self.measured.probe_tokens = int(np.clip(PROBE_SHARE * tokens, *PROBE_RANGE))
            self._fill(BASE, module.lm)
        else:
            self._fill_earlier_stages()
        if not module.at_domain_end:
            self._write()

    def on_domain_end(self, trainer: Trainer, module: "ContinualLM", domain: str) -> None:
        self._fill(domain, module.lm)
        self._write(domain)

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
        if len(self._module.run.finished) < len(self._data.names):
            self._write(stopping=True)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: str,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._record(BASE, batch, outputs["scores"])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, folder = self._module, self._module.root(trainer, self._data) / "validate"
        self._score(BASE, module.lm)
        for domain, name in zip(self._data.names, self.models, strict=False):
            self._score(domain, module.load_lm(name))
        self.latest = self._results({"train": {"steps": 0, "tokens": 0, "resumed_at": []}})
        ranks.on_first(lambda: set_earlier_aside(folder, self.latest))
        self._writer.write(folder, self.latest, self.measured, last=True)

    def _fill_earlier_stages(self) -> None:
        """A domain or watch set that was added later gets its earlier cells from the exported models."""
        module, models = self._module, self._module.run.folder.models
        finished = module.run.finished
        for stage in [BASE, *(finished[:-1] if module.at_domain_end else finished)]:
            missing = self._missing(stage)
            if missing and (stage == BASE or ranks.on_first((models / stage).is_dir)):
                self._fill(stage, module.load_lm(None if stage == BASE else models / stage))
            elif missing:
                say(f"{models / stage} is gone, so R has no score there for {', '.join(missing)}.")
                self.measured.cells.setdefault(stage, {}).update({name: {} for name in missing})

    def _missing(self, stage: str) -> list[str]:
        return [
            name for name in self._data.corpus.eval_sets if name not in self.measured.cells.get(stage, {})
        ]

    def _fill(self, stage: str, lm: LanguageModel) -> None:
        scored = self._score(stage, lm)
        points = {
            name: each.totals(each.text.windows_holding(self.measured.probe_tokens))
            for name, each in scored.items()
        }
        step = [0, *self._module.tally.domain_ends][[BASE, *self._data.names].index(stage)]
        self._add_points(points, step)
        self._log({name: self.measured.total(stage, name) for name in scored}, "eval", step)

    def _score(self, stage: str, lm: LanguageModel) -> dict[str, WindowScores]:
        """Whatever the stage's row of R lacks."""
        module, sets, scored = self._module, self._data.corpus.eval_sets, {}
        missing, pretrained = self._missing(stage), module.pretrained
        total = sum(sets[name].target_count for name in missing)
        label = "scoring the base model" if stage == BASE else f"scoring after {stage}"
        with progress_bar(label, total, "tok", module.shows_progress and bool(missing)) as bar:
            for name in missing:
                text = sets[name]
                score = partial(score_windows, lm, text, len(text.lengths), module.scoring_tokens, bar.update)
                if stage == BASE and self.score_cache is not None and not pretrained.from_scratch:
                    model = pretrained.fingerprint, pretrained.config.to_json_string(), lm.describe()
                    score = partial(cached_scores, Path(self.score_cache), model, text, score)
                scored[name] = score()
                self._record(stage, name, scored[name])
        if self.tasks is not None and stage not in self.measured.tasks:
            say(f"{label.capitalize()} with lm-eval.")
            on_tasks = partial(self.tasks.score, lm, pretrained.tokenizer, module.micro_batch_rows)
            self.measured.tasks[stage] = ranks.on_first(on_tasks)
        return scored

    def _record(self, stage: str, name: str, scores: WindowScores) -> None:
        self.measured.record(stage, name, scores, watched=name not in self._data.names)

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

    def _write(self, just_finished: str | None = None, stopping: bool = False) -> None:
        run = self._module.run
        self.latest = self._results(self._module.results())
        if just_finished is not None:
            self._writer.write_card(run.folder.models / just_finished, self.latest)
        last = stopping or len(run.finished) == len(self._data.names)
        self._writer.write(run.folder.root, self.latest, self.measured, last)

    def state_dict(self) -> dict[str, Any]:
        return vars(self.measured)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.measured = Measurements(**state_dict)
