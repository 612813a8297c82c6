"""`cpt report`."""

import argparse
import sys
from pathlib import Path

from cpt.disk import read_json, write_atomically
from cpt.errors import UserError, require
from cpt.report import PASSAGES, RESULTS_FORMAT
from cpt.report.run_page import run_page


def main() -> None:
    parser = argparse.ArgumentParser("cpt report", description="Writes report.html from results.json.")
    parser.add_argument("run", type=Path, help="a run's folder")
    parser.add_argument("--no_passages", action="store_true", help="leave out all of your text")
    options = parser.parse_args(sys.argv[2:])
    path = options.run if options.run.is_file() else options.run / "results.json"
    require(path.is_file(), f"{options.run} has no results.json, so it isn't a run's folder.")
    results, passages = read_json(path), path.with_name(PASSAGES)
    shown = read_json(passages) if passages.exists() and not options.no_passages else []
    try:
        require(results["format"] <= RESULTS_FORMAT, f"{path} was made by a newer cpt. Upgrade to read it.")
        page = run_page(results, shown)
    except (KeyError, TypeError, IndexError) as error:
        raise UserError(f"{path} isn't a whole results file of cpt ({error!r}).") from error
    write_atomically(path.with_name("report.html"), page)
    print(f"Wrote {path.with_name('report.html')}")
