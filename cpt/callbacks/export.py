"""Saves a Hugging Face folder after each domain."""

from typing import TYPE_CHECKING

from lightning import Trainer

from cpt import ranks
from cpt.callbacks.base import Callback
from cpt.disk import replacing
from cpt.lm.sharding import gather_weights

if TYPE_CHECKING:
    from cpt.module import ContinualLM


class Export(Callback):
    """Writes the model and its tokenizer to `models/<domain>/`, in float32."""

    def on_domain_end(self, trainer: Trainer, module: "ContinualLM", domain: str) -> None:
        folder = module.run.folder.models / domain
        just_resumed = module.tally.steps == module.first_step
        if just_resumed and ranks.on_first(folder.exists):
            return
        weights = gather_weights(module.lm.model) if module.lm.sharded else None

        def write() -> None:
            with replacing(folder) as unfinished:
                module.pretrained.export(module.lm.model, weights, unfinished)

        ranks.on_first(write)
