"""Scores a model on tasks of lm-eval."""

import contextlib
import copy
import io
import logging
from functools import cached_property
from typing import Any

from cpt.errors import UserError, first_line, import_extra, require
from cpt.lm.model import LanguageModel
from cpt.lm.scoring import frozen
from cpt.lm.tokenizer import TextTokenizer


class Tasks:
    def __init__(self, names: list[str], folder: str | None, limit: int | None) -> None:
        self.names, self.folder, self.limit = names, folder, limit

    @cached_property
    def manager(self) -> Any:
        """Also checks the names, which needs no model."""
        tasks = import_extra("lm_eval.tasks", "tasks", "`evaluation.tasks`")
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        if self.folder is not None:
            own = tasks.TaskManager(include_path=self.folder, include_defaults=False)
            if set(self.names) <= set(own.all_tasks):  # which spares indexing thousands of others
                return own
        manager = tasks.TaskManager(include_path=self.folder)
        for name in self.names:
            require(name in manager.all_tasks, f"`evaluation.tasks`: lm-eval has no task {name!r}.")
        return manager

    def score(self, lm: LanguageModel, tokenizer: TextTokenizer, batch_rows: int) -> dict[str, float]:
        """By `task/metric`. The model runs in float32 through its own head, as it would in lm-eval alone."""
        manager = self.manager
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        try:
            with frozen(lm), contextlib.redirect_stderr(io.StringIO()):  # its many bars have no switch
                # It gives a tokenizer a padding token, which must not reach the exports.
                model = HFLM(lm.model, tokenizer=copy.deepcopy(tokenizer.pretrained), batch_size=batch_rows)
                options = {"task_manager": manager, "limit": self.limit, "bootstrap_iters": 0}
                results = simple_evaluate(model, tasks=self.names, log_samples=False, **options)["results"]
        except (OSError, ValueError, ImportError) as error:
            raise UserError(f"`evaluation.tasks`: lm-eval stopped ({first_line(error)[:300]}).") from error
        return {
            f"{task}/{metric.removesuffix(',none')}": float(value)
            for task, values in results.items()
            for metric, value in values.items()
            if "," in metric and "_stderr" not in metric
        }
