"""A sample as the search holds it: in units that keep squares in range, and in one of two layouts.

Each primitive takes plain differences from a centre, so neither an offset nor a remote row costs
the other rows their digits.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import reduce
from typing import TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.keys import as_keys, as_values, tagged
from jaxgkm._numerics.nearest import UNROLLED, Targets, total, unit_for
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.sorting import in_one_kernel, materialized, take_rows
from jaxgkm._numerics.tiles import Tile, kernel, over_tiles

T = TypeVar("T")

# The rows from which a typical length is read.
_PROBES = 16


class Rows(eqx.Module):
    """Positions are those of the data times `unit`. The largest weight is 1.

    Rows from `count` on are padding.
    """

    x: Array
    weights: Float[Array, " n"] | None
    unit: Float[Array, ""]
    count: int = eqx.field(static=True)

    @staticmethod
    def of(x: Float[Array, "n p"], weights: Float[Array, " n"] | None, k: int) -> "Rows":
        """With a unit of NaN if the sample is not finite."""
        n, p = x.shape
        largest, _ = over_tiles(_largest, x, n, p, jnp.maximum)
        weights, unit = _normalised(x, weights, largest)
        if k <= 8 and p <= UNROLLED and k * p <= 128:
            return Columns(*_transposed(x, weights, unit), unit, n)
        return Table(x, weights, unit, n)

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    def total(self) -> Float[Array, ""]:
        """The mass of all the rows."""
        return self.masses.sum(dtype=working_dtype())

    @property
    def masses(self) -> Float[Array, " n"]:
        real = jnp.arange(self.shape[0], dtype=np.int32) < self.count
        return real.astype(self.x.dtype) if self.weights is None else self.weights

    def compact(self, loop: Callable[[], T]) -> T:
        """Run a loop of passes over these rows, as one kernel if the layout allows."""
        return loop()

    def counted(self, tile: Tile) -> Bool[Array, " size"] | bool:
        """Which of a tile's rows have mass."""
        if self.weights is not None:
            return tile.of(self.weights) > 0
        return self.count == self.shape[0] or tile.rows < self.count

    @abstractmethod
    def holding(self, x: Float[Array, "m p"], weights: Float[Array, " m"]) -> "Rows":
        """Other rows, given in these units."""

    @abstractmethod
    def at(self, rows: Int[Array, " m"]) -> Float[Array, "m p"]: ...

    @abstractmethod
    def part(self, tile: Tile) -> "Rows":
        """Those rows, on which the methods below work."""

    @abstractmethod
    def squares(self, point: Float[Array, " p"]) -> Float[Array, " n"]:
        """The squared distances to one point."""

    @abstractmethod
    def keys(self, targets: Targets) -> Int[Array, " n"]:
        """The least squared distances, tagged with their centres."""

    @abstractmethod
    def equal(self, points: Float[Array, "k p"], labels: Int[Array, " n"]) -> Bool[Array, " n"]:
        """Whether each row is its cluster's point."""

    @abstractmethod
    def force(
        self, centers: Float[Array, "k p"], labels: Int[Array, " n"], pulls: Array | None
    ) -> Float[Array, "k p"]:
        """Σ pull · (x − centre) over each cluster. A row with the label k is in none."""


