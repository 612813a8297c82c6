"""Filling R and writing base rows, against plain transformers; and how long a checkpoint stalls a run."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from lightning import Trainer

import cpt
from benchmarks import corpora, limit, runs
from benchmarks.contenders.job import DEVICE
from cpt.data.module import domains_of
from cpt.data.rows import PADDING
from cpt.data.windows import EvalSet
from cpt.lm.precision import LOSS_TOLERANCE, has_fast_bf16
from cpt.lm.pretrained import Pretrained
from cpt.lm.sampling import sample_rows
from cpt.lm.scoring import score_windows
from cpt.module import ContinualLM

PLAIN_BATCH = 8  # the Trainer's, for evaluation


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


@torch.no_grad()
def plain_loss(model: Any, text: EvalSet) -> float:
    nats = correct = 0.0
    for numbers in text.batches(PLAIN_BATCH * int(text.lengths.max()), len(text.lengths)):
        rows = text.rows(numbers).to(model.device)
        logits, targets = model(rows.inputs).logits.flatten(0, 1).float(), rows.targets.flatten()
        nats += float(F.cross_entropy(logits, targets, ignore_index=PADDING, reduction="sum"))
        correct += float((logits.argmax(-1) == targets).sum())
    return nats / text.target_count


def plain_seconds(name: str, text: EvalSet, rows: int, length: int) -> tuple[float, float, float]:
    """To score and to sample, in bf16 where that is faster and its loss is true. Also float32's loss."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    (scoring, loss), bf16 = timed(lambda: plain_loss(model, text)), torch.autocast(DEVICE, torch.bfloat16)
    if has_fast_bf16(model.device):
        mixed, mixed_loss = timed(bf16(lambda: plain_loss(model, text)))
        if mixed < scoring and abs(mixed_loss - loss) <= LOSS_TOLERANCE:
            scoring, model = mixed, model.bfloat16()
    starts = torch.full((rows, 1), model.config.bos_token_id, device=DEVICE)
    options = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": True, "top_k": 0}
    return (
        scoring,
        timed(lambda: model.generate(starts, attention_mask=torch.ones_like(starts), **options).cpu())[0],
        loss,
    )


class Ours(cpt.Callback):
    def __init__(self, rows: int, length: int) -> None:
        self.rows, self.length = rows, length

    def on_run_ready(self, trainer: Trainer, module: ContinualLM) -> None:
        (text,), lm = domains_of(trainer).corpus.eval_sets.values(), module.lm
        self.scoring, scores = timed(
            lambda: score_windows(lm, text, len(text.lengths), module.scoring_tokens)
        )
        training = limit.operations(lm.model, self.length), limit.seconds_for_an_operation(lm.precision)
        self.least = text.target_count * np.dot(*training) / 3  # backward is the other two thirds
        self.loss = scores.totals().measures()["loss"]
        self.sampling, _ = timed(
            lambda: sample_rows(lm, module.pretrained.tokenizer, 0, self.rows, self.length)
        )


class TimedCheckpoint(cpt.Checkpoint):
    def on_step_settled(self, *args: Any) -> None:
        self.seconds, _ = timed(lambda: super(TimedCheckpoint, self).on_step_settled(*args))


def main() -> None:
    parser = corpora.arguments(__doc__)
    parser.add_argument("--seq_len", type=int, default=256)
    parser.add_argument("--documents", type=int, default=24, help="scored")
    parser.add_argument("--rows", type=int, default=32, help="written")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        domain = corpora.split(options.corpora, "law", Path(temporary), options.documents)
        data = {"domains": [{**domain, "steps": 1}], "seq_len": options.seq_len, "batch_size": 1}
        (domains := cpt.Domains(**data)).prepare(Pretrained(options.model), False)
        # The plain ones go first, since cpt's run tunes the whole process.
        scoring, sampling, loss = plain_seconds(
            options.model, domains.corpus.eval_sets["law"], options.rows, options.seq_len
        )
        ours, checkpoint = Ours(options.rows, options.seq_len), TimedCheckpoint()
        runs.fit({"name": options.model}, data, [ours, checkpoint])
    speed = f"{scoring / ours.scoring:.2f} x a plain loop ({ours.scoring:.1f} s)"
    speed += f", {ours.least / ours.scoring:.0%} of the limit"
    print(f"Filling R: {speed}; loss less float32's {ours.loss - loss:+.4f}")
    print(f"Sampling: {sampling / ours.sampling:.2f} x generate ({ours.sampling:.1f} s)")
    share = checkpoint.seconds / (60 * checkpoint.every_minutes)
    print(f"A checkpoint: {checkpoint.seconds:.2f} s, which is {share:.2%} of the default interval")


if __name__ == "__main__":
    main()
