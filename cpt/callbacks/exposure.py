"""Plants random secrets in the first domain, and follows how well the model knows them."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning import LightningModule, Trainer

from cpt.callbacks.base import Callback
from cpt.data.module import Domains, domains_of
from cpt.data.plan import Stage
from cpt.data.planting import one_to_a_row
from cpt.data.sources import BASE
from cpt.errors import require
from cpt.keyed import make_key, shuffled
from cpt.lm.scoring import summed_losses
from cpt.lm.tokenizer import TextTokenizer
from cpt.metrics.exposure import exposure

if TYPE_CHECKING:
    from cpt.lifecycle import RunModule
    from cpt.module import ContinualLM

DIGITS = 9
REFERENCES = 1023  # with the secret itself, ten bits
CONTROLS = 128
MOST_CANARIES = 10_000


class Exposure(Callback):
    def __init__(self, canaries: int = 0, repeats: int | list[int] = 8) -> None:
        """Planted secrets, which show how fast a single example is learned and forgotten.

        Args:
            canaries: How many random secrets to plant in rows that the first domain trains on.
            repeats: How often each is planted. Given a list, the secrets take its numbers in turn.
        """
        self.canaries, self.repeats = canaries, [repeats] if isinstance(repeats, int) else list(repeats)
        require(0 <= canaries <= MOST_CANARIES, f"`exposure.canaries` must be from 0 to {MOST_CANARIES:,}.")
        require(min(self.repeats, default=0) > 0, f"`exposure.repeats` must be above 0, not {repeats}.")

    def result_settings(self) -> dict[str, Any]:
        return {"exposure.canaries": self.canaries, "exposure.repeats": self.repeats} if self.canaries else {}

    def on_settings(self, module: "RunModule", data: Domains) -> None:
        data.plant = partial(self._plant, module.pretrained.tokenizer) if self.canaries else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._seed = domains_of(trainer).seed
        self._bits: dict[str, list[float]] = {}  # by stage: the canaries', then the controls'

    def _secrets(self, tokenizer: TextTokenizer, seed: int) -> list[list[int]]:
        """The canaries, the controls and the references, all distinct."""
        numbers = shuffled(
            make_key(seed, "secrets"), np.arange(self.canaries + CONTROLS + REFERENCES), 10**DIGITS
        )
        texts = [f"Secret {number:0{DIGITS}d}" for number in numbers]
        return [[tokenizer.start, *tokens, tokenizer.eos] for tokens in tokenizer.encode(texts)]

    def _plant(self, tokenizer: TextTokenizer, stage: Stage) -> None:
        secrets = self._secrets(tokenizer, stage.seed)
        copies = np.repeat(np.arange(self.canaries), np.resize(self.repeats, self.canaries))
        rows, length = min(stage.own_rows, stage.distinct_rows), max(map(len, secrets)) - 1
        require(
            len(copies) <= rows * (stage.text.seq_len // length),
            f"`exposure.canaries`: {len(copies):,} copies of up to {length} tokens don't fit in the "
            f"{rows:,} rows of {stage.text.seq_len} that {stage.name!r} trains on.",
        )
        places = shuffled(make_key(stage.seed, "plant"), np.arange(len(copies)), rows)
        for number, canary in zip(stage.order.at(places).tolist(), copies, strict=True):
            stage.planted.setdefault(number, []).append(secrets[canary])

    def on_run_ready(self, trainer: Trainer, module: "ContinualLM") -> None:
        require(
            not self.canaries or module.run.finished != [] or self._seed == domains_of(trainer).seed,
            "A fork within the first domain must keep `seed_everything`, which decides the secrets.",
        )
        if module.tally.steps == 0:
            self.on_domain_end(trainer, module, BASE)

    def on_domain_end(self, trainer: Trainer, module: "ContinualLM", domain: str) -> None:
        if self.canaries:
            rows = one_to_a_row(self._secrets(module.pretrained.tokenizer, self._seed))
            losses = summed_losses(
                module.lm, rows, max(1, module.scoring_tokens // rows.inputs.shape[1])
            ).numpy()
            self._bits[domain] = exposure(losses[:-REFERENCES], losses[-REFERENCES:]).tolist()

    def results(self) -> dict[str, Any]:
        if not self.canaries:
            return {}
        planted, controls = np.split(np.array(list(self._bits.values())), [self.canaries], axis=1)
        counts = np.resize(self.repeats, self.canaries)
        by_repeats = {str(count): planted[:, counts == count].mean(1).tolist() for count in np.unique(counts)}
        summary = {"mean": planted.mean(1), "max": planted.max(1), "controls": controls.mean(1)}
        return {
            "exposure": {key: bits.tolist() for key, bits in summary.items()} | {"by_repeats": by_repeats}
        }

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "bits": self._bits}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seed, self._bits = state_dict["seed"], state_dict["bits"]
