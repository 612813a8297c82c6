"""Damage against gain, for `auto` and what it has to beat. Runs are kept, and none is done twice."""

import itertools
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

import cpt
from benchmarks import corpora, runs
from cpt.report.compare_page import tradeoff_plot
from cpt.studies.grid import METRICS, frontier, summarize

SWITCHES = ("protect_base", "predictions", "coupled_head", "shield", "regulate")
METHODS: dict[str, dict[str, Any]] = {
    "auto": {},
    "uniform": {"strategy": "uniform"},
    "self-generated": {"strategy": "uniform", "protect_base": True, "predictions": True},
    "budget": {"budget": 0.05},
    **{f"no-{switch}": {switch: False} for switch in SWITCHES},
}
PLOTTED = {
    "uniform": "uniform replay",
    "auto": "auto, the default",
    "self-generated": "self-generated replay",
}
SETUP = ("model", "order", "steps", "batch_size")


def run(setup: dict[str, Any], data: dict[str, Any], settings: dict[str, Any], seed: int) -> dict[str, Any]:
    replay = cpt.Replay(fraction=settings["fraction"], **METHODS[settings["method"]])
    evaluation = cpt.Evaluation(every_steps=0, lca_steps=0, report=False)
    timed = runs.fit({"name": setup["model"], "lr": settings["lr"]}, data, [replay, evaluation], seed)
    results = evaluation.latest
    found = {"lr": results["train"]["lr"], "device": timed.module.trainer.strategy.root_device.type}
    found["metrics"] = {name: round(results["metrics"][name], 5) for name in METRICS}
    found["loss"] = {name: np.round(losses, 4).tolist() for name, losses in results["R"]["loss"].items()}
    found["pace"] = round(float(np.mean([check["pace"] for check in results["regulation"]] or [1])), 2)
    return {"setup": setup, "settings": settings, "seed": seed, **found}


def worst_rises(each: dict[str, Any]) -> tuple[float, float]:
    """At any stage: of a domain's loss since its own stage, and of a watch set's since the start."""
    starts = {name: stage for stage, name in enumerate(each["setup"]["order"], 1)}
    rises = {
        name: max(row[starts.get(name, 0) :]) - row[starts.get(name, 0)] for name, row in each["loss"].items()
    }
    return max(rises[name] for name in starts), max(rises[name] for name in corpora.WATCH)


def show(done: list[dict[str, Any]], plot: Path | None) -> None:
    done = [{**each, "settings": {k: str(v) for k, v in each["settings"].items()}} for each in done]
    cells = summarize({}, done)["cells"]
    rows, by_method = [], {}  # type: ignore[var-annotated]
    for cell in sorted(cells, key=lambda cell: cell["settings"]["method"]):
        means = [cell["metrics"][name]["mean"] for name in ("gain", "forgetting", "drift", "damage")]
        rises = np.max([worst_rises(each) for each in done if each["settings"] == cell["settings"]], 0)
        rows.append([*cell["settings"].values(), len(cell["seeds"]), *means, *rises])
        by_method.setdefault(cell["settings"]["method"], []).append(cell)
    headers = ["method", "lr", "replay", "seeds", "gain", "forgetting", "drift", "damage"]
    headers += ["worst domain", "worst watch set"]
    print(tabulate(rows, headers, "github", floatfmt=".3f", disable_numparse=[1, 2]))
    if baseline := frontier([(row[4], row[7]) for row in rows if row[0] == "uniform"]):
        gain = 0.95 * baseline[-1][0]
        damage = np.interp(gain, *np.transpose(baseline))
        print(f"At 95% of its best gain, {gain:.3f}, uniform's frontier has a damage of {damage:.3f}.")
    if plot is not None:
        svg = tradeoff_plot(
            {label: by_method[name] for name, label in PLOTTED.items() if name in by_method}, "damage"
        )
        plot.write_text(str(svg).replace("<svg ", '<svg style="background:#fff;color:#222" ', 1))


def main() -> None:
    parser = corpora.arguments(__doc__)
    parser.add_argument("--method", nargs="*", choices=METHODS, default=["auto"])
    parser.add_argument("--lr", nargs="+", type=float, default=[None])
    parser.add_argument("--fraction", nargs="+", type=float, default=[0.25])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--order", nargs="+", default=corpora.DOMAINS)
    parser.add_argument("--steps", type=int, default=80, help="in each domain")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--runs", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    options = parser.parse_args()
    setup = {key: getattr(options, key) for key in SETUP}

    def done() -> list[dict[str, Any]]:
        lines = options.runs.read_text().splitlines() if options.runs.exists() else []
        return [each for each in map(json.loads, lines) if each["setup"] == setup]

    pool = ProcessPoolExecutor(options.jobs, get_context("spawn"))
    with tempfile.TemporaryDirectory() as temporary, pool:
        # A short run gets less evaluation text, or scoring would be most of it.
        folder, count = Path(temporary), 24 if options.steps * options.batch_size > 512 else 8
        domains = [corpora.split(options.corpora, name, folder, count) for name in options.order]
        data = {"domains": [{**domain, "steps": options.steps} for domain in domains], "seq_len": 128}
        data |= {
            "watch": corpora.watch_sets(options.corpora, folder, count),
            "batch_size": options.batch_size,
        }
        started, earlier = [], [(each["settings"], each["seed"]) for each in done()]
        for seed, *values in itertools.product(options.seeds, options.method, options.lr, options.fraction):
            settings = dict(zip(("method", "lr", "fraction"), values, strict=True))
            if (settings, seed) not in earlier:
                started.append(pool.submit(run, setup, data, settings, seed))
        for finished in as_completed(started):
            with options.runs.open("a") as stream:
                stream.write(json.dumps(finished.result()) + "\n")
    show(done(), options.plot)


if __name__ == "__main__":
    main()
