"""Runs the command as a user would, in a folder of their own."""

import contextlib
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from safetensors.torch import load_file

import cpt.cli

CPT = str(Path(sys.executable).with_name("cpt"))


@dataclass
class Finished:
    code: int
    out: str
    err: str

    def refuses(self, *words):
        """A short message that names the cause, and exit code 2."""
        message = self.err[self.err.rindex("cpt: ") :] if "cpt: " in self.err else ""
        assert self.code == 2, self.err
        assert 1 <= len(message.splitlines()) <= 2 and "Traceback" not in self.err, self.err
        for word in words:
            assert str(word) in message, message
        return True


class Project:
    """A folder with texts and a config, in which commands run as a user would run them."""

    def __init__(self, folder, model):
        self.folder = folder
        for topic in tiny.ALPHABETS:
            tiny.write_jsonl(folder / f"{topic}.jsonl", tiny.documents(topic, 12 if topic == "news" else 120))
        self.config = {
            "model": {"name": str(model), "lr": 3e-3},
            "data": {
                "seq_len": 16,
                "batch_size": 7,
                "watch": ["news.jsonl"],
                "domains": self.domains(6, 6, 4),
            },
            "replay": {"strategy": "uniform", "fraction": 0.4, "capacity": 24},
            "evaluation": {"lca_steps": 2, "report": False},
            "trainer": {"precision": "32-true", "devices": 1, "enable_progress_bar": False},
        }
        (folder / "run.yaml").write_text(yaml.safe_dump(self.config))

    @staticmethod
    def domains(*steps):
        return [
            {"path": f"{topic}.jsonl", "steps": n} for topic, n in zip(tiny.ALPHABETS, steps, strict=False)
        ]

    def arguments(self, command="fit", root="run", **settings):
        """`model__lr=1` stands for `--model.lr=1`."""
        settings = {**({"trainer__default_root_dir": root} if root else {}), **settings}
        flags = {
            key.replace("__", "."): v if isinstance(v, str) else json.dumps(v) for key, v in settings.items()
        }
        return [command, "--config", "run.yaml", *(f"--{key}={value}" for key, value in flags.items())]

    def cpt(self, *arguments):
        """Runs the command in this process, which spares the imports."""
        out, err, code = io.TextIOWrapper(io.BytesIO(), encoding="utf-8"), io.StringIO(), 0
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            patch.chdir(self.folder)
            patch.setattr(sys, "argv", ["cpt", *map(str, arguments)])
            patch.setattr(os, "environ", dict(os.environ))
            try:
                cpt.cli.main()
            except SystemExit as stop:
                code = stop.code
        out.flush()
        return Finished(code, out.buffer.getvalue().decode(), err.getvalue())

    def attempt(self, command="fit", root="run", **settings):
        return self.cpt(*self.arguments(command, root, **settings))

    def fit(self, root="run", **settings):
        finished = self.attempt("fit", root, **settings)
        assert finished.code == 0, finished.err
        return self.results(root)

    def start(self, command, **options):
        """A real process, in a group of its own."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **options.pop("env", {})}
        return subprocess.Popen(
            command, cwd=self.folder, env=environment, start_new_session=True, **pipes, **options
        )

    def process(self, command, **options):
        return wait(self.start(command, **options))

    def results(self, root="run"):
        return json.loads((self.folder / root / "results.json").read_text())

    def weights(self, root="run"):
        last = self.results(root)["stages"][-1]
        return load_file(self.folder / root / "models" / last / "model.safetensors")

    def assert_identical(self, first, second):
        torch.testing.assert_close(self.weights(first), self.weights(second), rtol=0, atol=0)
        one, other = self.results(first), self.results(second)
        del one["train"]["resumed_at"], other["train"]["resumed_at"]
        assert one == other

    def assert_alike(self, first, second):
        """Equal up to rounding, which Adam magnifies in weights whose gradient is all but 0."""
        one, other = self.results(first), self.results(second)
        torch.testing.assert_close(one["R"]["loss"], other["R"]["loss"], rtol=0, atol=1e-4)
        torch.testing.assert_close(one["conflict"], other["conflict"], rtol=1e-2, atol=1e-4)
        assert [entry["rows"] for entry in one["buffer"]] == [entry["rows"] for entry in other["buffer"]]
        assert (one["eval_tokens"], one["train"]["tokens"]) == (
            other["eval_tokens"],
            other["train"]["tokens"],
        )
        assert one["metrics"]["mica"] == pytest.approx(other["metrics"]["mica"], abs=0.005)
        matrices = [{k: v for k, v in self.weights(root).items() if v.ndim > 1} for root in (first, second)]
        torch.testing.assert_close(*matrices, rtol=0, atol=3e-4)


def wait(process, seconds=400):
    try:
        out, err = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        pytest.fail(f"It hung: {process.communicate()[1]}")
    return Finished(process.returncode, out, err)
