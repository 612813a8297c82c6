"""Times a whole `cpt fit` beside transformers' Trainer: from start-up to the last score and save."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from benchmarks import corpora
from benchmarks.processes import measure


def main() -> None:
    parser = corpora.arguments(__doc__)
    parser.add_argument("--steps", type=int, default=40, help="in each domain")
    parser.add_argument("--seq_len", type=int, default=128)
    parser.add_argument("--batch_size", type=int, default=16)
    everyone = ["float32", "auto", "uniform", "bf16"]
    parser.add_argument(
        "--contenders", nargs="+", choices=everyone, default=everyone, help="ratios are to the first"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, names = Path(temporary), corpora.DOMAINS[:3]
        domains = [
            {**corpora.split(options.corpora, name, folder, 16), "steps": options.steps} for name in names
        ]
        data = {"seq_len": options.seq_len, "batch_size": options.batch_size, "domains": domains}
        data |= {"watch": corpora.watch_sets(options.corpora, folder, 16), "cache_dir": "cache"}
        config = {"model": {"name": options.model, "lr": 5e-5}, "data": data}
        (folder / "run.json").write_text(json.dumps(config))
        stock = [sys.executable, str(Path(__file__).with_name("stock_trainer.py")), "run.json"]
        cpt = [sys.executable, "-m", "cpt", "fit", "--config", "run.json", "--trainer.devices=1"]
        commands = {
            "float32": ("Trainer, float32", [*stock, "float32"]),
            "auto": ("cpt fit", [*cpt, "--trainer.default_root_dir=auto"]),
            "uniform": (
                "cpt fit, uniform",
                [*cpt, "--trainer.default_root_dir=uniform", "--replay.strategy=uniform"],
            ),
            "bf16": ("Trainer, bf16", [*stock, "bf16"]),
        }
        costs = {key: measure(commands[key][1], folder) for key in options.contenders}
        tokens = len(names) * options.steps * options.batch_size * options.seq_len
        first, rows = costs[options.contenders[0]], []
        for key, (seconds, megabytes, _) in costs.items():
            losses = json.loads((folder / key / "results.json").read_text())["R"]["loss"]
            base = statistics.mean(losses[name][0] for name in names)
            trained = statistics.mean(losses[name][stage] for stage, name in enumerate(names, 1))
            speed = [seconds, tokens / seconds, first.seconds / seconds]
            rows.append(
                [commands[key][0], *speed, megabytes, megabytes / first.peak_megabytes, base, trained]
            )
    headers = ["", "seconds", "tokens/s", "speed", "peak MB", "memory", "base loss", "loss once trained"]
    print(tabulate(rows, headers, "github", floatfmt=["", ".0f", ",.0f", ".2f", ",.0f", ".2f", ".3f", ".3f"]))


if __name__ == "__main__":
    main()
