"""What sensitivity, PCGrad and the buffer cost, each against plain training. The contenders take turns."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from lightning import LightningModule, Trainer

import cpt
from benchmarks import corpora, runs
from cpt.data.plan import Batch
from cpt.data.rows import Rows
from cpt.module import ContinualLM
from cpt.replay.looks import Looker


class Contest(cpt.Callback):
    """Gives each step three tasks that each fill a micro-batch, and switches the combiner at every step."""

    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.seconds: dict[str, list[float]] = {}

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Batch, index: int
    ) -> None:
        assert isinstance(module, ContinualLM)
        module.combiner = "pcgrad" if batch.step % 2 else "sum"
        (rows,) = batch.tasks.values()
        batch.tasks = dict(zip([batch.stage.name, "a", "b"], rows.split(len(rows) // 3), strict=True))
        self._started = time.perf_counter()

    def on_step_settled(self, trainer: Trainer, module: ContinualLM, batch: Batch) -> None:
        self.seconds.setdefault(module.combiner, []).append(time.perf_counter() - self._started)
        if batch.ends_stage:
            self._time_sensitivity(module, Rows.join(list(batch.tasks.values())))

    def _time_sensitivity(self, module: ContinualLM, rows: Rows) -> None:
        size = module.micro_batch_rows

        def training_pass() -> None:
            score = module.lm.scorer()
            for part in rows.split(size):
                score(part).objective.backward()
            module.zero_grad()

        adam, sgd = Looker(module.lm, size, module.trainer.optimizers[0]), Looker(module.lm, size, None)
        contenders: dict[str, Any] = {
            "pass": training_pass,
            "adam": lambda: adam.look(rows, ["sensitivity"]),
            "sgd": lambda: sgd.look(rows, ["sensitivity"]),
        }
        for _ in range(self.rounds):
            for name, work in contenders.items():
                started = time.perf_counter()
                work()
                self.seconds.setdefault(name, []).append(time.perf_counter() - started)

    def ratio(self, name: str, baseline: str) -> str:
        """The median over the rounds, without the first, which warms up."""
        return f"{np.median(np.divide(self.seconds[name], self.seconds[baseline])[1:]):.2f}"


def buffer_milliseconds(model: str, path: Path, copies: int) -> float:
    """The replay callback's mean time in a step, on a corpus of this many numbered copies."""
    lines, larger = path.read_text().splitlines(), path.with_name(f"{copies}.jsonl")
    larger.write_text(
        "".join(line.replace('": "', f'": "{n} ', 1) + "\n" for n in range(copies) for line in lines)
    )
    domains = [{"path": larger, "name": name, "steps": 40, "eval_path": path} for name in ("first", "second")]
    run = runs.fit({"name": model}, {"domains": domains, "seq_len": 4}, [cpt.Replay("uniform", capacity=256)])
    return 1000 * 2 * statistics.mean(run.calls("Replay.on_train_batch"))


def main() -> None:
    parser = corpora.arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--micro_batch_size", type=int, default=8)
    parser.add_argument("--buffer", action="store_true", help="also time the buffer on two sizes of corpus")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        domain = corpora.split(options.corpora, "law", Path(temporary), 1)
        sizes = {"seq_len": 128, "batch_size": 3 * options.micro_batch_size}
        data = {
            "domains": [{**domain, "steps": 2 * options.rounds}],
            "micro_batch_size": options.micro_batch_size,
        }
        contest = Contest(options.rounds)
        runs.fit({"name": options.model}, data | sizes, [contest])
        print(f"Adam sensitivity / training pass: {contest.ratio('adam', 'pass')}")
        print(f"SGD sensitivity / training pass: {contest.ratio('sgd', 'pass')}")
        print(f"PCGrad step / plain step: {contest.ratio('pcgrad', 'sum')}")
        for copies in (1, 10) if options.buffer else ():
            milliseconds = buffer_milliseconds(options.model, Path(domain["path"]), copies)
            print(f"The buffer's work in a step, on {copies} x the corpus: {milliseconds:.2f} ms")


if __name__ == "__main__":
    main()
