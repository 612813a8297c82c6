"""The files in which results are kept and shown."""

import itertools
import json
from pathlib import Path
from typing import Any

from cpt.disk import write_atomically
from cpt.report.card import model_card

PASSAGES = "passages.json"  # apart from the results, so that those hold none of the user's text


def write_results(
    folder: Path, results: dict[str, Any], passages: list[dict[str, Any]], report: bool
) -> None:
    """`results.json` comes last, since it is what says that a run is complete."""
    write_atomically(folder / PASSAGES, _to_json(passages))
    if report:
        write_report(folder, results, passages)
    write_atomically(folder / "results.json", _to_json(results))


def write_report(folder: Path, results: dict[str, Any], passages: list[dict[str, Any]]) -> None:
    from cpt.report.run_page import run_page  # matplotlib is slow to import

    write_atomically(folder / "report.html", run_page(results, passages))


def write_card(export: Path, results: dict[str, Any], from_scratch: bool) -> None:
    if export.is_dir() and not (export / "README.md").exists():  # a user may have edited it since
        write_atomically(export / "README.md", model_card(results, from_scratch))


def set_earlier_aside(folder: Path, results: dict[str, Any]) -> None:
    """Other results in the folder become `results.1.json` and so on."""
    path = folder / "results.json"
    if path.exists() and (earlier := path.read_text(encoding="utf-8")) != _to_json(results):
        names = (path.with_suffix(f".{number}.json") for number in itertools.count(1))
        write_atomically(next(name for name in names if not name.exists()), earlier)


def _to_json(value: Any) -> str:
    return json.dumps(value, indent=1, allow_nan=False) + "\n"
