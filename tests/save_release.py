"""`python tests/save_release.py NAME` saves a paused run under tests/released, with how it should end."""

import shutil
import sys
import tempfile
from pathlib import Path

import tiny
import yaml
from project import Project

with tempfile.TemporaryDirectory() as temporary:
    folder, saved = Path(temporary), Path(__file__).with_name("released") / sys.argv[1]
    tiny.save_model("llama-tied", folder / "model", hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    project = Project(folder, "model")
    project.config["model"]["lr"] = 0.02
    project.config["data"] |= {"domains": project.domains(8, 4), "seq_len": 24}
    project.config["replay"] |= {"strategy": "auto", "capacity": 4}
    project.config["trainer"]["logger"] = False
    (folder / "run.yaml").write_text(yaml.safe_dump(project.config | {"exposure": {"canaries": 1}}))
    project.fit("expected")
    project.fit(trainer__max_steps=10)
    unneeded = shutil.ignore_patterns(".lock", "expected", "verse.jsonl", "step-00000008.ckpt")
    shutil.copytree(folder, saved, ignore=unneeded)
    (saved / "expected").mkdir()
    shutil.copy(folder / "expected/results.json", saved / "expected")
