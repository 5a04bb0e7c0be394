"""A batch of samples, with the sorted form that every exact method on the line shares."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.sorting import argsort, materialized, prefix_sums, sort


@dataclass(frozen=True)
class Batch:
    """R samples of n rows. Methods fitted to the same batch share its sort and its sums."""

    x: Float[Array, "R n"]
    weights: Float[Array, "R n"] | None = None

    @cached_property
    def line(self) -> "Line":
        # In float32, prefix sums miss the best split of one large sample in six.
        with jax.enable_x64(True):
            x, weights = jax.lax.stop_gradient((self.x, self.weights))
            return EqualLine(x) if weights is None else WeightedLine(x, weights)


class Side(NamedTuple):
    """One cluster at each of the n − 1 splits, in a coordinate that grows towards the split."""

    mass: Float[Array, "splits R"]
    total: Float[Array, "splits R"]  # Σ weight · x over the cluster
    outer: Float[Array, "splits R"]  # twice the same sum over the outer half of its mass


class Line(ABC):
    """Sorted samples, with the replicates last so that work on a row fills the vector lanes."""

    values: Float[Array, "n R"]

    @property
    @abstractmethod
    def sides(self) -> tuple[Side, Side]:
        """The left and the right cluster, for values that are centred and scaled."""

    @abstractmethod
    def middles(self, size: Int[Array, " R"]) -> tuple[Int[Array, "2 R"], Int[Array, "2 R"]]:
        """The lower and upper middle rows of both clusters, when the left has `size` rows."""

    @property
    def is_finite(self) -> Bool[Array, " R"]:
        return jnp.isfinite(self.values[0]) & jnp.isfinite(self.values[-1])

    def at(self, rows: Int[Array, "m R"]) -> Float[Array, "m R"]:
        return jnp.take_along_axis(self.values, rows, axis=0)

    def _standardized(self, median: Float[Array, " R"]) -> Float[Array, "n R"]:
        """Centred, so that sums do not cancel, and scaled exactly, so that squares are in range."""
        values, median = self.values.astype(np.float64), median.astype(np.float64)
        exponent = jnp.frexp(values[-1] / 2 - values[0] / 2)[1]
        unit = materialized(jnp.ldexp(np.float64(1), -jnp.clip(exponent, -1000, 1000)))
        return values * unit[None] - (median * unit)[None]


class EqualLine(Line):
    """Rows of equal weight: one prefix sum serves both sides, and halves are found by counting."""

    def __init__(self, x: Float[Array, "R n"]) -> None:
        self.values = materialized(sort(x).T)

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        n = len(self.values)
        sums = prefix_sums(self._standardized(self.values[n // 2]))
        size = jnp.arange(1, n, dtype=np.int32)

        def first(count: Array) -> Array:
            rows = sums.at[jnp.maximum(count - 1, 0)].get(mode="promise_in_bounds")
            return jnp.where(count[:, None] > 0, rows, 0.0)

        def halves(twice: Array) -> Array:
            return first(twice >> 1) + first((twice + 1) >> 1)

        mass, left, whole = size.astype(np.float64)[:, None], sums[:-1], sums[-1:]
        return Side(mass, left, halves(size)), Side(n - mass, left - whole, halves(n + size) - 2 * whole)

    def middles(self, size: Int[Array, " R"]) -> tuple[Int[Array, "2 R"], Int[Array, "2 R"]]:
        twice = jnp.stack([size, size + len(self.values)])
        return (twice - 1) >> 1, twice >> 1


class WeightedLine(Line):
    """Each side is summed from its own end, so that a light cluster is not lost beside a heavy."""

    def __init__(self, x: Float[Array, "R n"], weights: Float[Array, "R n"]) -> None:
        # A row of weight 0 joins the largest row that counts, so that no split can isolate it.
        largest = jnp.where(weights > 0, x, -np.inf).max(axis=1, keepdims=True)
        x = jnp.where(weights == 0, largest, x) + 0 * (x + weights)
        order = argsort(x)
        self.values = jnp.take_along_axis(x, order, axis=1).T
        weights = jnp.take_along_axis(weights, order, axis=1).T
        # Weights that were scaled or rounded must still find an exact half.
        self.slack = 4 * len(weights) ** 0.5 * np.finfo(np.float64).eps + np.finfo(weights.dtype).eps
        self.weights = weights.astype(np.float64) / weights.max(axis=0, keepdims=True)
        self.masses = prefix_sums(self.weights), prefix_sums(self.weights[::-1])

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        median = self.at(_count_below(self.masses[0], self.masses[0][-1] / 2))[0]
        values = self._standardized(median)
        left = _side(values, self.weights, self.masses[0])
        right = _side(-values[::-1], self.weights[::-1], self.masses[1])
        return left, Side(*(column[::-1] for column in right))

    def middles(self, size: Int[Array, " R"]) -> tuple[Int[Array, "2 R"], Int[Array, "2 R"]]:
        n = len(self.values)

        def from_end(masses: Array, rows: Array, factor: float) -> Array:
            half = jnp.take_along_axis(masses, rows[None] - 1, axis=0)[0] / 2
            return _count_below(masses, half * factor)[0]

        def middle(left: float, right: float) -> Array:
            first = from_end(self.masses[0], size, left)
            return jnp.stack([first, n - 1 - from_end(self.masses[1], n - size, right)])

        return middle(1 - self.slack, 1 + self.slack), middle(1 + self.slack, 1 - self.slack)


def _count_below(masses: Float[Array, "n R"], level: Float[Array, " R"]) -> Int[Array, "1 R"]:
    return (masses < level[None]).sum(axis=0, keepdims=True, dtype=np.int32)


def _side(values: Array, weights: Array, masses: Array) -> Side:
    sums = prefix_sums(weights * values)
    half = masses[:-1] / 2
    row = jax.vmap(jnp.searchsorted, in_axes=1, out_axes=1)(masses, half)
    total, mass, value = (jnp.take_along_axis(a, row, axis=0) for a in (sums, masses, values))
    return Side(masses[:-1], sums[:-1], 2 * (total - (mass - half) * value))
