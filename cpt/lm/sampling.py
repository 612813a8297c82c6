"""Rows of text that a model writes itself. Each depends on a key and its number, not on who writes it."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from cpt import ranks
from cpt.data.rows import Rows
from cpt.keyed import scramble
from cpt.lm.key_cache import make_room
from cpt.lm.lighter import weights_first
from cpt.lm.memory import sampling_batch
from cpt.lm.model import LanguageModel
from cpt.lm.scoring import frozen
from cpt.lm.tokenizer import TextTokenizer
from cpt.lm.vocabulary import draw_tokens

LONGEST_PIECE = 512  # tokens; a longer row packs several pieces, which are written side by side


@torch.no_grad()
def sample_rows(
    lm: LanguageModel,
    tokenizer: TextTokenizer,
    key: int,
    count: int,
    length: int,
    advance: Callable[[int], object] = int,
) -> Rows:
    """Drawn at temperature 1. A chat model's every other piece opens as a user's turn, which it fills in."""
    pieces_in_a_row = math.ceil(length / LONGEST_PIECE)
    steps = math.ceil(length / pieces_in_a_row)
    tokens = torch.full((count * pieces_in_a_row, steps + 1), -1)
    tokens[:, 0] = tokenizer.start
    if 0 < len(opening := tokenizer.chat_opening()) <= steps // 2:
        tokens[1::2, : len(opening)] = torch.tensor(opening)
    bits = scramble(key, np.arange(len(tokens) * steps * 2)) >> np.uint64(40)
    uniforms = torch.from_numpy(bits.astype(np.float32) / 2**24).view(len(tokens), steps, 2)

    # The batches are the same for any number of ranks, so that rounding is too.
    size = ranks.on_first(lambda: sampling_batch(lm, steps))
    batches = torch.arange(len(tokens)).tensor_split(math.ceil(len(tokens) / size))
    written = torch.zeros_like(tokens)
    in_float32_on_a_cpu = lm.model.device.type == "cpu" and lm.precision.body == torch.float32
    with frozen(lm), weights_first(lm.model) if in_float32_on_a_cpu else nullcontext():
        for numbers in ranks.in_turn(batches, None):
            if numbers is not None:
                written[numbers] = _fill_in(lm, tokenizer.size, tokens[numbers], uniforms[numbers], advance)
            elif lm.sharded:
                _fill_in(lm, tokenizer.size, tokens[:1], uniforms[:1], int)
    written = ranks.total(written)
    parts = written[:, :-1], written[:, 1:], torch.arange(steps).expand(len(written), -1)
    return Rows(*(part.reshape(count, -1)[:, :length].int() for part in parts))


def _fill_in(
    lm: LanguageModel, vocabulary: int, tokens: Tensor, uniforms: Tensor, advance: Callable[[int], object]
) -> Tensor:
    """Draws each token that is -1."""
    tokens, uniforms = tokens.to(lm.model.device), uniforms.to(lm.model.device)
    logits_of, cache = lm.next_logits(), None
    for step in range(uniforms.shape[1]):
        logits, cache = logits_of(tokens[:, 0 if cache is None else step : step + 1], cache)
        if step == 0 and lm.longest_own_attention:  # its attention is plain, and so is its use of the cache
            make_room(cache, uniforms.shape[1])
        logits[:, vocabulary:] = -math.inf  # an embedding may have more rows than there are tokens
        given = tokens[:, step + 1]
        tokens[:, step + 1] = given.where(given >= 0, draw_tokens(logits, uniforms[:, step]))
        advance(len(tokens) * ranks.count())
    return tokens.cpu()
