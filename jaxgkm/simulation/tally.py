"""Running sums, so that a study's memory does not grow with its length."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

# Sums are taken over whole blocks, in order, so that none depends on how the work was cut up.
BLOCK = 256


class Tally(NamedTuple):
    """Of the finite values in each cell. The methods are followed by the pairs' differences."""

    counts: Int[np.ndarray, "scenarios methods+pairs statistics"]
    origin: Float[np.ndarray, "scenarios methods+pairs statistics"]  # the first value
    total: Float[np.ndarray, "scenarios methods+pairs statistics"]  # Σ (value − origin)
    squares: Float[np.ndarray, "scenarios methods+pairs statistics"]  # Σ (value − origin)²
    pending: Float[np.ndarray, "scenarios methods statistics _"]  # short of a block

    @staticmethod
    def empty(scenarios: int, methods: int, statistics: int) -> "Tally":
        zeros = np.zeros((scenarios, methods * (methods + 1) // 2, statistics))
        pending = np.empty((scenarios, methods, statistics, 0))
        return Tally(zeros.astype(np.int64), zeros, zeros, zeros, pending)

    def added(self, values: Float[np.ndarray, "scenarios methods statistics m"]) -> "Tally":
        """With the next m replicates."""
        values = np.concatenate([self.pending, values], axis=-1)
        whole = values.shape[-1] // BLOCK * BLOCK
        if not whole:
            return self._replace(pending=values)
        cells = _with_differences(values[..., :whole])
        failed = ~np.isfinite(cells)
        first = np.take_along_axis(cells, failed.argmin(axis=-1, keepdims=True), -1)[..., 0]
        origin = np.where((self.counts == 0) & np.isfinite(first), first, self.origin)
        cells -= origin[..., None]
        np.copyto(cells, 0, where=failed)
        total = _in_order(self.total, cells)
        squares = _in_order(self.squares, np.square(cells, out=cells))
        count = self.counts + whole - (failed.sum(axis=-1) if failed.any() else 0)
        return Tally(count, origin, total, squares, values[..., whole:].copy())

    def summary(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each cell's mean, standard error and count."""
        *shape, length = self.pending.shape
        count, origin, total, squares, _ = self.added(np.full((*shape, BLOCK - length), np.nan))
        shift = total / np.where(count > 0, count, np.nan)
        pairs = np.where(count > 1, count * (count - 1.0), np.nan)
        return origin + shift, np.sqrt(np.maximum(squares - total * shift, 0) / pairs), count


def _with_differences(values: np.ndarray) -> np.ndarray:
    pairs = combinations(range(values.shape[1]), 2)
    with np.errstate(invalid="ignore"):
        return np.concatenate(
            [values, *(values[:, i, None] - values[:, j, None] for i, j in pairs)], 1
        )


def _in_order(start: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = values.reshape(*start.shape, -1, BLOCK).sum(axis=-1)
    sums[..., 0] += start
    return sums.cumsum(axis=-1)[..., -1]
