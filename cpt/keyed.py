"""Random choices as functions of a key and a position, so that none depends on what ran before it."""

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

FEISTEL_ROUNDS = 8


def make_key(*parts: int | str) -> int:
    """A 64-bit key for one use of randomness, such as `make_key(seed, "rows", domain)`."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def scramble(key: int | NDArray[np.uint64], positions: ArrayLike) -> NDArray[np.uint64]:
    """A uniform 64-bit number for each position: the SplitMix64 stream seeded by `key`."""
    state = (np.atleast_1d(positions).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = state + np.asarray(key, dtype=np.uint64)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def shuffled(key: int, positions: ArrayLike, size: int) -> NDArray[np.int64]:
    """What stands at `positions` of an endless run of passes over `range(size)`, each in a new order.

    A Feistel network gives the order, so neither time nor memory grows with `size` or the position.
    """
    passes, places = np.divmod(np.atleast_1d(positions).astype(np.uint64), np.uint64(size))
    pass_keys = scramble(key, passes)
    half_bits = np.uint64((size.bit_length() + 1) // 2)
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    pending = np.arange(len(places))
    # The network permutes a power of four; going round again until in range permutes `size`.
    while len(pending):
        left, right = places[pending] >> half_bits, places[pending] & half_mask
        for round_number in range(FEISTEL_ROUNDS):
            noise = scramble(pass_keys[pending], right * np.uint64(FEISTEL_ROUNDS) + np.uint64(round_number))
            left, right = right, left ^ (noise & half_mask)
        places[pending] = (left << half_bits) | right
        pending = pending[places[pending] >= size]
    return places.astype(np.int64)
