"""A batch of samples, with the sorted form that every exact method on the line shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxgkm._numerics.batching import in_float64
from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.sorting import argsort, prefix_sums, sort, take_rows


@dataclass(frozen=True)
class Batch:
    """R samples of n rows. Methods fitted to the same batch share its sort and its sums."""

    x: Float[Array, "R n *p"]
    weights: Float[Array, "R n"] | None = None
    groups: Int[Array, "R n"] | None = None

    @property
    def rows(self) -> Float[Array, "R n p"]:
        """In the working precision."""
        return self.x.reshape(*self.x.shape[:2], -1).astype(working_dtype())

    @cached_property
    def line(self) -> "Line":
        """On the line, the sorted rows, which need x64 on."""
        x, weights = jax.lax.stop_gradient((self.x, self.weights))
        return EqualLine(x) if weights is None else WeightedLine(x, weights)

    def in_float64(self, function: Callable[..., PyTree], *columns: Array) -> PyTree:
        """`function(self, *columns)` with x64 on, whatever the caller's precision.

        In float32, prefix sums miss the best split of one large sample in six.
        """
        if working_dtype() == np.float64:
            return function(self, *columns)
        sealed = in_float64(lambda x, weights, *rest: function(Batch(x, weights), *rest))
        return sealed(self.x, self.weights, *columns)

    def average(self, values: Float[Array, "R n"]) -> Float[Array, " R"]:
        if self.weights is None:
            return values.mean(axis=1)
        weights = self.weights.astype(values.dtype)
        weights = weights / jax.lax.stop_gradient(weights.max(axis=1, keepdims=True))
        values = jnp.where((weights == 0) & jnp.isinf(values), 0.0, values)
        return (weights * values).sum(axis=1) / weights.sum(axis=1)


class Side(NamedTuple):
    """One cluster at each of the n − 1 splits, in a coordinate that grows towards the split."""

    mass: Float[Array, "splits R"]
    total: Float[Array, "splits R"]  # Σ weight · x over the cluster
    outer: Float[Array, "splits R"]  # twice the same sum over the outer half of its mass


class Line(ABC):
    """Sorted samples, with the replicates last so that work on a row fills the vector lanes.

    Sums are of values less their median, so that they do not cancel, and times `unit`, a power
    of 2 that keeps their squares in range.
    """

    weights: Float[Array, "n R"] | None = None

    def __init__(self, values: Float[Array, "n R"], median: Float[Array, " R"]) -> None:
        self.values = values
        low, high = values[0].astype(np.float64), values[-1].astype(np.float64)
        exponent = (jax.lax.bitcast_convert_type(high / 2 - low / 2, np.int64) >> 52) - 1022
        self.unit = jax.lax.bitcast_convert_type(
            (1023 - jnp.clip(exponent, -999, 999)) << 52, np.float64
        )
        self.unit, self.offset = materialized((self.unit, median.astype(np.float64) * self.unit))
        self.standard = values.astype(np.float64) * self.unit[None] - self.offset[None]

    @property
    @abstractmethod
    def sides(self) -> tuple[Side, Side]:
        """The left and the right cluster."""

    @abstractmethod
    def middles(self, size: Int[Array, " R"]) -> tuple[Int[Array, "2 R"], Int[Array, "2 R"]]:
        """The lower and upper middle rows of both clusters, when the left has `size` rows."""

    @property
    def is_finite(self) -> Bool[Array, " R"]:
        return jnp.isfinite(self.values[0]) & jnp.isfinite(self.values[-1])

    def at(self, rows: Int[Array, "m R"]) -> Float[Array, "m R"]:
        return _take(self.values, rows)

    def means(self, size: Int[Array, " R"]) -> tuple[Float[Array, "2 R"], Bool[Array, " R"]]:
        """Both clusters' means from the sums, and whether both have some 12 correct digits."""
        mass, total = (
            jnp.concatenate([_take(column, size[None] - 1) for column in columns])
            for columns in zip(*(side[:2] for side in self.sides), strict=True)
        )
        first = self.at(jnp.stack([jnp.zeros_like(size), size]))
        last = self.at(jnp.stack([size - 1, jnp.full_like(size, len(self.values) - 1)]))
        means = (self.offset[None] + np.array([[1], [-1]]) * total / mass) / self.unit[None]
        means = jnp.clip(means, first, last)
        # Rounding in a sum grows with the whole range, and a mean divides it by its own mass.
        rounding = mass.sum(axis=0, keepdims=True) / mass / self.unit[None]
        accurate = (rounding <= 2**11 * (jnp.abs(means) + (last - first))) | (first == last)
        return means, accurate.all(axis=0)


