"""Kills a run at random moments, again and again, and checks that it always ends bit for bit the same."""

import json
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import cpt.cli
from benchmarks import corpora

# Ranks fork from a server that has done the imports, so the kills land in the run and not in its start-up.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["cpt.command.training", "transformers.models.gpt2.modeling_gpt2"])
PROTECTIONS = ("protect_base", "predictions", "coupled_head", "shield", "regulate")


def rank_main(arguments: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)
    with log.open("a") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    sys.argv = ["cpt", "fit", *arguments]
    cpt.cli.main()


def attempt(
    arguments: list[str], ranks: int, log: Path, kill_after: float | None, rng: random.Random
) -> bool:
    """Whether the run reached its end."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = {
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(server.getsockname()[1]),
        }
    environments = [{**job, "LOCAL_RANK": str(rank)} if ranks > 1 else {} for rank in range(ranks)]
    processes = [PROCESSES.Process(target=rank_main, args=(arguments, each, log)) for each in environments]
    for process in processes:
        process.start()
    processes[0].join(kill_after)
    if processes[0].exitcode not in (None, 0):
        raise SystemExit(f"The run failed:\n{log.read_text()[-3000:]}")
    finished = processes[0].exitcode == 0
    for process in rng.sample(processes, ranks):
        process.join(30 if finished else 0)
        process.kill()
        process.join()
        time.sleep(rng.uniform(0, 0.05))  # the other ranks outlive it for a moment
    return finished


def outcome(root: Path) -> Any:
    results = json.loads((root / "results.json").read_text())
    del results["train"]["resumed_at"]
    return results, {path.parent.name: path.read_bytes() for path in root.glob("models/*/model.safetensors")}


def main() -> None:
    parser = corpora.arguments(__doc__)
    parser.add_argument("--kills", type=int, default=50, help="for each layout")
    parser.add_argument(
        "--layouts", nargs="+", default=["one", "ddp", "fsdp"], choices=["one", "ddp", "fsdp"]
    )
    options, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        domains = [
            {**corpora.split(options.corpora, name, folder, 2), "steps": 16} for name in corpora.DOMAINS[:3]
        ]
        # A tiny random model with a small vocabulary, so that saving and scoring fill much of a run.
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
        tokenizer = tokenizer.train_new_from_iterator([(folder / "law.eval.jsonl").read_text()], 500)
        tokenizer.save_pretrained(folder / "model")
        shape: dict[str, Any] = {
            "n_embd": 32,
            "n_layer": 2,
            "n_head": 2,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(tokenizer), **shape))
        model.save_pretrained(folder / "model")
        config = {
            "model": {"name": str(folder / "model"), "lr": 1e-3, "combiner": "pcgrad", "dropout": True},
            "data": {"domains": domains, "seq_len": 32, "batch_size": 7, "cache_dir": str(folder / "cache")},
            "replay": {"strategy": "hybrid", "fraction": 0.4, **dict.fromkeys(PROTECTIONS, True)},
            "evaluation": {"report": False},
            "checkpoint": {"every_steps": 3},
            "trainer": {"accelerator": "cpu", "enable_progress_bar": False},
        }
        for layout in options.layouts:
            ranks, log = 1 if layout == "one" else 2, folder / "log"
            common = ["--config", json.dumps(config), f"--trainer.devices={ranks}"]
            common += ["--trainer.strategy=fsdp2"] * (layout == "fsdp")
            for name in ("warm", "whole"):
                started = time.perf_counter()
                attempt(
                    [*common, f"--trainer.default_root_dir={folder / layout / name}"], ranks, log, None, rng
                )
            seconds, kills, runs, resumed = time.perf_counter() - started, 0, 0, set()
            while kills < options.kills:
                root, runs = folder / layout / str(runs), runs + 1
                arguments = [*common, f"--trainer.default_root_dir={root}"]
                while not attempt(arguments, ranks, log, rng.uniform(0.1, 0.5) * seconds, rng):
                    kills += 1
                if outcome(root) != outcome(folder / layout / "whole"):
                    raise SystemExit(f"{layout}: a run ended differently after {kills} kills.")
                resumed.update(json.loads((root / "results.json").read_text())["train"]["resumed_at"])
            print(f"{layout}: {kills} kills in {runs} runs, resumed at {len(resumed)} steps: all identical")


if __name__ == "__main__":
    main()
