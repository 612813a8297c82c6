"""Which rows each optimizer step gets, as a function of the seed and the step's number alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from cpt.data.packing import PackedText
from cpt.data.rows import Rows
from cpt.data.sources import Domain
from cpt.keyed import make_key, shuffled


@dataclass
class Stage:
    """One domain's part of the run. Steps count from the domain's first."""

    name: str
    index: int
    text: PackedText
    first_step: int
    steps: int
    own_rows: int
    batch_size: int
    replay_per_step: Fraction  # not always whole: the steps take turns at the extra row

    def replay_rows_before(self, step: int) -> int:
        return math.floor(step * self.replay_per_step)

    def own_rows_before(self, step: int) -> int:
        return min(self.own_rows, step * self.batch_size - self.replay_rows_before(step))

    @property
    def replay_rows(self) -> int:
        return self.replay_rows_before(self.steps)


@dataclass
class Batch:
    """One optimizer step's rows."""

    stage: Stage
    step: int  # within the stage
    row_numbers: NDArray[np.int64]  # of the domain's own rows, in its packed text
    replay_draws: NDArray[np.int64]  # the places in the stage's stream of replayed rows that this step fills
    tasks: dict[str, Rows]  # by domain: the current one, and those that replay adds

    @property
    def ends_stage(self) -> bool:
        return self.step == self.stage.steps - 1

    @property
    def target_count(self) -> int:
        return sum(rows.target_count for rows in self.tasks.values())


class Plan:
    """The run as a sequence of batches."""

    def __init__(
        self,
        domains: Sequence[Domain],
        training: dict[str, PackedText],
        batch_size: int,
        replay_fraction: float,
        seed: int,
    ) -> None:
        self.seed = seed
        self.stages: list[Stage] = []
        for index, domain in enumerate(domains):
            text = training[domain.name]
            replay = Fraction(str(replay_fraction)) * batch_size if index else Fraction(0)
            if domain.steps is not None:
                steps, own_rows = domain.steps, math.ceil(domain.steps * (batch_size - replay))
            else:
                own_rows = _rows_asked_for(domain, text)
                steps = math.floor((own_rows - 1) / (batch_size - replay)) + 1
            stage = Stage(domain.name, index, text, len(self), steps, own_rows, batch_size, replay)
            self.stages.append(stage)

    def __len__(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, run_step: int) -> Batch:
        if not 0 <= run_step < len(self):
            raise IndexError(run_step)
        stage = next(stage for stage in reversed(self.stages) if stage.first_step <= run_step)
        step = run_step - stage.first_step
        places = np.arange(stage.own_rows_before(step), stage.own_rows_before(step + 1))
        numbers = shuffled(make_key(self.seed, "rows", stage.index), places, len(stage.text))
        draws = np.arange(stage.replay_rows_before(step), stage.replay_rows_before(step + 1))
        return Batch(stage, step, numbers, draws, {stage.name: stage.text.rows(numbers)})


def _rows_asked_for(domain: Domain, text: PackedText) -> int:
    if domain.tokens is None:
        return math.ceil(Fraction(str(domain.epochs or 1)) * len(text))
    passes, rest = divmod(math.ceil(domain.tokens), text.tokens)
    return passes * len(text) + math.ceil(rest / text.seq_len)