class EqualLine(Line):
    """Rows of equal weight: one prefix sum serves both sides, and halves are found by counting."""

    def __init__(self, x: Float[Array, "R n"]) -> None:
        values = materialized(sort(x).T)
        super().__init__(values, values[len(values) // 2])

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        n, sums = len(self.values), prefix_sums(self.standard)

        def halves(twice: Int[Array, " splits"]) -> Array:
            # Half of one row has no whole row below it.
            lower = take_rows(sums, jnp.maximum((twice >> 1) - 1, 0)) * (twice > 1)[:, None]
            return lower + take_rows(sums, (twice - 1) >> 1)

        size = jnp.arange(1, n, dtype=np.int32)
        mass, left, whole = size[:, None].astype(np.float64), sums[:-1], sums[-1:]
        right = Side(n - mass, left - whole, halves(n + size) - 2 * whole)
        return Side(mass, left, halves(size)), right

    def middles(self, size: Int[Array, " R"]) -> tuple[Int[Array, "2 R"], Int[Array, "2 R"]]:
        twice = jnp.stack([size, size + len(self.values)])
        return (twice - 1) >> 1, twice >> 1


class WeightedLine(Line):
    """Each side is summed from its own end, so that a light cluster is not lost beside a heavy."""

    def __init__(self, x: Float[Array, "R n"], weights: Float[Array, "R n"]) -> None:
        # A row of weight 0 joins the largest row that counts, so that no split can isolate it.
        largest = jnp.where(weights > 0, x, -np.inf).max(axis=1, keepdims=True)
        x = jnp.where(jnp.isnan(x + weights), np.nan, jnp.where(weights > 0, x, largest))
        order = argsort(x).T
        values, weights = _take(x.T, order), _take(weights.T, order)
        # Weights that were scaled or rounded must still find an exact half.
        self.slack = float(np.finfo(weights.dtype).eps + len(weights) ** 0.5 * 2.0**-50)
        self.weights = weights = weights.astype(np.float64) / weights.max(axis=0, keepdims=True)
        self.masses = prefix_sums(weights), prefix_sums(weights[::-1])
        middle = _count_below(self.masses[0], self.masses[0][-1] / 2)
        super().__init__(values, _take(values, middle[None])[0])

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        assert self.weights is not None
        left = _side(self.standard, self.weights, self.masses[0])
        right = _side(-self.standard[::-1], self.weights[::-1], self.masses[1])
        return left, Side(*(column[::-1] for column in right))

    def middles(self, size: Int[Array, " R"]) -> tuple[Int[Array, "2 R"], Int[Array, "2 R"]]:
        n, (left, right) = len(self.values), self.masses
        left_half = _take(left, size[None] - 1)[0] / 2
        right_half = _take(right, n - size[None] - 1)[0] / 2

        def middle(nudge: float) -> Array:
            from_left = _count_below(left, left_half * (1 + nudge))
            return jnp.stack([from_left, n - 1 - _count_below(right, right_half * (1 - nudge))])

        return middle(-self.slack), middle(self.slack)


def _take(columns: Float[Array, "n #R"], rows: Int[Array, "m R"]) -> Float[Array, "m R"]:
    return jnp.take_along_axis(columns, rows, axis=0, mode="clip")


def _count_below(masses: Float[Array, "n R"], level: Float[Array, " R"]) -> Int[Array, " R"]:
    return (masses < level[None]).sum(axis=0, dtype=np.int32)


def _side(values: Array, weights: Array, masses: Array) -> Side:
    sums, half = prefix_sums(weights * values), masses[:-1] / 2
    row = jax.vmap(jnp.searchsorted, in_axes=1, out_axes=1)(masses, half)
    outer = _take(sums, row) - (_take(masses, row) - half) * _take(values, row)
    # A side that holds only rows of weight 0 gains nothing.
    return Side(jnp.maximum(masses[:-1], np.finfo(np.float64).tiny), sums[:-1], 2 * outer)
