import json
from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpt.command import children
from cpt.studies.grid import METRICS, frontier, parse_vary, summarize


def test_a_grid_is_run_resumed_and_widened(project, browse, monkeypatch):
    def compare(*vary, seeds=1, extra=()):
        common = project.arguments("compare", None, data__domains=project.domains(4, 4))
        return project.cpt(*common, "--vary", *vary, f"--seeds={seeds}", "--out=grid", *extra)

    compare("model.lr=0.01,-1").refuses("model.lr=-1", "above 0")
    compare("model.lr").refuses("KEY=A,B")
    assert not (project.folder / "grid").exists()
    pausing = "--trainer.max_steps=5", "--jobs=2"
    compare("replay.strategy=none,uniform", "model.lr=0.01", extra=pausing).refuses("paused")
    # Those were real processes. The rest run in this one, which spares their imports.
    monkeypatch.setattr(
        children, "start", lambda arguments, **_: children.quietly(*arguments) and MagicMock()
    )
    monkeypatch.setattr(children, "wait", lambda _: None)
    vary = "model.lr=0.01,0.003", "replay.strategy=none,uniform"
    assert compare(*vary, extra=["--jobs=3"]).code == 0
    summary = json.loads((project.folder / "grid/compare.json").read_text())
    assert project.results(f"grid/{summary['runs'][0]['folder']}")["train"]["resumed_at"] == [5]
    assert len(list(project.folder.glob("grid/base-scores/*.safetensors"))) == 3
    project.fit(data__domains=project.domains(4, 4))
    project.assert_identical("run", f"grid/{summary['runs'][3]['folder']}")
    assert summary["cells"][3]["metrics"]["gain"]["mean"] == project.results()["metrics"]["gain"]

    page = browse(project.folder / "grid/report.html", 360, "dark")
    assert page.locator(".heat").count() == 3 and "uniform" in page.locator("svg text").all_text_contents()
    monkeypatch.setattr(children, "start", None)
    assert compare(*vary).code == 0
    compare(*vary, extra=["--data.batch_size=5"]).refuses("data.batch_size")


def test_values_may_hold_commas():
    assert parse_vary(["a=1e-4, x", "b=[p, q],{r: 1, s: 2}"]) == {
        "a": ["1e-4", "x"],
        "b": ["[p, q]", "{r: 1, s: 2}"],
    }


def test_intervals_and_paired_tests():
    runs = [
        {
            "settings": {"k": value},
            "seed": seed,
            "metrics": dict.fromkeys(METRICS, seed + step * (1 + seed / 10)),
        }
        for seed in range(6)
        for step, value in enumerate("ab")
    ]
    runs[0]["metrics"]["damage"] = None
    summary = summarize({"k": ["a", "b"]}, runs)
    reach = 2.5706 * np.std(range(6), ddof=1) / 6**0.5
    assert summary["cells"][0]["metrics"]["gain"]["interval"] == pytest.approx(
        [2.5 - reach, 2.5 + reach], abs=1e-3
    )
    assert summary["cells"][0]["metrics"]["damage"]["mean"] is None
    gain, damage, _ = summary["tests"]
    assert (gain["pairs"], gain["p"], gain["difference"]) == (6, 2 / 2**6, pytest.approx(1.25))
    assert (damage["pairs"], damage["p"]) == (5, 2 / 2**5)


@given(st.sets(st.tuples(st.integers(0, 6), st.integers(0, 6))))
def test_the_frontier_is_what_nothing_beats(points):
    unbeaten = [p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)]
    assert frontier(list(points)) == sorted(unbeaten)
