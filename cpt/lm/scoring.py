"""Scores text without training on it, shared out among the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from cpt import ranks
from cpt.data.rows import Rows
from cpt.data.windows import EvalSet
from cpt.lm.memory import even_size
from cpt.lm.model import LanguageModel
from cpt.metrics.text import Totals

Numbers = NDArray[np.int64]
PREDICTED_TOKENS = 32
PREDICTED_AT_ONCE = 2**19  # positions, since the ranks exchange their predictions on the device
DETAILED_TOKENS, DETAILED_WINDOWS = 2**15, 512  # of each set, for the most forgotten passages


@dataclass
class WindowScores:
    """Sums for each of a text's leading windows, from which any part of them can be totalled."""

    text: EvalSet
    nats: NDArray[np.float64]
    correct: NDArray[np.float64]
    token_nats: Tensor  # of the first windows, by position

    def totals(self, windows: int | None = None) -> Totals:
        parts = self.nats, self.correct, self.text.lengths[: len(self.nats)]
        return Totals(*(float(values[:windows].sum()) for values in parts))

    def by_group(self) -> dict[str, Totals]:
        text, names = self.text, self.text.group_names.tolist()
        sums = [
            np.bincount(text.groups, values, len(names)) for values in (self.nats, self.correct, text.lengths)
        ]
        totals = (Totals(*row) for row in np.stack([*sums, text.group_bytes], axis=1).tolist())
        return {name: group for name, group in zip(names, totals, strict=True) if group.targets}


def score_windows(
    lm: LanguageModel, text: EvalSet, windows: int, batch_tokens: int, advance: Callable[[int], object] = int
) -> WindowScores:
    detailed = min(windows, text.windows_holding(DETAILED_TOKENS), DETAILED_WINDOWS)
    token_nats = torch.zeros(detailed, int(text.lengths.max()))
    with frozen(lm), torch.no_grad():
        score = lm.scorer()

        def measure(numbers: Numbers, rows: Rows) -> Tensor:
            judged = score(rows).judged
            (early,) = np.nonzero(numbers < detailed)
            nats = judged.nats.cpu()[torch.from_numpy(early), : token_nats.shape[1]]
            token_nats[torch.from_numpy(numbers[early]), : nats.shape[1]] = nats
            advance(rows.target_count * ranks.count())
            return torch.stack([judged.nats.cpu().double().sum(-1), judged.correct.cpu().sum(-1)], -1)

        sums = share_out(text.batches(batch_tokens, windows), text.rows, measure).numpy()
    return WindowScores(text, sums[:, 0], sums[:, 1], ranks.total(token_nats).half())


def measure_rows(lm: LanguageModel, rows: Rows, batch_rows: int, measure: Callable[[Rows], Tensor]) -> Tensor:
    """`measure` of every row, on every rank."""
    size = even_size(len(rows), batch_rows)
    batches = np.array_split(np.arange(len(rows)), range(size, len(rows), size))
    with frozen(lm):
        return share_out(
            batches, lambda numbers: rows[torch.from_numpy(numbers)], lambda _, batch: measure(batch)
        )


@torch.no_grad()
def summed_losses(lm: LanguageModel, rows: Rows, batch_rows: int) -> Tensor:
    score = lm.scorer()
    return measure_rows(lm, rows, batch_rows, lambda batch: score(batch).judged.nats.cpu().double().sum(-1))


@torch.no_grad()
def with_predictions(
    lm: LanguageModel, rows: Rows, batch_rows: int, advance: Callable[[int], object] = int
) -> Rows:
    """The rows with the model's likeliest tokens at each position, and their probabilities."""
    predict = lm.predictor(PREDICTED_TOKENS)

    def measure(batch: Rows) -> Tensor:
        advance(batch.target_count * ranks.count())
        found = torch.stack(predict(batch))  # float32 holds a token's number exactly
        return F.pad(found, (0, 0, 0, rows.inputs.shape[1] - found.shape[2])).movedim(0, -1)

    parts = []
    for part in rows.split(max(ranks.count(), PREDICTED_AT_ONCE // rows.inputs.shape[1])):
        likeliest, probabilities = measure_rows(lm, part, batch_rows, measure).unbind(-1)
        parts.append(replace(part, likeliest=likeliest.int(), probabilities=probabilities.half()))
    return Rows.join(parts)


def share_out(
    batches: list[Numbers], rows_of: Callable[[Numbers], Rows], measure: Callable[[Numbers, Rows], Tensor]
) -> Tensor:
    """Each rank measures its batches. The results are put together by row number, each counted once."""
    results = None
    for numbers in ranks.in_turn(batches, idle=np.empty(0, np.int64)):
        values = measure(numbers, rows_of(numbers) if len(numbers) else Rows.blank()).cpu()
        if results is None:
            results = values.new_zeros(sum(map(len, batches)), *values.shape[1:])
        results[torch.from_numpy(numbers)] = values[: len(numbers)]
    assert results is not None
    return ranks.total(results)


@contextmanager
def frozen(lm: LanguageModel) -> Iterator[None]:
    """Without dropout, and left as it was found."""
    was_training = lm.training
    lm.eval()
    try:
        with torch.autocast(
            lm.model.device.type, enabled=False
        ):  # Lightning's, which isn't the probe's choice
            yield
    finally:
        lm.rest()
        lm.train(was_training)
