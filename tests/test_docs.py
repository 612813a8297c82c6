"""The docs' examples and the shipped recipes, run as they are written."""

import inspect
import re
import shlex
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
import tiny
from project import CPT

import cpt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "callbacks/README.md", *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_commands(project, block):
    for line in block.replace("EleutherAI/pythia-14m", project.config["model"]["name"]).splitlines():
        words = shlex.split(line)
        finished = project.cpt(*words[words.index("cpt") + 1 :])
        assert finished.code == 0, finished.err
    (root,) = (project.folder / "runs").iterdir()
    return project.results(root)


@pytest.fixture
def own_files(project):
    (project.folder / "code").mkdir()
    for number, document in enumerate(tiny.documents("code")):
        (project.folder / f"code/{number}.py").write_text(document["text"])
    (project.folder / "news.txt").write_text(tiny.documents("news")[0]["text"])
    return project


def test_the_readmes_commands(own_files):
    results = run_commands(own_files, blocks("README.md", "sh")[1])
    assert results["stages"] == ["base", "law", "code"] and results["metrics"]["gain"] > 0


def test_the_readmes_script_and_validating_first(own_files):
    script = blocks("README.md", "python")[0].replace(
        "EleutherAI/pythia-14m", own_files.config["model"]["name"]
    )
    assert len(script.splitlines()) <= 10
    validating = "L.Trainer(callbacks=[evaluation], logger=False).validate(model, data)\nL.Trainer("
    finished = own_files.process([sys.executable, "-c", script.replace("L.Trainer(", validating)])
    assert finished.code == 0 and "'forgetting': " in finished.out, finished.err
    assert "site-packages" not in finished.err  # no warning
    assert len(list(own_files.folder.glob("runs/*/models/*/model.safetensors"))) == 2


def test_the_guide(own_files):
    page = (
        (ROOT / "docs/guide.md")
        .read_text()
        .replace("HuggingFaceTB/SmolLM2-135M", own_files.config["model"]["name"])
    )
    (own_files.folder / "run.yaml").write_text(
        textwrap.dedent(re.findall(r"```yaml\n(.*?) *```", page, re.DOTALL)[0])
    )
    commands = [
        line for block in blocks("docs/guide.md", "sh") for line in block.splitlines() if line.strip()
    ]
    results = run_commands(own_files, "\n".join(commands).replace("theirs/after-", "runs/first/models/"))
    assert own_files.results("runs/first/validate")["R"] == results["R"]


def test_a_users_own_strategy(project, monkeypatch):
    (project.folder / "hardest.py").write_text(blocks("docs/methods.md", "python")[0])
    monkeypatch.syspath_prepend(project.folder)
    assert run_commands(project, blocks("docs/methods.md", "sh")[0])["buffer"][0]["rows"]["law"] > 0
    listed = project.cpt("buffer", next((project.folder / "runs").iterdir())).out
    scores = [float(score) for score in re.findall(r'"law".*"confidence": ([\d.]+)', listed)]
    assert len(scores) > 2 and scores == sorted(scores)


def test_a_users_own_callback(project, monkeypatch):
    (project.folder / "counting.py").write_text(blocks("callbacks/README.md", "python")[0])
    monkeypatch.syspath_prepend(project.folder)
    command = blocks("callbacks/README.md", "sh")[1].strip()
    run_commands(project, f"{command} --trainer.max_steps 8")
    assert sum(run_commands(project, command)["rows"].values()) == 16 * 7


def test_the_metrics_example():
    exec(blocks("docs/results.md", "python")[0], {})


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_is_found_by_name_and_accepted(project, recipe):
    here = ["--model.name", project.config["model"]["name"], "--data.seq_len=16", "--trainer.accelerator=cpu"]
    finished = project.cpt("plan", "--config", recipe.stem, "--data.domains=[law.jsonl]", *here)
    batch_size = re.search(r"  batch_size: (\d+)", recipe.read_text())[1]
    assert f"steps of {batch_size} rows" in finished.out, finished.err


def test_the_stackable_files_run(project):
    names = [path.stem for path in sorted(ROOT.glob("callbacks/*.yaml"))]
    for name in names:
        assert f"`{name}`" in (ROOT / "callbacks/README.md").read_text()
        stacked = ["--config", name, "--config=time-limit"] if name == "device-stats" else ["--config", name]
        finished = project.cpt(*project.arguments(root=name, data__domains=project.domains(2, 2)), *stacked)
        assert finished.code == 0, finished.err
        assert {
            "time-limit": "08:00:00",
            "device-stats": "DeviceStats",
            "row-scores": "cpt.RowScores",
            "budget": "budget: 0.05",
            "lora": "lora_rank: 16",
        }.get(name, f": {name}\n") in (project.folder / name / "config.yaml").read_text()


def test_every_setting_is_documented_and_every_link_leads_somewhere():
    text = "".join(page.read_text() for page in PAGES)
    for kind in (
        cpt.ContinualLM,
        cpt.Domains,
        cpt.Domain,
        cpt.Replay,
        cpt.Evaluation,
        cpt.Exposure,
        cpt.Checkpoint,
    ):
        for name in inspect.signature(kind).parameters:
            assert re.search(rf"[`(.{{]{name}[`=:]", text), name
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], anchor


def test_the_wheel_runs_outside_the_checkout_with_its_recipes(project, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    subprocess.run(
        ["cp", "-r", "cpt", "configs", "callbacks", "pyproject.toml", "README.md", "LICENSE", source],
        cwd=ROOT,
        check=True,
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = set(wheel.namelist())
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("cpt/**/*.py")} <= packed
    assert {name.split("/")[0] for name in packed if "dist-info" not in name} == {"cpt"}
    finished = project.process(
        [CPT, *project.arguments(evaluation__report=True), "--config=core"],
        env={"PYTHONPATH": str(tmp_path / "site")},
    )
    assert finished.code == 0 and "cpt/recipes/callbacks/core.yaml" in packed, finished.err
