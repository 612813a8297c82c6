"""Choices among a whole vocabulary, made block by block, which is many times faster than sorting it.

Logits are in bits here, since a CPU takes powers of 2 up to twice as fast as those of e.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128  # tokens
BITS_IN_A_NAT = math.log2(math.e)
SAFE_LOGIT = 60  # its power leaves half of float32's range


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
    best = blocks.amax(-1).topk(min(count, blocks.shape[1]), sorted=False).indices
    places = _rows_of(blocks, best).flatten(1).topk(count).indices
    return best.gather(1, places // BLOCK) * BLOCK + places % BLOCK


def draw_tokens(logits: Tensor, uniforms: Tensor) -> Tensor:
    """A token for each row, from two uniform numbers: one picks the block, and one the token in it.

    With one number, rounding in the logits would often tip a draw into the next rare token.
    The logits are used up.
    """
    exponentiate(logits, logits)
    blocks = _in_blocks(logits, 0.0)
    block = _pick(blocks.sum(-1).float(), uniforms[:, :1])
    return (block * BLOCK + _pick(_rows_of(blocks, block)[:, 0].float(), uniforms[:, 1:]))[:, 0]


def _in_blocks(values: Tensor, filler: float) -> Tensor:
    lacking = -values.shape[1] % BLOCK
    return (F.pad(values, (0, lacking), value=filler) if lacking else values).unflatten(1, (-1, BLOCK))


def _rows_of(blocks: Tensor, chosen: Tensor) -> Tensor:
    return blocks[torch.arange(len(blocks), device=blocks.device)[:, None], chosen]


def _pick(weights: Tensor, uniforms: Tensor) -> Tensor:
    # A triangular product, since CUDA has no deterministic `cumsum`.
    bounds = weights @ weights.new_ones(weights.shape[1], weights.shape[1]).triu()
    return ((bounds > uniforms * bounds[:, -1:]) & (weights > 0)).byte().argmax(-1, keepdim=True)
