"""Real processes against one: gloo on loopback, or NCCL where there are enough GPUs."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import pytest
import tiny
import torch
from hooks import given
from project import CPT, Project, wait

from cpt.replay.strategies import STRATEGIES

TWO = {"trainer__devices": 2, "trainer__accelerator": "cuda" if torch.cuda.device_count() >= 2 else "cpu"}
LAYOUTS = {"ddp": TWO, "fsdp": {**TWO, "trainer__strategy": "fsdp2"}}
COMBINERS = ["sum", "pcgrad", "agem"]
# A batch of 7 doesn't divide by the ranks, and the watch set below has one window, so a rank has none.
CASES = {
    **{name: ("llama-tied", name, COMBINERS[n % 3]) for n, name in enumerate(STRATEGIES)},
    "unpacked": ("bloom", "hybrid", "pcgrad"),
    "conv1d": ("gpt2", "sensitivity", "sum"),
    "auto-conv1d": ("gpt2", "auto", "sum"),
}
STOPPED = {"replay__strategy": "hybrid", "model__combiner": "pcgrad"}
STOPPED |= {
    f"replay__{name}": True for name in ("protect_base", "predictions", "coupled_head", "shield", "regulate")
}
GIVEN_BASE = {**STOPPED, "replay__base_data": "verse.jsonl"}  # another precision would sample other rows
LORA = {"model__lora_rank": 2, "replay__strategy": "auto"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_many(project, runs, ranks=2):
    (project.folder / "runs.json").write_text(json.dumps(runs))
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    finished = project.process(
        [*launcher, f"--nproc-per-node={ranks}", Path(__file__).with_name("many_runs.py"), "runs.json"]
    )
    assert finished.code == 0, finished.err
    return finished


def settings_of(case, model_folder):
    architecture, strategy, combiner = CASES[case]
    return {
        "model__name": str(model_folder(architecture)),
        "replay__strategy": strategy,
        "model__combiner": combiner,
        # The shield triples the rate. With seed 0, one weight's first gradient is all rounding.
        **({"model__lr": 1e-3, "seed_everything": 1} if case == "auto-conv1d" else {}),
    }


@pytest.fixture(scope="module")
def ran(tmp_path_factory, model_folder):
    project = Project(tmp_path_factory.mktemp("ranks"), model_folder("llama-tied"))
    tiny.write_jsonl(project.folder / "news.jsonl", [{"text": "short"}])
    project.fit("one-stopped", **STOPPED)
    project.fit("moved", trainer__max_steps=3, **STOPPED)
    runs = []
    for layout, devices in LAYOUTS.items():
        for case in CASES:
            runs.append(
                project.arguments(root=f"{layout}-{case}", **settings_of(case, model_folder), **devices)
            )
        runs.append(project.arguments(root=f"{layout}-whole", **STOPPED, **devices))
        parts = {"root": f"{layout}-parts", **STOPPED, **devices}
        runs.append(project.arguments(data__domains=project.domains(6, 6), trainer__max_steps=9, **parts))
        runs.append(project.arguments(**parts))
        moved = {"trainer__max_steps": 8 if layout == "ddp" else 13, "data__micro_batch_size": 1}
        runs.append(
            project.arguments(
                root="moved", model__activation_checkpointing=True, **moved, **STOPPED, **devices
            )
        )
        runs.append(project.arguments(root=f"{layout}-lora", **LORA, **devices))
        runs.append(project.arguments("validate", f"{layout}-whole", **devices))
        runs.append(
            project.arguments(root=f"{layout}-bf16", trainer__precision="bf16-mixed", **GIVEN_BASE, **devices)
        )
    project.errors = run_many(project, runs).err
    return project


@pytest.mark.parametrize("case", CASES)
def test_ddp_and_fsdp_give_the_one_device_result(ran, model_folder, case):
    ran.fit(f"one-{case}", **settings_of(case, model_folder))
    for layout in LAYOUTS:
        ran.assert_alike(f"one-{case}", f"{layout}-{case}")


def test_adapters_give_the_one_device_result(ran):
    ran.fit("one-lora", **LORA)
    for layout in LAYOUTS:
        ran.assert_alike("one-lora", f"{layout}-lora")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_resuming_and_appending_are_exact(ran, layout):
    ran.assert_identical(f"{layout}-whole", f"{layout}-parts")
    assert ran.results(f"{layout}-parts")["train"]["resumed_at"] == [9]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_validate_and_bf16(ran, layout):
    expected = ran.results("one-stopped")["R"]["loss"]
    for name, losses in ran.results(f"{layout}-whole/validate")["R"]["loss"].items():
        assert losses == pytest.approx(expected[name][:1])
    expected = ran.fit("one-given", **GIVEN_BASE)["R"]["loss"]
    torch.testing.assert_close(ran.results(f"{layout}-bf16")["R"]["loss"], expected, rtol=0, atol=0.03)
    assert "Warning" not in ran.errors


def test_a_run_moves_between_one_device_ddp_and_fsdp(ran):
    assert (ran.folder / "moved/checkpoints/step-00000013.shard-1-of-2").exists()
    assert ran.fit("moved", **STOPPED)["train"]["resumed_at"] == [3, 8, 13]
    ran.assert_alike("one-stopped", "moved")


def test_three_ranks_resume_exactly_though_their_sums_have_an_order(project):
    three = {"trainer__devices": 3, "trainer__accelerator": "cpu", "data__batch_size": 4}
    sharded = {**three, "trainer__strategy": "fsdp2", "model__combiner": "pcgrad"}
    runs = [project.arguments(root="whole", **three), project.arguments(trainer__max_steps=8, **three)]
    runs += [project.arguments(**three), project.arguments(root="uneven", trainer__max_steps=9, **sharded)]
    run_many(project, runs, ranks=3)
    project.assert_identical("whole", "run")
    for root in ("one", "uneven"):
        project.fit(root, data__batch_size=4, model__combiner="pcgrad")
    project.assert_alike("one", "uneven")


def test_two_nodes_through_the_shipped_script(ran):
    script = Path(__file__).parents[1] / "configs/torchrun.sh"
    environment = {"NODES": "2", "DEVICES": "1", "FIRST_NODE": "127.0.0.1", "PORT": str(free_port())}
    environment["PATH"] = f"{Path(CPT).parent}:{os.environ['PATH']}"
    arguments = ran.arguments(root="nodes", trainer__accelerator="cpu", **STOPPED)[1:]
    for finished in [
        wait(node) for node in [ran.start(["sh", script, *arguments], env=environment) for _ in range(2)]
    ]:
        assert finished.code == 0, finished.err
    ran.assert_alike("one-stopped", "nodes")


def test_two_nodes_as_slurm_starts_them(ran):
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NNODES": "2", "SLURM_LOCALID": "0"}
    job |= {
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NAME": "cpt",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    warned = given("Signal", name="SIGUSR1", step=16, rank=1)
    arguments = ran.arguments(
        root="slurm", trainer__accelerator="cpu", trainer__num_nodes=2, trainer__callbacks=warned, **STOPPED
    )
    tasks = [
        ran.start([CPT, *arguments], env={**job, "SLURM_PROCID": rank, "SLURM_NODEID": rank}) for rank in "01"
    ]
    assert [wait(task).code for task in tasks] == [138, 0]
    ran.assert_alike("one-stopped", "slurm")


def test_signals_to_one_rank_stop_all_and_lose_nothing(ran):
    def attempt(**signal):
        extra = {"trainer__callbacks": given("Signal", **signal)} if signal else {}
        process = ran.start(
            [CPT, *ran.arguments(root="signals", checkpoint__every_steps=5, **extra, **STOPPED, **TWO)]
        )
        finished = wait(process)
        for _ in range(100):
            try:
                os.killpg(process.pid, 0)
            except ProcessLookupError:
                return finished
            time.sleep(0.2)
        pytest.fail("A rank outlived the run.")

    stopped = attempt(name="SIGTERM", step=3, rank=1)
    assert stopped.code == 143 and stopped.err.count("SIGTERM after step 3") == 1
    assert attempt(name="SIGKILL", step=8, rank=1).code != 0
    assert attempt(name="SIGKILL", step=12, rank=0).code == -9
    finished = attempt()
    assert finished.code == 0 and finished.out.count("R: loss") == 1 and len(finished.err.splitlines()) == 2
    assert ran.results("signals")["train"]["resumed_at"] == [3, 6, 10]
    ran.assert_identical("ddp-whole", "signals")


def test_bad_data_on_one_node_stops_both(project, tmp_path_factory):
    other = Project(tmp_path_factory.mktemp("node"), project.config["model"]["name"])
    (other.folder / "code.jsonl").write_text('{"text": "cut sh')
    job = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [CPT, *project.arguments(trainer__accelerator="cpu", trainer__num_nodes=2)]
    first, second = (
        node.start(command, env={**job, "NODE_RANK": str(n)}) for n, node in enumerate([project, other])
    )
    wait(first).refuses("code.jsonl, line 1")
    assert "Traceback" not in wait(second).err
