"""`cpt fit` with the given strategy: as in a short domain, or `compiled` as in a long one."""

import json
import tempfile
from typing import Any

import torch
from lightning import LightningModule, Trainer

import cpt
from benchmarks.contenders.job import Job, Stopwatch
from cpt.command.training import run_command
from cpt.data.plan import Batch


class Laps(cpt.Callback):
    def __init__(self, strategy: str) -> None:
        self.strategy, self.watch = strategy, Stopwatch()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        self.loss = float(outputs["loss"])
        if batch.step == 0:
            torch.save(vars(batch.tasks[batch.stage.name]), f"{self.strategy}.pt")

    def on_step_settled(self, trainer: Trainer, module: cpt.ContinualLM, batch: Batch) -> None:
        self.watch.lap(loss=self.loss, precision=module.lm.precision.name)


def main() -> None:
    job, (strategy, *features) = Job.given()
    cpt.keep_freed_memory()
    settings = {
        "model.name": job.model,
        "model.compile": "compiled" in features,
        "data.domains": [{"path": job.text, "steps": job.steps + 1}],
        "data.seq_len": job.seq_len,
        "data.batch_size": job.batch_size,
        "data.eval_tokens": job.seq_len,
        "replay.strategy": strategy,
        "evaluation.lca_steps": 0,  # its looks are in a domain's first steps only
        "trainer.devices": 1,
        "trainer.default_root_dir": tempfile.mkdtemp(dir="."),
        "trainer.callbacks": [{"class_path": "__main__.Laps", "init_args": {"strategy": strategy}}],
    }
    if strategy == "auto":  # what is done before the first step isn't timed here, so it is kept short
        settings |= {"replay.base_data": job.text, "replay.capacity": 2 * job.batch_size}
    flags = [
        f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
    ]
    run_command(["fit", *flags])


if __name__ == "__main__":
    main()
