"""Run folders that released versions saved."""

import shutil
from pathlib import Path

import pytest
import torch
from project import Project

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize("saved", sorted(RELEASED.glob("format-*")), ids=lambda path: path.name)
def test_a_released_run_is_reported_continued_and_extended(tmp_path, saved):
    project = Project(tmp_path, "model")
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    before = project.results()
    assert project.cpt("report", "run").code == 0 and '"domain": "base"' in project.cpt("buffer", "run").out
    continued = project.fit()
    assert continued["train"]["resumed_at"] == [before["train"]["steps"]]
    torch.testing.assert_close(
        continued["R"]["loss"], project.results("expected")["R"]["loss"], rtol=0, atol=0.02
    )
    extended = project.fit(**{"data.domains+": [{"path": "verse.jsonl", "steps": 2}]})
    assert extended["stages"] == [*continued["stages"], "verse"]
    assert extended["R"]["loss"]["law"][:2] == before["R"]["loss"]["law"]
