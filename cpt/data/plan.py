"""Which rows each optimizer step gets, as a function of the seed and the step's number alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpt.data.order import RowOrder
from cpt.data.packing import PackedText
from cpt.data.planting import plant_
from cpt.data.rows import Rows
from cpt.data.sources import Domain, Source
from cpt.keyed import make_key

PROBE_RANGE = (8, 256)  # rows


def probe_size(share: float, rows: int) -> int:
    return int(np.clip(share * rows, *PROBE_RANGE))


class Position(NamedTuple):
    """Where a run stands: the number of finished domains, and the steps and own rows done in the next."""

    domain: int = 0
    step: int = 0
    rows: int = 0


@dataclass(frozen=True)
class Needs:
    """What replay asks of the plan."""

    fraction: float = 0.0  # of each batch
    probe: float = 0.0  # the share of each domain's rows that is never trained on, to steer by
    from_start: bool = False  # whether the first domain has replay too
    base_data: Source | None = None
    base_rows: int = 0  # the most that it takes of that


class Stage:
    """One domain's part of the run. Steps count from the domain's first."""

    def __init__(
        self, domain: Domain, index: int, text: PackedText, batch_size: int, needs: Needs, seed: int
    ) -> None:
        self.name, self.index, self.text = domain.name, index, text
        self.batch_size, self.seed = batch_size, seed
        # Not always whole: the steps take turns at the extra row.
        self.replay_per_step = Fraction(str(needs.fraction)) * batch_size * bool(index or needs.from_start)
        self.planted: dict[int, list[list[int]]] = {}  # documents, by row
        self.probe_rows = 0
        wanted = probe_size(needs.probe, self._own_rows(domain)) if needs.probe else 0
        keys = make_key(seed, "rows", index), make_key(seed, "probe", index)
        self.order = RowOrder(text.part_ends, domain.weights, wanted, *keys)
        self.probe_rows = len(self.order.probe())
        self.own_rows = self._own_rows(domain)
        self.steps = domain.steps or self.step_with_row(self.own_rows - 1) + 1

    @property
    def distinct_rows(self) -> int:
        return len(self.text) - self.probe_rows

    @property
    def replay_rows(self) -> int:
        return self.replay_rows_before(self.steps)

    def replay_rows_before(self, step: int) -> int:
        return math.floor(step * self.replay_per_step)

    def own_rows_before(self, step: int) -> int:
        return min(self.own_rows, step * self.batch_size - self.replay_rows_before(step))

    def step_with_row(self, place: int) -> int:
        return math.floor(place / (self.batch_size - self.replay_per_step))

    def batch(self, step: int) -> "Batch":
        places = np.arange(self.own_rows_before(step), self.own_rows_before(step + 1))
        numbers = self.order.at(places)
        draws = np.arange(self.replay_rows_before(step), self.replay_rows_before(step + 1))
        return Batch(self, step, numbers, draws, {self.name: self.rows(numbers)})

    def rows(self, numbers: NDArray[np.int64]) -> Rows:
        rows = self.text.rows(numbers)
        for place, number in enumerate(numbers.tolist()):
            if number in self.planted:
                plant_(rows[place], self.planted[number])
        return rows

    def probe(self) -> Rows:
        return self.text.rows(self.order.probe())

    def _own_rows(self, domain: Domain) -> int:
        if domain.steps is not None:
            return math.ceil(domain.steps * (self.batch_size - self.replay_per_step))
        if domain.tokens is None:
            return math.ceil(Fraction(str(domain.epochs or 1)) * self.distinct_rows)
        passes, rest = divmod(math.ceil(domain.tokens), self.text.tokens)
        return passes * len(self.text) + math.ceil(rest / self.text.seq_len)


@dataclass
class Batch:
    """One optimizer step's rows. Every rank has all of them, and runs its share."""

    stage: Stage
    step: int  # within the stage
    row_numbers: NDArray[np.int64]  # of the domain's own rows, in its packed text
    replay_draws: NDArray[np.int64]  # the places in the stage's stream of replayed rows that this step fills
    tasks: dict[str, Rows]  # by domain: the current one, then those that replay adds
    pace: float = 1.0  # times the learning rate

    @property
    def ends_stage(self) -> bool:
        return self.step == self.stage.steps - 1

    @property
    def position_after(self) -> Position:
        if self.ends_stage:
            return Position(self.stage.index + 1)
        return Position(self.stage.index, self.step + 1, self.stage.own_rows_before(self.step + 1))

    @property
    def target_count(self) -> int:
        return sum(rows.target_count for rows in self.tasks.values())


class Plan:
    """What is left of the run, as a sequence of batches."""

    def __init__(self, stages: list[Stage], start: Position) -> None:
        self.stages, self.first_step = stages, start.step
        if start.step and stages[0].own_rows_before(start.step) != min(start.rows, stages[0].own_rows):
            self.first_step = stages[0].step_with_row(start.rows)  # a fork with batches of another make-up

    def __len__(self) -> int:
        return sum(stage.steps for stage in self.stages) - self.first_step

    def __iter__(self) -> Iterator[Batch]:
        for stage in self.stages:
            yield from map(stage.batch, range(self.first_step * (stage is self.stages[0]), stage.steps))
