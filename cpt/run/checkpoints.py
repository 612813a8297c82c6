"""Checkpoint files: atomic, versioned, free of pickled code, and the same for any number of devices.

A checkpoint is one file. With a sharded model, each further rank adds a file of its slices, and the main
file is written last.
"""

import pickle
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from cpt import ranks
from cpt.disk import UNFINISHED, replacing
from cpt.errors import UserError, first_line, require

FORMAT = 2
NAME = re.compile(r"step-(\d+)\.")


class Damaged(UserError):
    """A checkpoint that isn't whole."""


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.ckpt"


def step_of(path: Path) -> int | None:
    match = NAME.match(path.name)
    return int(match[1]) if match else None


def newest_first(folder: Path) -> list[Path]:
    found = [(step, path) for path in folder.glob("step-*.ckpt") if (step := step_of(path)) is not None]
    return [path for _, path in sorted(found, reverse=True)]


def save(path: Path, state: dict[str, Any], model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Every rank must call it."""
    tensors = {"state_dict": model.state_dict(), "optimizer_states": optimizer.state_dict()["state"]}
    sharded = any(isinstance(tensor, DTensor) for tensor in tensors["state_dict"].values())

    def own(named: dict[str, Tensor]) -> dict[str, Tensor]:
        first = ranks.rank() == 0
        return {
            name: ranks.local(value) for name, value in named.items() if first or isinstance(value, DTensor)
        }

    moments = {number: own(named) for number, named in tensors["optimizer_states"].items()}
    part = {"state_dict": own(tensors["state_dict"]), "optimizer_states": [{"state": moments}]}
    shards = ranks.count() if sharded else 1
    with ranks.together():
        if 0 < ranks.rank() < shards:
            _write(_shard_path(path, ranks.rank(), shards), part)
    ranks.on_first(lambda: _write(path, {**state, **part, "shards": shards}))


def verify(path: Path) -> None:
    """Reads every byte against its checksum, which `torch.load` doesn't do."""
    _verify_file(path)
    for shard in _shard_paths(path, read(path)):
        _verify_file(shard)


def read(path: Path) -> dict[str, Any]:
    state = _read_file(path)
    require(isinstance(state, dict) and "cpt" in state, f"{path} isn't a checkpoint of cpt.")
    require(state["cpt"]["format"] <= FORMAT, f"{path} was saved by a newer cpt. Upgrade to read it.")
    return state


def restore(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Loads the weights and Adam's moments. The optimizer's settings stay those of this run."""
    main = read(path)
    parts = [main, *map(_read_file, _shard_paths(path, main))]
    for name, tensor in model.state_dict().items():
        _fill(tensor, [part["state_dict"].get(name) for part in parts])
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for number, saved in main["optimizer_states"][0]["state"].items():
        parameter = parameters[number]
        state = optimizer.state[parameter] = {"step": saved["step"].to(parameter.device, copy=True)}
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = torch.empty_like(parameter)
            _fill(state[name], [part["optimizer_states"][0]["state"][number][name] for part in parts])


def prune(folder: Path, newest: int, count: int, spared: int | None) -> None:
    """Keeps `count` checkpoints up to step `newest`, and that of step `spared`. Later ones are left alone."""
    steps = [step for path in newest_first(folder) if (step := step_of(path)) is not None and step <= newest]
    kept = {*steps[:count], spared}
    for path in sorted(folder.iterdir()):  # a main file sorts before its shards, and so goes first
        step = step_of(path)
        if path.name.endswith(UNFINISHED) or (step is not None and step < newest and step not in kept):
            path.unlink()


def _fill(tensor: Tensor, slices: Iterable[Tensor | None]) -> None:
    """Copies in this rank's rows, from slices that any number of ranks saved."""
    own, saved = ranks.local(tensor), [piece for piece in slices if piece is not None]
    if own.ndim == 0:
        own.copy_(saved[0])
        return
    start = ranks.first_row(tensor)
    for piece in saved:
        first, last = max(start, 0), min(start + len(own), len(piece))
        if first < last:
            own[first - start : last - start].copy_(piece[first:last])
        start -= len(piece)


def _shard_path(path: Path, rank: int, shards: int) -> Path:
    return path.with_suffix(f".shard-{rank}-of-{shards}")


def _shard_paths(path: Path, main: dict[str, Any]) -> list[Path]:
    shards = main.get("shards", 1)  # Lightning's own ModelCheckpoint doesn't say
    return [_shard_path(path, rank, shards) for rank in range(1, shards)]


def _write(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as unfinished, unfinished.open("wb") as stream:
        try:
            torch.save(state, stream)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own
            raise error.__context__ or error from None


def _verify_file(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            fault = archive.testzip() and "a checksum is wrong"
    except Exception as error:  # damage can surface as almost anything
        fault = getattr(error, "strerror", None) or first_line(error)
    if fault:
        raise Damaged(f"{path} is damaged ({fault}).")


def _read_file(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds pickled objects, which cpt doesn't load.") from error
    except RuntimeError as error:
        raise Damaged(f"{path} is damaged ({first_line(error)}).") from error
