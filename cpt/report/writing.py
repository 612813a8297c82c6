"""The files in which a run's results are kept and shown."""

import itertools
import json
import time
from pathlib import Path
from typing import Any

from cpt import ranks
from cpt.data.module import Domains
from cpt.disk import write_atomically
from cpt.lm.pretrained import Pretrained
from cpt.report import PASSAGES
from cpt.report.card import model_card
from cpt.report.measurements import Measurements
from cpt.report.passages import most_forgotten

REPORT_SECONDS = 300  # drawing takes a second or two, so short domains don't each get a report


class Writer:
    """Every rank calls it, and the first one writes."""

    def __init__(self, pretrained: Pretrained, data: Domains, report: bool, passages: int) -> None:
        self.pretrained, self.data, self.report, self.passages = pretrained, data, report, passages
        self._reported_at = time.monotonic()

    def write(self, folder: Path, results: dict[str, Any], measured: Measurements, last: bool) -> None:
        """`results.json` comes after the rest, since it is what says that a run is complete."""

        def write() -> None:
            sets, decode = self.data.corpus.eval_sets, self.pretrained.tokenizer.decode
            passages = most_forgotten(measured, sets, decode, self.passages)
            write_atomically(folder / PASSAGES, _to_json(passages))
            if self.report and (last or time.monotonic() > self._reported_at + REPORT_SECONDS):
                from cpt.report.run_page import run_page  # matplotlib is slow to import

                write_atomically(folder / "report.html", run_page(results, passages))
                self._reported_at = time.monotonic()
            write_atomically(folder / "results.json", _to_json(results))

        ranks.on_first(write)

    def write_card(self, export: Path, results: dict[str, Any]) -> None:
        def write() -> None:
            if export.is_dir() and not (export / "README.md").exists():  # a user may have edited it since
                write_atomically(export / "README.md", model_card(results, self.pretrained.from_scratch))

        ranks.on_first(write)


def set_earlier_aside(folder: Path, results: dict[str, Any]) -> None:
    """Other results in the folder become `results.1.json` and so on."""
    path = folder / "results.json"
    if path.exists() and (earlier := path.read_text(encoding="utf-8")) != _to_json(results):
        names = (path.with_suffix(f".{number}.json") for number in itertools.count(1))
        write_atomically(next(name for name in names if not name.exists()), earlier)


def _to_json(value: Any) -> str:
    return json.dumps(value, indent=1, allow_nan=False) + "\n"
