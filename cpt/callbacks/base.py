"""Lightning's callback, with the moments of a continual run added."""

from typing import TYPE_CHECKING, Any

import lightning

from cpt.data.module import Domains
from cpt.data.plan import Batch

if TYPE_CHECKING:
    from cpt.lifecycle import RunModule
    from cpt.module import ContinualLM


class Callback(lightning.Callback):
    """Every rank calls each hook. They come in this order, whatever the order of the callbacks."""

    def on_settings(self, module: "RunModule", data: Domains) -> None:
        """Nothing has been read or loaded yet. It may be called more than once."""

    def result_settings(self) -> dict[str, Any]:
        """The settings that change the result, by name. A run refuses to continue if one has changed."""
        return {}

    def on_run_ready(self, trainer: lightning.Trainer, module: "ContinualLM") -> None:
        """The model is loaded, any checkpoint is restored, and no step has been taken since."""

    def on_step_settled(self, trainer: lightning.Trainer, module: "ContinualLM", batch: Batch) -> None:
        """Every callback's `on_train_batch_end` has run."""

    def on_domain_end(self, trainer: lightning.Trainer, module: "ContinualLM", domain: str) -> None:
        """A domain is trained and checkpointed. A run that resumes at this very point calls it again."""

    def results(self) -> dict[str, Any]:
        """Entries for `results.json`."""
        return {}
