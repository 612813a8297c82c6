"""Keeps the base model's scores, for the many runs of a comparison."""

from collections.abc import Callable
from pathlib import Path

import torch
import xxhash
from filelock import FileLock
from safetensors.torch import load_file, save_file

from cpt import ranks
from cpt.data.windows import EvalSet
from cpt.disk import replacing
from cpt.lm.scoring import WindowScores


def cached_scores(
    folder: Path, model: object, text: EvalSet, score: Callable[[], WindowScores]
) -> WindowScores:
    """`model` must say all that the scores depend on, besides the text."""
    path = folder / f"{xxhash.xxh3_128_hexdigest(repr((model, text.digest)).encode())}.safetensors"
    if saved := ranks.on_first(lambda: path.exists() and load_file(path)):
        return WindowScores(text, saved["nats"].numpy(), saved["correct"].numpy(), saved["token_nats"])
    scores = score()
    sums = {name: torch.tensor(getattr(scores, name)) for name in ("nats", "correct")}

    def write() -> None:
        # Runs side by side may come to the same scores at once.
        with FileLock(folder / ".lock"), replacing(path) as unfinished:
            save_file({**sums, "token_nats": scores.token_nats}, unfinished)

    ranks.on_first(write)
    return scores
