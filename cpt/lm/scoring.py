"""Scores evaluation text."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from cpt.data.windows import EvalSet, Windows
from cpt.lm.model import LanguageModel
from cpt.metrics.text import Totals


@dataclass
class WindowScores:
    """Sums for each window, from which any part of the text can be totalled."""

    nats: NDArray[np.float64]
    correct: NDArray[np.float64]
    targets: NDArray[np.int64]

    def totals(self, first_windows: int | None = None) -> Totals:
        return Totals(*(float(sums[:first_windows].sum()) for sums in vars(self).values()))

    def by_group(self, text: EvalSet) -> dict[str, Totals]:
        names = text.windows.store.group_names
        sums = [np.bincount(text.window_groups, values, len(names)) for values in vars(self).values()]
        totals = np.stack([*sums, text.group_bytes], axis=1).tolist()
        return {name: Totals(*row) for name, row in zip(names, totals, strict=True) if Totals(*row).targets}


@torch.no_grad()
def score_windows(
    lm: LanguageModel, windows: Windows, batch_tokens: int, advance: Callable[[int], object]
) -> WindowScores:
    scores = WindowScores(np.empty(len(windows)), np.empty(len(windows)), windows.lengths)
    was_training = lm.training
    score = lm.eval().scorer()
    for numbers, rows in windows.batches(batch_tokens):
        judged = score(rows).judged
        scores.nats[numbers] = judged.nats.cpu().double().sum(-1).numpy()
        scores.correct[numbers] = judged.correct.cpu().sum(-1).numpy()
        advance(rows.target_count)
    lm.train(was_training)
    return scores
