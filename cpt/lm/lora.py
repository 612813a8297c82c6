"""Low-rank adapters through peft, and plain weights with the adapters merged in."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cpt.errors import UserError, first_line, import_extra

ADAPTER = "default"


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...]  # none is every linear layer but the head

    def add_to(self, model: Any) -> None:
        """In place, so the model keeps its class. All else is frozen."""
        peft = import_extra("peft", "lora", "`model.lora_rank`")
        transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
        targets = list(self.targets) or "all-linear"
        config = peft.LoraConfig(
            r=self.rank, lora_alpha=self.alpha, target_modules=targets, fan_in_fan_out=transposed
        )
        try:
            peft.inject_adapter_in_model(config, model, ADAPTER)
        except ValueError as error:
            raise UserError(f"`model.lora_targets`: {first_line(error)[:300]}") from error
        for name, layer in _adapted(model).items():
            if not isinstance(layer, peft.tuners.lora.Linear):
                raise UserError(f"`model.lora_targets`: {name} isn't a linear layer.")


def merged(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The model's own weights stay as they are: merging and unmerging would round them."""
    plain = {
        name.replace(".base_layer.", "."): value for name, value in weights.items() if ".lora_" not in name
    }
    for name, layer in _adapted(model).items():
        change = weights[f"{name}.lora_B.{ADAPTER}.weight"] @ weights[f"{name}.lora_A.{ADAPTER}.weight"]
        change = (change.T if layer.fan_in_fan_out else change) * layer.scaling[ADAPTER]
        plain[f"{name}.weight"] = (plain[f"{name}.weight"] + change).cpu().contiguous()
    return plain


def _adapted(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}
