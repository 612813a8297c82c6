import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpt.metrics.correlation import correlations


def test_rows_are_followed_through_pauses_without_changing_the_run(project, browse):
    recording = [{"class_path": "cpt.RowScores", "init_args": {"rows": 12, "looks": 2}}]
    settings = {"data__domains": project.domains(6, 4), "evaluation__report": True}
    found = project.fit(trainer__callbacks=recording, **settings)["row_scores"]
    assert project.fit("plain", **settings)["R"] == project.results()["R"]
    for step in (2, 4, 8, -1):
        project.fit("cut", trainer__callbacks=recording, trainer__max_steps=step, **settings)
    project.assert_identical("run", "cut")

    assert [look["step"] for look in found["learning"] + found["forgetting"]] == [3, 6, 8, 10]
    rows = found["rows"]
    assert len(rows["accuracy"]) == 12
    for score in ("confidence", "sensitivity"):
        expected = np.corrcoef(rows["accuracy"], rows[score])[0, 1]
        assert found["learning"][-1][score]["pearson"] == pytest.approx(expected)
    assert "quickest" in browse(project.folder / "run/report.html", 360, "light").inner_text("body")
    project.attempt(root="bad", trainer__callbacks=json.dumps(recording).replace("12", "3")).refuses("`rows`")


def test_a_model_that_stands_still_keeps_all_and_one_that_moves_on_does_not(project):
    def kept(root, **settings):
        recording = [{"class_path": "cpt.RowScores", "init_args": {"looks": 1}}]
        settings |= {"trainer__callbacks": recording, "replay__strategy": "none"}
        results = project.fit(root, data__domains=project.domains(30, 10), **settings)
        return [share for share in results["row_scores"]["forgetting"][-1]["kept"] if share is not None]

    assert set(kept("still", model__lr=1e-12)) == {1} and max(kept("moving", model__lr=1e-2)) < 0.8


@given(st.permutations(range(7)))
def test_rank_correlations_follow_their_definitions(order):
    found = correlations(np.arange(7), np.exp(order))
    discordant = sum(a > b for place, a in enumerate(order) for b in order[place:])
    assert found["kendall"] == pytest.approx(1 - 2 * discordant / 21)
    assert found["spearman"] == pytest.approx(1 - 6 * np.square(np.arange(7) - order).sum() / (7 * 48))
    assert set(correlations(order, np.ones(7)).values()) == {None}
