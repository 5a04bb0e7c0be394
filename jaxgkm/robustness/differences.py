"""Derivatives in ε from refits at small ε, which share nothing with autodiff."""

import warnings
from collections.abc import Callable
from functools import cache

import numpy as np

from jaxgkm.distributions import Distribution, contaminate

# Steps in ε, tried in turn: a remote x needs a small one, and a noisy functional a large one.
_STEPS = (1e-4, 1e-5, 1e-7, 1e-3)
# One-sided differences from ε = 0 to h, …, 4h, since ε cannot be negative.
_STENCILS = {1: np.array([48, -36, 16, -3]) / 12, 2: np.array([-104, 114, -56, 11]) / 12}


class FiniteDifferences:
    """For a functional whose value is one vector. Results have a row for each x."""

    def __init__(
        self,
        functional: Callable[[Distribution], np.ndarray],
        F: Distribution,
        order: int,
        group: int | None,
    ) -> None:
        self.order, self.value = order, functional(F)

        @cache
        def changes(x: float | tuple[float, ...], step: float) -> np.ndarray:
            with warnings.catch_warnings():
                # A point on the cut-off makes two optima tie.
                warnings.simplefilter("ignore", RuntimeWarning)
                refits = [functional(contaminate(F, x, i * step, group)) for i in range(1, 5)]
            return np.stack(refits) - self.value[None]

        self._changes = lambda x, step: changes(tuple(x) if x.ndim else x, step)

    def noise(self, points: np.ndarray) -> np.ndarray:
        """What rounding in the functional does to an estimate."""
        step = _STEPS[0]
        slopes = np.array([self._changes(x, step)[0] / step for x in points])
        return 1e-13 * (abs(self.value) + np.median(abs(slopes), axis=0)) / step**self.order

    def closest_to(self, target: np.ndarray, points: np.ndarray, within: np.ndarray) -> np.ndarray:
        """Estimates at the first step that comes `within` the target, or else at the best."""
        estimates = np.full(target.shape, np.inf)
        for step in _STEPS:
            for i in np.flatnonzero((abs(estimates - target) > within).any(axis=1)):
                estimate = _STENCILS[self.order] @ self._changes(points[i], step) / step**self.order
                closer = abs(estimate - target[i]) < abs(estimates[i] - target[i])
                estimates[i, closer] = estimate[closer]
        return estimates
