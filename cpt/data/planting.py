"""Writes short documents over the openings of rows."""

from collections.abc import Sequence

import torch

from cpt.data.rows import PADDING, Rows


def plant_(row: Rows, documents: Sequence[Sequence[int]]) -> None:
    """`row` is a view of one row. Each document is its start token, its tokens and EOS."""
    end = 0
    for document in documents:
        start, end, tokens = end, end + len(document) - 1, torch.tensor(document)
        row.inputs[start:end], row.targets[start:end] = tokens[:-1], tokens[1:]
        row.positions[start:end] = torch.arange(end - start)
    # What is left of the document that was there must not see them, so it counts its positions anew.
    rest = row.positions[end:]
    rest.copy_(rest.minimum(torch.arange(len(rest))))


def one_to_a_row(documents: Sequence[Sequence[int]]) -> Rows:
    shape = len(documents), max(map(len, documents)) - 1
    rows = Rows(
        torch.zeros(shape).int(), torch.full(shape, PADDING).int(), torch.arange(shape[1]).repeat(shape[0], 1)
    )
    for number, document in enumerate(documents):
        plant_(rows[number], [document])
    return rows
