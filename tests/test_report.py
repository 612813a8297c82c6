"""The report's figures, and the page itself in a real browser."""

import json
import shutil

import numpy as np
import pytest
import tiny
from project import CPT, Project
from references import plain_scores
from scipy import stats

from cpt.metrics.bootstrap import interval, resampled_losses
from cpt.report.verdict import verdict

ATTACK = "<script>document.title='hacked'</script><img src=x onerror=alert(1)>"
ODD_NAME = "_$x^2$ & 法律 '{{1}}'"


@pytest.fixture(scope="module")
def ran(tmp_path_factory, model_folder):
    model = tmp_path_factory.mktemp("model") / "<script>alert(1)"
    project = Project(tmp_path_factory.mktemp("report"), shutil.copytree(model_folder("llama"), model))
    tiny.write_jsonl(
        project.folder / "news.jsonl", [{"text": f"<script>{n}", "group": ATTACK} for n in range(12)]
    )
    tiny.write_jsonl(
        project.folder / "law.jsonl", [{**d, "group": ATTACK + d["group"]} for d in tiny.documents("law")]
    )
    domains = project.domains(12, 12)
    domains[1]["name"] = ODD_NAME
    settings = {
        "replay__strategy": "auto",
        "replay__budget": 0.5,
        "model__combiner": "pcgrad",
        "model__lr": 0.01,
    }
    project.fit(data__domains=domains, data__eval_share=0.3, evaluation__report=True, **settings)
    return project


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (360, "dark")])
def test_the_page_in_a_browser(ran, browse, width, scheme):
    page = browse(ran.folder / "run/report.html", width, scheme)
    text = page.inner_text("body")
    assert page.title().startswith("<script>alert(1) on law") and ATTACK in text
    assert page.locator(".verdict p").count() == 3 and "<script>" in "".join(
        page.locator(".passage").all_inner_texts()
    )
    for heading in ("budget", "Speed of learning", "The buffer", "Shares", "Gradient conflict", "MICA"):
        assert heading in text
    assert any(ODD_NAME in label for label in page.locator("svg text").all_text_contents())
    cells = [cell.split()[0] for cell in page.locator(".heat td").all_inner_texts()]
    assert cells == [
        f"{loss:.3f}" for row in zip(*ran.results()["R"]["loss"].values(), strict=True) for loss in row
    ]
    ink, label = (
        page.eval_on_selector(*pair) for pair in (("body", STYLE % "color"), ("svg text", STYLE % "fill"))
    )
    assert ink == label and (int(ink[4:].split(",")[0]) > 128) == (scheme == "dark")


STYLE = "element => getComputedStyle(element).%s"


def test_the_report_is_written_again_from_the_results(ran, tmp_path):
    page, copy = (
        (ran.folder / "run/report.html").read_text(),
        shutil.copytree(ran.folder / "run", tmp_path / "run"),
    )
    (copy / "report.html").unlink()
    assert ran.cpt("report", copy).code == 0 and (copy / "report.html").read_text() == page
    assert ran.cpt("report", copy, "--no_passages").code == 0
    assert "forgotten passages" in page and "forgotten passages" not in (copy / "report.html").read_text()
    ran.cpt("report", tmp_path).refuses("no results.json")
    for content, word in (("{", "can't be read"), ('{"format": 1}', "whole"), ('{"format": 99}', "newer")):
        (copy / "results.json").write_text(content)
        ran.cpt("report", copy).refuses(word)


def test_a_passages_rise_is_that_of_plain_transformers(ran):
    passages = json.loads((ran.folder / "run/passages.json").read_text())
    passage = next(each for each in passages if each["set"] == "news")
    text = "".join(piece for piece, _ in passage["pieces"]).removesuffix("<|endoftext|>")
    models = ran.config["model"]["name"], ran.folder / "run/models" / ODD_NAME
    before, after = (plain_scores(model, [text], 16)["loss"] for model in models)
    assert passage["rise"] == pytest.approx(after - before, abs=0.01)


def test_intervals_are_those_of_scipys_paired_bootstrap(ran):
    rng = np.random.default_rng(0)
    sizes = rng.integers(20, 200, 60)
    before = sizes * rng.normal(4, 1, 60)
    after = before + sizes * rng.normal(0.1, 0.05, 60)
    draws = resampled_losses([before, after], sizes, 0)
    expected = stats.bootstrap(
        (after - before, sizes), lambda a, b: a.sum() / b.sum(), paired=True, method="percentile", rng=rng
    )
    assert interval(draws[:, 1] - draws[:, 0]) == pytest.approx(expected.confidence_interval, abs=0.003)
    low, high = ran.results()["intervals"]["gain"]
    assert low < ran.results()["metrics"]["gain"] < high


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ({"a": [4, 3, 3.2], "b": [4, 4, 3]}, ["fell by 0.900", "a, rose by 0.200", "after b"]),
        ({"a": [4, 3, 5], "b": [4, 4, 3.5]}, ["Nothing was gained", "no watch set", "after a"]),
        (
            {"a": [4, 3.9, 3.8], "b": [4, 4, 3.9], "w": [3, 4, 5]},
            ["most on a", "w, rose by 2.000", "Keep the base"],
        ),
        ({"a": [4, 3, None], "b": [4, 4, None]}, ["diverged", "finite", "after a"]),
    ],
)
def test_the_three_sentences(losses, words):
    results = {"stages": ["base", "a", "b"], "watch": list(losses)[2:], "R": {"loss": losses}}
    assert all(word in sentence for word, sentence in zip(words, verdict(results), strict=True))


def test_two_text_files_and_no_other_setting(project):
    for name, topic in (("a", "law"), ("b", "code")):
        (project.folder / f"{name}.txt").write_text("\n".join(d["text"] for d in tiny.documents(topic, 400)))
    command = [
        CPT,
        "fit",
        "--model.name",
        project.config["model"]["name"],
        "--data.domains",
        "[a.txt, b.txt]",
    ]
    finished = project.process(command)
    (root,) = (project.folder / "runs").iterdir()
    assert finished.code == 0 and project.results(root)["metrics"]["gain"] > 0, finished.err
    assert "fell by" in (root / "report.html").read_text() and "Warning" not in finished.err
