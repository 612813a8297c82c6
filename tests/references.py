"""Slow, plain versions of what cpt computes, written with transformers alone."""

import math

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def plain_scores(folder, texts, seq_len):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    nats = correct = count = 0
    for text in texts:
        body = tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        tokens = torch.tensor([start, *body, tokenizer.eos_token_id])
        for inputs, targets in zip(tokens[:-1].split(seq_len), tokens[1:].split(seq_len), strict=True):
            logits = model(inputs[None]).logits[0]
            nats += F.cross_entropy(logits, targets, reduction="sum").item()
            correct += (logits.argmax(-1) == targets).sum().item()
            count += len(targets)
    size = sum(len(text.encode()) for text in texts)
    return {
        "loss": nats / count,
        "perplexity": math.exp(nats / count),
        "bits_per_byte": nats / math.log(2) / size,
        "accuracy": correct / count,
        "tokens": count,
    }


def nats_alone(model, inputs, targets):
    """One document's summed loss, with nothing else in the batch."""
    return F.cross_entropy(model(inputs[None], use_cache=False).logits[0], targets, reduction="sum")


def documents_in(rows):
    """The (inputs, targets) of each document in packed rows, without padding."""
    rows = rows.to(torch.device("cpu"))
    for inputs, targets, positions in zip(rows.inputs, rows.targets, rows.positions, strict=True):
        for span in torch.arange(len(inputs)).tensor_split(torch.where(positions == 0)[0][1:]):
            real = span[targets[span] >= 0]
            yield inputs[real], targets[real]
