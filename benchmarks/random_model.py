"""A random model of Llama 3.2 1B's shape, with a tokenizer and text to match, made offline."""

import json
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from numpy.typing import NDArray

NAME = "random-1b"
SHAPE = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
DOCUMENTS, MEDIAN_LENGTH = 1000, 1000


def make(folder: Path, device: str) -> tuple[str, str]:
    """The model's folder and the text's file."""
    words, rng = save_model(folder / NAME, SHAPE, device), np.random.default_rng(0)
    lengths = rng.lognormal(np.log(MEDIAN_LENGTH), 1, DOCUMENTS).astype(int) + 1
    texts = (text_of(words, length, rng) for length in lengths)
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(folder / NAME), str(folder / "text.jsonl")


def text_of(words: NDArray[np.str_], length: int, rng: np.random.Generator) -> str:
    return " ".join(words[rng.zipf(1.2, length) % len(words)])


def save_model(folder: Path, shape: dict[str, int], device: str) -> NDArray[np.str_]:
    """Gives the words of its tokenizer."""
    config = transformers.AutoConfig.for_model("llama", **shape, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    words = np.array(["<end>", "<unknown>", *(f"w{number}" for number in range(2, config.vocab_size))])
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words.tolist())}, "<unknown>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    return words[2:]
