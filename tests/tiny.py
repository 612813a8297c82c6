"""Tiny random models of real architectures, and small texts, made offline."""

import json
import random
from functools import cache

import tokenizers
import torch
import transformers

from cpt.data.rows import PADDING, Rows

VOCABULARY = 320
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
GROUPED = {**SIZES, "num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt2": ("gpt2", {k: v for k, v in SIZES.items() if k != "intermediate_size"}),
    "neox": ("gpt_neox", SIZES),
    "llama": ("llama", {**GROUPED, "tie_word_embeddings": False}),
    "llama-tied": ("llama", {**GROUPED, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", GROUPED),
    "qwen3": ("qwen3", {**GROUPED, "head_dim": 8}),
    "gemma2": (
        "gemma2",
        {
            **GROUPED,
            "head_dim": 8,
            "final_logit_softcapping": 1.5,
            "attn_logit_softcapping": 0.1,
            "pad_token_id": 5,
        },
    ),
    "granite": ("granite", {**GROUPED, "logits_scaling": 4.0}),
    "cohere": ("cohere", GROUPED),
    "phi": ("phi", GROUPED),  # its head has a bias
    "mixtral": ("mixtral", {**GROUPED, "num_local_experts": 4, "router_aux_loss_coef": 0.5}),
    "opt": ("opt", {**SIZES, "ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.1, "pad_token_id": 5}),
    "bloom": ("bloom", {"vocab_size": VOCABULARY, "hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "mamba": (
        "mamba",
        {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    ),
    "roberta": ("roberta", {**SIZES, "is_decoder": True, "pad_token_id": 1}),  # its positions start at 2
    "bert": ("bert", SIZES),
}
ALPHABETS = {"law": "abcdefgh", "code": "ijklmnop", "verse": "qrstuvwx", "news": "aeiouyz"}


def text_of(topic, rng, words):
    lexicon = random.Random(topic)
    vocabulary = ["".join(lexicon.choices(ALPHABETS[topic], k=lexicon.randint(2, 6))) for _ in range(30)]
    return " ".join(rng.choices(vocabulary, k=words))


def documents(topic, count=80, seed=0):
    rng = random.Random(f"{topic}{seed}")
    groups = rng.choices(["common", "rare"], [4, 1], k=count)
    return [{"text": text_of(topic, rng, rng.randint(2, 30)), "group": group} for group in groups]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@cache
def tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator((d["text"] for topic in ALPHABETS for d in documents(topic)), trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def save_model(architecture, folder, **changes):
    kind, settings = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**settings, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at 0, which would hide a forgotten one
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def packed_rows(lengths_by_row, width, seed=0):
    """Random rows of documents with these lengths, and each document as (row, inputs, targets)."""
    generator = torch.Generator().manual_seed(seed)
    shape = (len(lengths_by_row), width)
    inputs, targets = (torch.randint(0, 24, shape, generator=generator) * 5 for _ in range(2))
    positions, pieces = torch.zeros(shape, dtype=torch.int64), []
    for row, lengths in enumerate(lengths_by_row):
        start = 0
        for length in lengths:
            positions[row, start:] = torch.arange(width - start)
            pieces.append((row, inputs[row, start : start + length], targets[row, start : start + length]))
            start += length
        targets[row, start:] = PADDING
    return Rows(inputs, targets, positions), pieces
