"""Running means and standard errors, so that a study's memory does not grow with its length."""

import numpy as np


class Moments:
    """The count, mean and sum of squared deviations of the finite values in each cell."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = np.zeros(shape, int)
        self._mean, self._squares = np.zeros(shape), np.zeros(shape)

    def add(self, values: np.ndarray) -> None:
        """Merge a block of replicates, on the last axis (Chan, Golub and LeVeque, 1979)."""
        finite = np.isfinite(values)
        count = np.count_nonzero(finite, axis=-1)
        # A mask is slow, and mostly not needed.
        kept = True if finite.all() else finite
        mean = values.sum(axis=-1, where=kept) / np.maximum(count, 1)
        deviations = values - mean[..., None]
        squares = np.square(deviations, out=deviations).sum(axis=-1, where=kept)
        share, gap = count / np.maximum(self.count + count, 1), mean - self._mean
        self._squares += squares + gap * (gap * self.count * share)
        self._mean += gap * share
        self.count += count

    @property
    def mean(self) -> np.ndarray:
        return np.where(self.count > 0, self._mean, np.nan)

    @property
    def se(self) -> np.ndarray:
        pairs = self.count * (self.count - 1.0)
        return np.sqrt(self._squares / np.where(pairs > 0, pairs, np.nan))
