"""How far each way of computing a gradient is from plain transformers in float64."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from tabulate import tabulate

import cpt
from benchmarks import corpora
from cpt.data.rows import PADDING, Rows
from cpt.lm.model import LanguageModel
from cpt.lm.precision import FLOAT32, MIXED, Precision
from cpt.lm.pretrained import Pretrained

LENGTH = 256


def of_matrices(model: Any) -> list[torch.Tensor]:
    return [parameter.grad for parameter in model.parameters() if parameter.ndim > 1]


def plain(name: str, rows: Rows, dtype: torch.dtype) -> list[torch.Tensor]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    logits = model(rows.inputs, position_ids=rows.positions, use_cache=False).logits.flatten(0, 1)
    F.cross_entropy(logits, rows.targets.flatten(), ignore_index=PADDING, reduction="sum").backward()
    return of_matrices(model)


def ours(name: str, rows: Rows, precision: Precision, may_sample: bool = False) -> list[torch.Tensor]:
    lm = LanguageModel(Pretrained(name).load())
    lm.use_precision(precision)
    lm.scorer(may_sample=may_sample)(rows).objective.backward()
    return of_matrices(lm.model)


def main() -> None:
    options = corpora.arguments(__doc__).parse_args()
    name, table = options.model, []
    cpt.keep_freed_memory()
    with tempfile.TemporaryDirectory() as temporary:
        data = cpt.Domains([corpora.split(options.corpora, "law", Path(temporary), 8)], seq_len=LENGTH)
        data.prepare(Pretrained(name), False)
        rows = data.corpus.training["law"].rows(np.arange(2)).to(torch.device("cpu"))
    true = plain(name, rows, torch.float64)
    ways = {
        "transformers, float32": lambda: plain(name, rows, torch.float32),
        "cpt, float32": lambda: ours(name, rows, FLOAT32),
        "cpt, float32 with a sampled tail": lambda: ours(name, rows, FLOAT32, may_sample=True),
        "cpt, float32 with a bf16 head": lambda: ours(name, rows, MIXED["bf16-mixed"][-1]),
    }
    for label, way in ways.items():
        errors = torch.tensor([(a - b).norm() / b.norm() for a, b in zip(way(), true, strict=True)])
        table.append([label, float(errors.mean()), float(errors.max())])
    print(tabulate(table, ["", "a matrix's error, on average", "at most"], "github", floatfmt=".3%"))


if __name__ == "__main__":
    main()
