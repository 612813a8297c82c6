"""Keys and values that grow in place. transformers' own cache copies them all for every token."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer


class _RoomyLayer(DynamicLayer):
    def __init__(self, layer: Any, length: int) -> None:
        vars(self).update(vars(layer))
        # Rotation leaves the keys in float32, and attention would cast them back for every token.
        parts = layer.keys, layer.values
        self.room = [layer.values.new_empty(*part.shape[:2], length, part.shape[3]) for part in parts]
        self.filled = 0
        self.update(*parts)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, self.filled = self.filled, self.filled + key_states.shape[2]
        for room, new in zip(self.room, (key_states, value_states), strict=True):
            room[:, :, start : self.filled] = new
        self.keys, self.values = (room[:, :, : self.filled] for room in self.room)
        return self.keys, self.values


def make_room(cache: Any, length: int) -> None:
    """For this many tokens in all. Layers of any other kind, such as a sliding window's, stay as they are."""
    for number, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.keys is not None and layer.keys.ndim == 4:
            cache.layers[number] = _RoomyLayer(layer, length)
