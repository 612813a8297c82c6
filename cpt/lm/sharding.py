"""Loads and gathers a model whose weights are sharded over the ranks, with FSDP2."""

from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from cpt import ranks
from cpt.lm.body import blocks_of
from cpt.lm.pretrained import Pretrained


def load_sharded(pretrained: Pretrained, mesh: DeviceMesh, device: torch.device) -> Any:
    """The first rank reads the weights to its host, and deals them out. No device ever has them all."""
    source = None
    with ranks.together():
        model = pretrained.build_empty()
        if ranks.rank() == 0:
            source = pretrained.load(dtype="auto")
            model.generation_config = source.generation_config
    for block in reversed(blocks_of(model)):
        fully_shard(block, mesh=mesh)
    # The fused head needs the head's weights after the model's own forward pass has ended.
    fully_shard(model, mesh=mesh, reshard_after_forward=False)

    weights = {} if source is None else source.state_dict()
    for name, parameter in model.named_parameters():
        whole = (
            weights[name].to(device, torch.float32)
            if weights
            else torch.empty(parameter.shape, device=device)
        )
        shard = nn.Parameter(distribute_tensor(whole, mesh, parameter.placements), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, shard)  # in place, which keeps tied weights tied
    for name, buffer in model.named_buffers():
        buffer.data = weights.get(name, buffer).to(device, buffer.dtype)
        torch.distributed.broadcast(buffer, 0)
    return model


def gather_weights(model: Any) -> dict[str, Any]:
    """All the weights, on the first rank's host. A tied weight stands once, as transformers saves it."""
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    repeats = (
        dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    )
    return {name: weight for name, weight in weights.items() if name not in repeats}
