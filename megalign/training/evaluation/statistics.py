"""The means of an evaluation and their standard errors, accumulated one row at a time.

A metric is `sum(numerators) / sum(denominators)` over the rows, or a sum of such ratios. Its standard error comes from
the delta method, with a row as the unit, because a prompt's answers or an answer's tokens are not independent. If every
row has the same denominator, that is the usual `sample std / sqrt(rows)`.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from megalign.monitoring.metric_names import SOURCE, STDERR, is_source_metric

ROUNDING = 1e-13
"""The relative error that the sums may have gathered in fp64."""


@dataclass(frozen=True)
class Term:
    """What one row adds to one metric."""

    ratios: Sequence[tuple[float, float]] = ()
    """Its (numerator, denominator) pairs. A loss that mixes means over tokens and over rows has several."""
    total: float = 0.0
    """What is added up without any division, such as a count of skipped prompts."""

    @property
    def value(self) -> float:
        """The metric of this row alone."""
        return self.total + sum(numerator / denominator for numerator, denominator in self.ratios if denominator)


@dataclass(frozen=True)
class ScoredRow:
    data_source: str | None
    terms: dict[str, Term]


@dataclass
class Statistics:
    """The running sums of an evaluation."""

    sums: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """For each metric, the sum over rows of the outer product of a vector with itself. The vector has a 1, whether the
    metric applies to the row, the row's total, its numerators and its denominators."""

    def add(self, prefix: str, row: ScoredRow) -> None:
        """Add a row to the metrics of its set, which begin with `prefix`, and to those of its data source."""
        scopes = [prefix, f"{prefix}/{SOURCE}/{row.data_source}"] if row.data_source else [prefix]
        for name, term in row.terms.items():
            applies = any(denominator for _, denominator in term.ratios)
            vector = np.append([1.0, applies, term.total], np.transpose(term.ratios))
            with np.errstate(all="ignore"):
                for key in (f"{scope}/{name}" for scope in scopes):
                    self.sums[key] = np.add(self.sums.get(key, 0.0), np.outer(vector, vector))

    def metrics(self) -> dict[str, float]:
        """Return every metric, with each mean followed by its standard error. Those of the data sources come last."""
        metrics = {}
        for name in sorted(self.sums, key=is_source_metric):
            _, _, total, *ratios = self.sums[name][0].tolist()
            metrics[name] = total
            if ratios:
                mean, metrics[name + STDERR] = _mean_and_standard_error(self.sums[name])
                metrics[name] += mean
        return metrics

    def stored(self) -> dict[str, float]:
        """Return the sums as plain numbers, for the checkpoint of a run that stops during an evaluation."""
        return {
            f"{name}#{index}": value
            for name, matrix in self.sums.items()
            for index, value in enumerate(matrix.ravel().tolist())
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, float]) -> Self | None:
        """Read what `stored` has returned. Return None for the sums of an earlier release, which lack the squares."""
        values = defaultdict[str, list[float]](list)
        for key, value in stored.items():
            name, _, index = key.rpartition("#")
            if not index.isdecimal():
                return None
            values[name].append(value)
        return cls({name: np.reshape(each, (math.isqrt(len(each)), -1)) for name, each in values.items()})


def _mean_and_standard_error(products: NDArray[np.float64]) -> tuple[float, float]:
    """Return a metric and its standard error from its sums. The mean of no rows is NaN, as is the error of one row."""
    rows, (numerators, denominators) = products[0, 1], np.split(products[0, 3:], 2)
    if not rows:
        return math.nan, math.nan
    denominators = np.where(denominators, denominators, np.inf)
    with np.errstate(all="ignore"):
        ratios = numerators / denominators
        gradient = np.concatenate([1 / denominators, -ratios / denominators])
        squares = gradient @ products[3:, 3:] @ gradient
        # Its terms cancel if all the rows are equal, and what rounding leaves is not an error worth showing.
        if squares < ROUNDING * (abs(gradient) @ abs(products[3:, 3:]) @ abs(gradient)):
            squares = 0.0
    return float(ratios.sum()), math.sqrt(squares * rows / (rows - 1)) if rows > 1 else math.nan
