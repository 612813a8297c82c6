"""Readies the protections at the start of each domain, at a cost that follows that domain's length."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from cpt.bars import progress_bar
from cpt.data.packing import PackedText
from cpt.data.plan import Stage, probe_size
from cpt.data.rows import PADDING, Rows
from cpt.data.sources import BASE
from cpt.keyed import make_key, shuffled
from cpt.lm.activity import spectra
from cpt.lm.model import LanguageModel
from cpt.lm.sampling import sample_rows
from cpt.lm.scoring import with_predictions
from cpt.lm.tokenizer import TextTokenizer
from cpt.optim.shield import Shield
from cpt.protect.ingredients import Ingredients
from cpt.protect.regulator import PROBE_SHARE, Regulator
from cpt.replay.buffer import Buffer
from cpt.replay.candidates import Candidates

# Shares of the rows in a domain's steps. Writing a row costs about as much as training on it.
PREDICTED_SHARE = 0.1  # for each protected set
SHIELD_SHARE = 0.015
FEWEST_ROWS = 32
SAFE_REPLAYS = 2  # of a row within a domain; with more, it would be learned by heart
SHIELD_TOKENS = (2048, 2**18)


@dataclass
class Workbench:
    """What the guard needs of a run."""

    lm: LanguageModel
    load_base: Callable[[], LanguageModel]
    tokenizer: TextTokenizer
    base_text: PackedText | None
    batch_rows: int
    shield: Shield | None
    show_progress: bool


class Guard:
    def __init__(self, ingredients: Ingredients, buffer: Buffer, regulator: Regulator) -> None:
        self.ingredients, self.buffer, self.regulator = ingredients, buffer, regulator
        self.ready_for = -1  # a domain's number
        self.longest = 0  # the most rows in the steps of any domain so far
        self.reserve: Rows | None = None  # of the user's base text, kept so that its files may go

    def prepare(self, stage: Stage, untrained: bool, bench: Workbench) -> None:
        self.ready_for, rows = stage.index, stage.steps * stage.batch_size
        self.longest = max(self.longest, rows)
        count = max(FEWEST_ROWS, int(PREDICTED_SHARE * self.longest))
        if self.ingredients.protect_base:
            self._add_base_rows(stage, count, untrained, bench)
        if self.ingredients.predictions:
            for name, kept in self.buffer.domains.items():
                if kept.rows.likeliest is None and len(kept):
                    kept = kept.take(np.arange(min(count, len(kept))))
                    self.buffer.domains[name] = replace(
                        kept, rows=self._predicted(bench.lm, kept.rows, bench)
                    )
        if bench.shield is not None and len(self.buffer):
            self._raise_shield(bench.shield, stage, rows, bench)

    def _add_base_rows(self, stage: Stage, wanted: int, untrained: bool, bench: Workbench) -> None:
        held, room = self.buffer.domains.get(BASE), self.buffer.base_room()
        count, probe = min(room, wanted) - (0 if held is None else len(held)), 0
        if held is None and self.ingredients.regulate:
            probe = probe_size(PROBE_SHARE, stage.steps * stage.batch_size)
        if held is None and bench.base_text is not None:
            text = bench.base_text
            probe = min(probe, len(text) // 10)
            places = np.arange(min(len(text), probe + room))
            self.reserve = text.rows(shuffled(make_key(stage.seed, "base"), places, len(text)))
        if self.reserve is not None:
            count = min(count, len(self.reserve) - probe)
        if count <= 0:
            return

        # The gradient's memory is free between steps, and that is room for the base model.
        lm = bench.lm if untrained else bench.load_base()
        if self.reserve is None:
            key, length = make_key(stage.seed, "base", stage.index), stage.text.seq_len
            total = (probe + count) * length
            with progress_bar("sampling the base model", total, "tok", bench.show_progress) as bar:
                new = sample_rows(lm, bench.tokenizer, key, probe + count, length, bar.update)
        else:
            new, self.reserve = self.reserve[: probe + count], self.reserve[probe + count :]
        self.regulator.protect(BASE, new[:probe], lm, bench.batch_rows)
        new = self._predicted(lm, new[probe:], bench) if self.ingredients.predictions else new[probe:]
        new = new if held is None else Rows.join([held.rows, new])
        self.buffer.add(BASE, Candidates(new, [""] * len(new)), self.buffer.shares)

    def _predicted(self, lm: LanguageModel, rows: Rows, bench: Workbench) -> Rows:
        with progress_bar("storing predictions", rows.target_count, "tok", bench.show_progress) as bar:
            return with_predictions(lm, rows, bench.batch_rows, bar.update)

    def _raise_shield(self, shield: Shield, stage: Stage, rows: int, bench: Workbench) -> None:
        length = stage.text.seq_len
        count = -(-int(np.clip(SHIELD_SHARE * rows * length, *SHIELD_TOKENS)) // length)
        drawn = self.buffer.draw(make_key(stage.seed, "shield", stage.index), np.arange(count))
        sample = Rows.join([part.plain() for part in drawn.values()])
        directions = shield.affordable_directions(stage.batch_size * length)
        tokens = torch.cat([kept.rows.targets.flatten() for kept in self.buffer.domains.values()])
        found = spectra(bench.lm, sample, bench.batch_rows, 2 * directions)
        shield.raise_against(found, directions, tokens[tokens != PADDING])

    def for_replay(self, name: str, drawn: Rows, stage: Stage, text_share: float) -> Rows:
        """A finished domain has more to teach, so its predictions lean to its text."""
        if name == BASE or drawn.likeliest is None or not text_share:
            return drawn
        replays = stage.replay_rows * self.buffer.mix()[name] / len(self.buffer.domains[name])
        return drawn.leaning_to_targets(text_share / max(1, replays / SAFE_REPLAYS))

    def follow_fork(self, before: dict[str, Any]) -> None:
        """Drops what a fork has turned off, and has `prepare` make what it has turned on."""
        now = self.ingredients.result_settings()
        if any(before[key] != now[key] for key in ("protect_base", "base_data", "predictions", "regulate")):
            self.ready_for, self.reserve = -1, None
            self.buffer.domains.pop(BASE, None)
            self.regulator.release(BASE)
        if before["shield"] != now["shield"]:
            self.ready_for = -1
        if not self.ingredients.predictions:
            for kept in self.buffer.domains.values():
                kept.rows = kept.rows.plain()

    def state_dict(self) -> dict[str, Any]:
        reserve = None if self.reserve is None else vars(self.reserve)
        return {"ready_for": self.ready_for, "longest": self.longest, "reserve": reserve}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ready_for, self.longest = state["ready_for"], state["longest"]
        self.reserve = None if state["reserve"] is None else Rows.from_state(state["reserve"])
