"""The stretches of evaluation text whose loss rose most since the model knew them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from cpt.data.windows import EvalSet
from cpt.report.measurements import Measurements

PASSAGE_TOKENS = 64
MOST_OF_A_SET = 2

Decode = Callable[[Sequence[int]], str]


def most_forgotten(
    measured: Measurements, sets: dict[str, EvalSet], decode: Decode, count: int
) -> list[dict[str, Any]]:
    """Each has its set, its mean rise, and its text in pieces with the rise of each."""
    found = []
    for name, known in measured.known.items():
        rises = (measured.latest[name].float() - known.float()).nan_to_num(0, 0, 0)
        width = min(PASSAGE_TOKENS, rises.shape[1])
        sums, starts = F.avg_pool1d(rises[:, None], width, stride=1)[:, 0].max(1)
        for window in torch.argsort(-sums, stable=True)[:MOST_OF_A_SET].tolist():
            span = slice(int(starts[window]), int(starts[window]) + width)
            tokens = sets[name].rows(np.array([window])).targets[0, span].tolist()
            values = rises[window, span].tolist()[: len(tokens)]
            if sums[window] > 0:
                pieces = list(_pieces(tokens, values, decode))
                found.append((float(sums[window]), {"set": name, "rise": np.mean(values), "pieces": pieces}))
    return [passage for _, passage in sorted(found, key=lambda pair: -pair[0])[:count]]


def _pieces(tokens: list[int], rises: list[float], decode: Decode) -> Iterator[tuple[str, float]]:
    """A token decoded alone can lose its space or be half of a character, so prefixes are decoded."""
    shown, first = 0, 0
    for end in range(1, len(tokens) + 1):
        text = decode(tokens[:end])
        if not text.endswith("\ufffd") or end == len(tokens):
            yield text[shown:], round(sum(rises[first:end]), 2)
            shown, first = len(text), end
