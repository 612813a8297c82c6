"""`cpt compare`."""

import argparse
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tabulate import tabulate

from cpt.command import children
from cpt.disk import write_atomically
from cpt.errors import UserError, require
from cpt.studies.grid import METRICS, Settings, cells_of, folder_name, parse_vary, summarize

SHOWN = METRICS[:5]
MOST_JOBS = 64


def main() -> None:
    parser = argparse.ArgumentParser(
        "cpt compare",
        description="Runs every combination of the varied settings. Other arguments are those of `cpt fit`.",
        allow_abbrev=False,
    )
    parser.add_argument("--vary", action="extend", nargs="+", default=[], metavar="KEY=A,B")
    parser.add_argument(
        "--seeds", type=int, default=1, help="runs of each setting, from `seed_everything` up"
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder for the runs and the results")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, which share the devices")
    options, common = parser.parse_known_args(sys.argv[2:])
    require(0 < options.jobs <= MOST_JOBS, f"`--jobs` must be from 1 to {MOST_JOBS}, not {options.jobs}.")
    vary, out = parse_vary(options.vary), options.out
    cells = cells_of(vary, options.seeds)

    def arguments(settings: Settings) -> list[str]:
        shared = [f"--evaluation.score_cache={out / 'base-scores'}"]
        shared += ["--trainer.enable_progress_bar=false"] * (options.jobs > 1)
        return [*shared, *common, *(f"--{key}={value}" for key, value in settings.items())]

    first_seed = min(_check(arguments(settings), settings) for settings in cells)
    # Seeds are the outer loop, so that a grid that is cut short has every setting.
    planned = [
        (seed, settings, Path("runs", folder_name(settings), f"seed-{seed}"))
        for seed in range(first_seed, first_seed + options.seeds)
        for settings in cells
    ]

    def announced() -> Iterator[tuple[list[str], Path]]:
        for number, (seed, settings, folder) in enumerate(planned, 1):
            print(f"Run {number} of {len(planned)}: {out / folder}", file=sys.stderr)
            yield [*arguments(settings), f"--seed_everything={seed}"], out / folder

    runs: list[dict[str, Any]] = []
    for results, (seed, settings, folder) in zip(
        children.fit(announced(), options.jobs), planned, strict=True
    ):
        shutil.rmtree(out / folder / "checkpoints", ignore_errors=True)  # each is thrice a model's size
        metrics = {name: results["metrics"][name] for name in METRICS}
        runs.append({"settings": settings, "seed": seed, "folder": str(folder), "metrics": metrics})
        summary = _write(out, vary, runs)
    rows = [
        [*c["settings"].values(), *(_shown(c["metrics"][name]) for name in SHOWN)] for c in summary["cells"]
    ]
    print(tabulate(rows, [*vary, *SHOWN], disable_numparse=True), f"\n\nWrote {out / 'report.html'}")


def _check(arguments: list[str], settings: Settings) -> int:
    """Plans a run and gives its seed. A mistake in the last setting shouldn't wait for all the others."""
    try:
        return children.quietly("plan", *arguments).datamodule.seed
    except UserError as error:
        where = ", ".join(f"{key}={value}" for key, value in settings.items())
        raise UserError(f"With {where}: {error}" if where else str(error)) from error


def _write(out: Path, vary: dict[str, list[str]], runs: list[dict[str, Any]]) -> dict[str, Any]:
    from cpt.report.compare_page import compare_page

    summary = summarize(vary, runs)
    write_atomically(out / "compare.json", json.dumps(summary, indent=1, allow_nan=False) + "\n")
    write_atomically(out / "report.html", compare_page(summary))
    return summary


def _shown(found: dict[str, Any]) -> str:
    if found["mean"] is None:
        return "-"
    reach = "" if found["interval"] is None else f" ± {found['interval'][1] - found['mean']:.4f}"
    return f"{found['mean']:.4f}{reach}"
