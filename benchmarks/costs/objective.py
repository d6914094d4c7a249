"""What the fit minimizes: the regret of the model's choices, and the errors of its estimates.

The regret alone would leave most parameters free, and the errors alone would spend the parameters
on ways that are never chosen.
"""

from typing import NamedTuple

import numpy as np
from model import Vector
from numpy.typing import NDArray

DOUBT = 0.02  # Ways whose estimates are about this close share the choice, which makes it smooth.
OUTLIER = 0.05  # An error counts with its square up to about this size, and beyond it linearly.
ERROR_WEIGHT = 1
TAIL = 0.04, 0.12  # The regret in this range decides the 95th percentile, so it counts more.
TAIL_WEIGHT = 4
RELEVANCE = 3  # A way's error counts less by this power of its time, relative to the fastest way's.


class Loss(NamedTuple):
    """The derivatives are with respect to the logarithm of each estimate."""

    value: float
    slopes: Vector
    curvatures: Vector  # Those of a parabola that bounds each error's term from above.


class Objective:
    def __init__(self, calls: NDArray[np.int64], cycles: Vector) -> None:
        """Has a row for each timed way. `calls` numbers their calls, whose rows are adjacent."""
        _, self._starts, self._calls = np.unique(calls, return_index=True, return_inverse=True)
        self._log_times = np.log(cycles)
        regrets = self._log_times - self._over_call(np.minimum, self._log_times)
        self._regrets = regrets + TAIL_WEIGHT * (regrets.clip(*TAIL) - TAIL[0])
        self._weights = ERROR_WEIGHT * self._shares(-RELEVANCE * regrets) / len(self._starts)

    def _over_call(self, reduction: np.ufunc, values: Vector) -> Vector:
        """For each row, the reduction over the rows of its call."""
        reduced: Vector = reduction.reduceat(values, self._starts)
        return reduced[self._calls]

    def _shares(self, scores: Vector) -> Vector:
        """The softmax within each call."""
        powers: Vector = np.exp(scores - self._over_call(np.maximum, scores))
        return powers / self._over_call(np.add, powers)

    def __call__(self, log_estimates: Vector) -> Loss:
        errors = log_estimates - self._log_times
        sizes = np.hypot(errors, OUTLIER)
        chances = self._shares(-log_estimates / DOUBT)
        expected = self._over_call(np.add, chances * self._regrets)
        regret_slopes = chances * (expected - self._regrets) / DOUBT / len(self._starts)
        return Loss(
            value=self._weights @ sizes + expected[self._starts].mean(),
            slopes=self._weights * errors / sizes + regret_slopes,
            curvatures=self._weights / sizes,
        )
