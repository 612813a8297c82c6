"""How well sensitivity predicts the real rise in a row's loss when the model is trained again without it."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchmetrics.functional import spearman_corrcoef

import cpt
from benchmarks import corpora
from cpt.data.rows import Rows
from cpt.lm.model import LanguageModel
from cpt.lm.pretrained import Pretrained
from cpt.replay.looks import Looker


def main() -> None:
    parser = corpora.arguments(__doc__)
    parser.add_argument("--rows", type=int, default=32, help="over all the domains")
    parser.add_argument("--steps", type=int, default=4, help="each on all the rows")
    options = parser.parse_args()
    cpt.keep_freed_memory()
    pretrained = Pretrained(options.model)
    with tempfile.TemporaryDirectory() as temporary:
        domains = [corpora.split(options.corpora, name, Path(temporary), 1) for name in corpora.DOMAINS]
        data = cpt.Domains(domains, seq_len=16, batch_size=options.rows // len(domains))
        data.prepare(pretrained, show_progress=False)
    rows = Rows.join([stage.batch(0).tasks[stage.name] for stage in data.plan.stages])
    base = LanguageModel(pretrained.load())

    def train(kind: str, without: int | None) -> tuple[torch.Tensor, list[Any]]:
        """Each row's final loss and, for the full run, its sensitivity after each step."""
        lm, looks = copy.deepcopy(base), []
        adam = torch.optim.Adam(lm.parameters(), lr=2e-5, betas=(0.9, 0.95), fused=True)
        optimizer = adam if kind == "adam" else torch.optim.SGD(lm.parameters(), lr=2e-5)
        kept = rows[[number for number in range(len(rows)) if number != without]]
        for _ in range(options.steps):
            (lm.scorer()(kept).objective / rows.target_count).backward()
            optimizer.step()
            optimizer.zero_grad()
            if without is None:
                looker = Looker(lm, len(rows), adam if kind == "adam" else None)
                looks.append(looker.look(rows, ["sensitivity"])["sensitivity"])
        with torch.no_grad():
            return lm.scorer()(rows).judged.nats.mean(-1), looks

    print("| optimizer | mean of the looks | last look | the row's loss |\n|---|---:|---:|---:|")
    for kind in ("adam", "sgd"):
        losses, looks = train(kind, None)
        rises = torch.stack([train(kind, row)[0][row] - losses[row] for row in range(len(rows))])
        predictions = [torch.tensor(np.mean(looks, 0)), torch.tensor(looks[-1]), losses]
        print(f"| {kind} |", *(f"{spearman_corrcoef(values.float(), rises):.2f} |" for values in predictions))


if __name__ == "__main__":
    main()
