"""The protections' measured constants. Checkpoints carry them, so an upgrade can't change a run midway."""

import math
from typing import NamedTuple


class Tuning(NamedTuple):
    # Times `model.lr`. What the shield leaves is safe to move faster, and what has no shield isn't.
    shielded_rate: float = 1.5
    head_rate: float = 2.5
    embedding_rate: float = 6.7
    other_rate: float = 0.25
    common_token: float = 3.0  # times the mean count of a token, from which on it is damped
    text_share: float = 0.4  # of a finished domain's stored predictions
    fastest_pace: float = 1.4  # times the learning rate, while nothing is being lost


OF_FORMAT_1 = Tuning(2.0, 1.2, 1.5, 0.3, math.inf, 0.0, 1.0)  # such checkpoints don't carry theirs
