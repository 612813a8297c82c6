"""The CPU's attention kernels, against a dense mask."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpt.lm import attention, cpu_flash

LENGTH = 24
CUTS = st.lists(st.sets(st.integers(1, LENGTH - 1)), min_size=1, max_size=3)


def inputs(cuts, key_heads):
    """Queries, keys and values, and the column where each position's document begins."""
    torch.manual_seed(len(cuts))
    parts = [torch.randn(len(cuts), LENGTH, heads, 8).transpose(1, 2) for heads in (4, key_heads, key_heads)]
    firsts = [[max(cut for cut in {0, *row} if cut <= n) for n in range(LENGTH)] for row in cuts]
    return [part.requires_grad_() for part in parts], torch.tensor(firsts)


def dense(query, key, value, firsts):
    key, value = (part.repeat_interleave(4 // part.shape[1], 1) for part in (key, value))
    seen = (firsts[:, :, None] == firsts[:, None]).tril()[:, None]
    return ((0.3 * query @ key.mT).where(seen, -torch.inf).softmax(-1) @ value).transpose(1, 2)


@given(CUTS, st.sampled_from([1, 2, 4]), st.integers(1, 30))
def test_documents_are_kept_apart_wherever_they_begin(cuts, key_heads, size):
    (query, key, value), firsts = parts, _ = inputs(cuts, key_heads)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_flash, "LONGEST_GROUP", size)
        patch.setattr(attention, "BLOCK", size)
        found = (
            dense(*parts, firsts),
            cpu_flash.attend(*parts, firsts, 0.3)[0].transpose(1, 2),
            attention._in_blocks(0.3 * query, key, value, attention.Documents(firsts, None, True)),
        )
        back = torch.randn(found[0].shape)
        expected, *others = ((mixed, torch.autograd.grad(mixed, parts, back)) for mixed in found)
    for other in others:
        torch.testing.assert_close(other, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_compiler_is_told_the_truth_about_the_operator(dtype):
    parts, firsts = inputs([{3, 9}, set()], 2)
    torch.library.opcheck(
        cpu_flash.attend, (*(part.detach().to(dtype).requires_grad_() for part in parts), firsts, 0.3)
    )