class Columns(Rows):
    """For few centres: x is (p, n), and the rows fill the vector lanes."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[1], self.x.shape[0]

    def compact(self, loop: Callable[[], T]) -> T:
        return in_one_kernel(loop)()

    def holding(self, x: Float[Array, "m p"], weights: Float[Array, " m"]) -> "Columns":
        return Columns(materialized(x.T), weights, self.unit, len(x))

    def at(self, rows: Int[Array, " m"]) -> Float[Array, "m p"]:
        return self.x.at[:, rows].get(mode="promise_in_bounds", wrap_negative_indices=False).T

    def part(self, tile: Tile) -> "Columns":
        return Columns(tile.of(self.x, axis=1), tile.of(self.weights), self.unit, tile.size)

    def squares(self, point: Float[Array, " p"]) -> Float[Array, " n"]:
        return total((column - t) ** 2 for column, t in zip(self.x, point, strict=True))

    def keys(self, targets: Targets) -> Int[Array, " n"]:
        k = len(targets.centers)
        each = (tagged(self.squares(center), j, k) for j, center in enumerate(targets.centers))
        return reduce(jnp.minimum, each)

    def equal(self, points: Float[Array, "k p"], labels: Int[Array, " n"]) -> Bool[Array, " n"]:
        def is_point(j: int) -> Array:
            return reduce(jnp.logical_and, map(jnp.equal, self.x, points[j]), labels == j)

        return reduce(jnp.logical_or, map(is_point, range(len(points))))

    def force(
        self, centers: Float[Array, "k p"], labels: Int[Array, " n"], pulls: Array | None
    ) -> Float[Array, "k p"]:
        terms = self.x[None] - centers[..., None]
        terms = terms if pulls is None else terms * pulls[None, None]
        return jnp.where(members(labels, len(centers))[:, None], terms, 0).sum(axis=2)


class Table(Rows):
    """For many: x is the data itself, (n, p), and only a tile at a time is scaled."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]

    def holding(self, x: Float[Array, "m p"], weights: Float[Array, " m"]) -> "Table":
        return Table(x / self.unit, weights, self.unit, len(x))

    def at(self, rows: Int[Array, " m"]) -> Float[Array, "m p"]:
        return take_rows(self.x, rows) * self.unit

    def part(self, tile: Tile) -> "Table":
        x = materialized(tile.of(self.x) * self.unit)
        return Table(x, tile.of(self.weights), jnp.ones_like(self.unit), tile.size)

    def squares(self, point: Float[Array, " p"]) -> Float[Array, " n"]:
        return ((self.x * self.unit - point[None]) ** 2).sum(axis=1)

    def keys(self, targets: Targets) -> Int[Array, " n"]:
        return targets.keys(self.x)

    def equal(self, points: Float[Array, "k p"], labels: Int[Array, " n"]) -> Bool[Array, " n"]:
        return (self.x == take_rows(points, labels)).all(axis=1)

    def force(
        self, centers: Float[Array, "k p"], labels: Int[Array, " n"], pulls: Array | None
    ) -> Float[Array, "k p"]:
        terms = self.x - take_rows(jnp.concatenate([centers, centers[:1]]), labels)
        terms = terms if pulls is None else terms * pulls[:, None]
        return _scattered(terms, labels, len(centers))


def members(labels: Int[Array, " n"], k: int) -> Bool[Array, "k n"]:
    return labels[None] == jnp.arange(k, dtype=labels.dtype)[:, None]


def _scattered(values: Array, labels: Int[Array, " n"], k: int) -> Array:
    sums = jnp.zeros((k + 1, *values.shape[1:]), values.dtype)
    return sums.at[labels].add(values, mode="promise_in_bounds", wrap_negative_indices=False)[:k]


def by_cluster(values: Float[Array, " n"], labels: Int[Array, " n"], k: int) -> Float[Array, " k"]:
    if k > UNROLLED:
        return _scattered(values, labels, k)
    return jnp.where(members(labels, k), values[None], 0).sum(axis=1)


def _largest(x: Array, tile: Tile) -> tuple[Array, None]:
    # As keys, NaN is the largest of all.
    return as_keys(jnp.abs(tile.of(x))).max(), None


@kernel
def _normalised(x: Array, weights: Array | None, largest: Array) -> tuple[Array | None, Array]:
    """The weights, and a unit from the lower quartile of the gaps between some rows."""
    n, largest = len(x), as_values(largest)
    rows = jnp.arange(min(n, _PROBES), dtype=np.int32) * max(1, n // _PROBES)
    if weights is not None:
        weights = (weights / weights.max()).astype(x.dtype)
        rows = jnp.where(weights[rows] > 0, rows, jnp.argmax(weights))
        largest = jnp.where(jnp.isnan(weights).any(), np.nan, largest)
    probes = take_rows(x, rows) / 2
    gaps = jnp.abs(probes - jnp.roll(probes, 1, axis=0)).max(axis=1)
    ranks = ((gaps[None] <= gaps[:, None]) & (gaps[None] > 0)).sum(axis=1)
    typical = jnp.where((gaps > 0) & (4 * ranks >= (gaps > 0).sum()), gaps, largest).min()
    return weights, jnp.where(largest < np.inf, unit_for(typical, largest), np.nan)


@kernel
def _transposed(x: Float[Array, "n p"], weights: Array | None, unit: Array) -> tuple:
    """Padded, since a loop's last, partial vector costs as much as a dozen whole ones."""
    spare = -len(x) % (256 // x.dtype.itemsize)
    columns = materialized(jnp.pad(x.T * unit, [(0, 0), (0, spare)]))
    return columns, None if weights is None else jnp.pad(weights, (0, spare))
