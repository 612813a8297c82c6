"""How many tokens to run at once."""

import torch

from cpt import ranks
from cpt.lm.model import LanguageModel

CPU_CACHE_BYTES = 2**30  # of keys and values, in sampling
CPU_SHARE, FEWEST_CPU_BYTES = 0.3, 2**28  # for activations, beside what the weights and the optimizer take
CPU_TOKENS = 2048  # larger micro-batches are no faster on a CPU
QUICK_CPU_TOKENS = 1024  # smaller ones are slower, so these may take as much as the weights and the optimizer
GPU_SHARE = 0.5  # of the memory that the weights and the optimizer leave
BYTES_FOR_A_PARAMETER = 18  # float32 weight, gradient and two moments, and a 16-bit copy
BYTES_FOR_A_UNIT = 80  # what a layer keeps for backward, for each token and unit of its width
BYTES_FOR_A_LOGIT = 20
MOST_SAMPLED_ON_A_CPU, MOST_SAMPLED_ON_A_GPU = 256, 2048  # pieces at once


def sampling_batch(lm: LanguageModel, length: int) -> int:
    """Pieces of this length whose keys and values fit at once."""
    model, config = lm.model, lm.model.config.get_text_config()
    width = getattr(config, "hidden_size", model.get_input_embeddings().weight.shape[1])
    heads = getattr(config, "num_key_value_heads", None)
    if isinstance(heads, int) and not hasattr(config, "kv_lora_rank"):
        width = heads * (getattr(config, "head_dim", None) or width // config.num_attention_heads)
    piece_bytes = 2 * 4 * width * getattr(config, "num_hidden_layers", 1) * length
    if model.device.type != "cuda":
        return max(1, min(MOST_SAMPLED_ON_A_CPU, CPU_CACHE_BYTES // piece_bytes))
    return max(1, min(MOST_SAMPLED_ON_A_GPU, int(_spare_bytes(lm) / piece_bytes)))


def _spare_bytes(lm: LanguageModel) -> float:
    memory = torch.cuda.get_device_properties(lm.model.device).total_memory
    return GPU_SHARE * (memory - _weight_bytes(lm))


def _weight_bytes(lm: LanguageModel) -> int:
    return BYTES_FOR_A_PARAMETER * sum(ranks.local(parameter).numel() for parameter in lm.parameters())


def even_size(rows: int, most: int) -> int:
    """A micro-batch of up to `most` that divides a rank's share of the rows, unless all such are small."""
    share = -(-rows // ranks.count())
    most = min(most, share)
    return next((size for size in range(most, most * 3 // 5, -1) if share % size == 0), most)


def micro_batch_tokens(lm: LanguageModel, row_length: int) -> int:
    """From the sizes of the model and the device, never from what is free now, so that runs repeat."""
    model = lm.model
    vocabulary, width = model.get_input_embeddings().weight.shape
    config = model.config.get_text_config()
    width, layers = getattr(config, "hidden_size", width), getattr(config, "num_hidden_layers", 1)
    layer_bytes = width * BYTES_FOR_A_UNIT
    if config._attn_implementation == "eager":  # it keeps the attention weights
        layer_bytes += getattr(config, "num_attention_heads", 0) * row_length * BYTES_FOR_A_LOGIT
    token_bytes = (
        4 * width * layers + layer_bytes if model.is_activation_checkpointing else layers * layer_bytes
    )
    if lm.logit_map is None:
        token_bytes += vocabulary * BYTES_FOR_A_LOGIT

    if model.device.type != "cuda":
        weights = _weight_bytes(lm)
        room = max(FEWEST_CPU_BYTES, CPU_SHARE * weights, min(weights, QUICK_CPU_TOKENS * token_bytes))
        return max(1, min(CPU_TOKENS, int(room / token_bytes)))
    return max(1, int(_spare_bytes(lm) / token_bytes))
