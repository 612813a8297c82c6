"""Choices among a whole vocabulary, made block by block, which is many times faster than sorting it.

Logits are in bits here, since a CPU takes powers of 2 up to twice as fast as those of e.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128  # tokens
BITS_IN_A_NAT = math.log2(math.e)
SAFE_LOGIT = 60  # its power leaves half of float32's range
SAMPLED_SHARE, FEWEST_SAMPLED = 1 / 6, 4096  # tokens, for the tail's gradient


def exponentiate(logits: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax without its division. Gives each row's maximum, and the shift that kept it in range."""
    best = logits.amax(-1)
    # Centred logits seldom need a shift. Only a CPU can find that out without waiting.
    shifted = not (logits.is_cpu and (best.abs() < SAFE_LOGIT).all())
    torch.exp2(torch.sub(logits, best[:, None], out=out) if shifted else logits, out=out)
    return best.float(), best.float() * shifted


def top_tokens(logits: Tensor, count: int) -> Tensor:
    """Each row's likeliest tokens, best first. They all lie in the blocks with the highest maxima."""
    blocks = _in_blocks(logits, -math.inf)
    best = _of_each_block(torch.amax, blocks).topk(min(count, blocks.shape[1]), sorted=False).indices
    places = _rows_of(blocks, best).flatten(1).topk(count).indices
    return best.gather(1, places // BLOCK) * BLOCK + places % BLOCK


def draw_tokens(logits: Tensor, uniforms: Tensor) -> Tensor:
    """A token for each row, from two uniform numbers: one picks the block, and one the token in it.

    With one number, rounding in the logits would often tip a draw into the next rare token.
    The logits are used up.
    """
    exponentiate(logits, logits)
    blocks = _in_blocks(logits, 0.0)
    block = _pick(_of_each_block(torch.sum, blocks).float(), uniforms[:, :1])
    return (block * BLOCK + _pick(_rows_of(blocks, block)[:, 0].float(), uniforms[:, 1:]))[:, 0]


def repays_sampling(vocabulary: int) -> bool:
    return vocabulary >= 2 * FEWEST_SAMPLED


def sample_tail(shares: Tensor, errors: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Some tokens, and their columns of `shares`, scaled so that a sum over them is unbiased.

    Tokens that carry much of the positions' `errors` are certain, and the rest are drawn in proportion.
    This is priority sampling (Duffield, Lund and Thorup, 2007).
    """
    masses, count = errors.abs() @ shares, max(FEWEST_SAMPLED, int(SAMPLED_SHARE * shares.shape[1]))
    luck = 1 - torch.rand(len(masses), generator=torch.Generator().manual_seed(seed))
    priorities, tokens = (masses / luck).topk(count + 1)
    tokens, bar = tokens[:-1], priorities[-1]
    scales = torch.where(masses[tokens] >= bar, 1, bar / masses[tokens])
    return tokens, F.embedding(tokens, shares.T).mul_(scales[:, None]).T


def _in_blocks(values: Tensor, filler: float) -> Tensor:
    if (lacking := -values.shape[1] % BLOCK) and values.is_contiguous():
        values = F.pad(values, (0, lacking), value=filler)
    elif lacking:
        values = F.pad(values.T, (0, 0, 0, lacking), value=filler).T
    return values.unflatten(1, (-1, BLOCK))


def _of_each_block(reduce: Callable[[Tensor, int], Tensor], blocks: Tensor) -> Tensor:
    """Where the logits lie token by token, torch is ten times as fast if the result does too."""
    return reduce(blocks, 2) if blocks.is_contiguous() else reduce(blocks.permute(1, 2, 0), 1).T


def _rows_of(blocks: Tensor, chosen: Tensor) -> Tensor:
    return blocks[torch.arange(len(blocks), device=blocks.device)[:, None], chosen]


def _pick(weights: Tensor, uniforms: Tensor) -> Tensor:
    # A triangular product, since CUDA has no deterministic `cumsum`.
    bounds = weights @ weights.new_ones(weights.shape[1], weights.shape[1]).triu()
    return ((bounds > uniforms * bounds[:, -1:]) & (weights > 0)).byte().argmax(-1, keepdim=True)
