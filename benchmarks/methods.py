"""Gain, damage and time of each replay strategy and combiner, on equal tokens."""

import tempfile
from pathlib import Path
from typing import Any

import cpt
from benchmarks import corpora, runs
from cpt.report.pages import number

STRATEGIES = ["none", "uniform", "goldilocks", "confidence", "weighted", "sensitivity", "hybrid", "core"]
METHODS: dict[str, tuple[dict[str, Any], str]] = {
    **{name: ({"strategy": name}, "sum") for name in STRATEGIES},
    "uniform-small": (
        {"strategy": "uniform", "candidates": 32},
        "sum",
    ),  # about as many rows as the scored strategies keep
    "pcgrad": ({"strategy": "uniform"}, "pcgrad"),
    "agem": ({"strategy": "uniform"}, "agem"),
}
HEADERS = [
    "method",
    "gain",
    "forgetting",
    "drift",
    "damage",
    "BWT",
    "rows kept",
    "seconds",
    "with/without replay's work",
]


def main() -> None:
    parser = corpora.arguments(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--domains", type=int, default=len(corpora.DOMAINS))
    parser.add_argument("--steps", type=int, default=48, help="in each domain")
    parser.add_argument("--seq_len", type=int, default=128)
    parser.add_argument("--eval_documents", type=int, default=24)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(f"| {' | '.join(HEADERS)} |\n|---|{'---:|' * (len(HEADERS) - 1)}")
    with tempfile.TemporaryDirectory() as temporary:
        folder, count = Path(temporary), options.eval_documents
        domains = [corpora.split(options.corpora, name, folder, count) for name in corpora.DOMAINS]
        data = {
            "domains": [{**domain, "steps": options.steps} for domain in domains[: options.domains]],
            "watch": corpora.watch_sets(options.corpora, folder, count),
            "seq_len": options.seq_len,
        }
        for method in options.methods:
            settings, combiner = METHODS[method]
            replay, evaluation = cpt.Replay(**settings), cpt.Evaluation(report=False)
            model = {"name": options.model, "lr": options.lr, "combiner": combiner}
            run = runs.fit(model, data, [replay, evaluation], options.seed)
            metrics = evaluation.latest["metrics"]
            cells = [number(metrics[key]) for key in ("gain", "forgetting", "drift", "damage", "bwt")]
            # Taken within one run, this ratio is free of the machine's swings between runs.
            overhead = run.seconds / (run.seconds - sum(run.calls("[Callback]Replay")))
            cells += [str(len(replay.buffer)), f"{run.seconds:.0f}", f"{overhead:.2f}"]
            print(f"| {method} | {' | '.join(cells)} |", evaluation.latest["conflict"] or "", flush=True)


if __name__ == "__main__":
    main()
