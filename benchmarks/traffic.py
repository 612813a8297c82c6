"""Bytes that each of two ranks sends in a step, and its peak memory, for each combiner. It needs Linux."""

import json
import re
import sys
import tempfile
from pathlib import Path

from lightning import LightningModule, Trainer

import cpt
from benchmarks import corpora
from benchmarks.processes import measure
from cpt.data.plan import Batch

LAYOUTS = {"DDP": "ddp", "FSDP2": "fsdp2"}


class Meter(cpt.Callback):
    """Reads the loopback's counter around each step, so nothing else should be using the loopback."""

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Batch, index: int
    ) -> None:
        self._before = self._sent(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: object) -> None:
        megabytes = (self._sent(trainer) - self._before) / trainer.world_size / 1e6
        if trainer.is_global_zero:
            print(f"sent {megabytes:.0f} MB", flush=True)

    @staticmethod
    def _sent(trainer: Trainer) -> int:
        trainer.strategy.barrier()
        sent = int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())
        trainer.strategy.barrier()
        return sent


def main() -> None:
    options = corpora.arguments(__doc__).parse_args()
    print("| layout | combiner | MB sent in a step | peak MB |\n|---|---|---:|---:|")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        domains = [
            {**corpora.split(options.corpora, name, folder, 1), "steps": 1} for name in corpora.DOMAINS[:3]
        ]
        config = {
            "model": {"name": options.model},
            "data": {"domains": domains, "seq_len": 16, "batch_size": 32},
            # Enough that the last step has both earlier domains: three tasks.
            "replay": {"strategy": "uniform", "fraction": 0.5},
            "trainer": {
                "accelerator": "cpu",
                "devices": 2,
                "callbacks": [{"class_path": "benchmarks.traffic.Meter"}],
            },
        }
        for layout, strategy in LAYOUTS.items():
            for combiner in ("sum", "agem", "pcgrad"):
                command = [sys.executable, "-m", "cpt", "fit", "--config", json.dumps(config)]
                command += [f"--model.combiner={combiner}", f"--trainer.strategy={strategy}"]
                command += [f"--trainer.default_root_dir={folder / layout / combiner}"]
                cost = measure([*command, "--trainer.enable_checkpointing=false"], Path.cwd())
                sent = re.findall(r"sent (\d+) MB", cost.output)[-1]
                print(f"| {layout} | {combiner} | {sent} | {cost.peak_megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
