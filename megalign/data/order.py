"""Which rows each step trains on: a function of the seed and the step, never of the layout."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class Order:
    rows: int
    batch_size: int
    shuffle: bool
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    def batch(self, step: int) -> list[int]:
        """Steps count from 1. An epoch's last batch may be short."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        rows = _permutation(self.rows, self.seed, epoch) if self.shuffle else range(self.rows)
        return list(rows[place * self.batch_size : (place + 1) * self.batch_size])


@lru_cache(maxsize=1)
def _permutation(rows: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, epoch]).permutation(rows).tolist()
