"""LitGPT's model, compiled, in a bare loop with fused AdamW. It needs `pip install --no-deps litgpt`."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from litgpt import GPT, Config
from litgpt.scripts.convert_hf_checkpoint import copy_weights_gpt_neox, copy_weights_hf_llama

from benchmarks.contenders.job import DEVICE, Job, Stopwatch, tune_process


def load(name: str, seq_len: int) -> Any:
    config, converted = Config.from_name(Path(name).name, block_size=seq_len), {}  # type: ignore[var-annotated]
    weights = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).state_dict()
    if config.mlp_class_name == "LLaMAMLP":
        copy_weights_hf_llama(config, {}, converted, weights)
    else:
        copy_weights_gpt_neox(
            config, converted, {k.replace("lm_head", "embed_out"): v for k, v in weights.items()}
        )
    model = GPT(config)
    model.load_state_dict(converted)
    if torch.equal(model.lm_head.weight, model.transformer.wte.weight):
        model.lm_head.weight = model.transformer.wte.weight
    return model.to(DEVICE)


@torch.compile(dynamic=False)
def mean_loss(logits: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), F.pad(rows[:, 1:], (0, 1), value=-100).flatten())


def main() -> None:
    (job, _), watch = Job.given(), Stopwatch()
    tune_process()
    model = load(job.model, job.seq_len)
    for block in model.transformer.h:
        block.compile(dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    for batch in torch.load("blocks.pt").to(DEVICE).split(job.batch_size):
        total = torch.zeros((), device=DEVICE)
        for rows in batch.split(job.peer_micro_batch_size):
            with torch.autocast(DEVICE, torch.bfloat16, job.bf16):
                loss = mean_loss(model(rows), rows) * len(rows) / len(batch)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        watch.lap(loss=float(total))


if __name__ == "__main__":
    main()
