"""A sample as the search holds it: in units that keep squares in range, and in one of two layouts.

Each primitive takes plain differences from a centre, so neither an offset nor a remote row costs
the other rows their digits.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import reduce
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.batching import aligned_copy
from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.keys import as_keys, as_values, tagged
from jaxgkm._numerics.modules import Module
from jaxgkm._numerics.nearest import UNROLLED, Targets, lower_quartile, total, unit_for
from jaxgkm._numerics.precision import transforming, working_dtype
from jaxgkm._numerics.sorting import take_rows
from jaxgkm._numerics.tiles import Tile, kernel, over_tiles, tile_rows

# The rows from which a typical length is read.
_PROBES = 16
# From this many rows, whose rounding errors average out, clusters within this many spreads of 0 are
# summed as they stand.
_MANY, _NEAR = 2**17, 16


class Rows(Module):
    """Positions are those of the data times `unit`. The largest weight is 1.

    Rows from `count` on are padding.
    """

    x: Array
    weights: Float[Array, " n"] | None
    unit: Float[Array, ""]
    count: int = eqx.field(static=True)

    @staticmethod
    def of(x: Any, weights: Float[Array, " n"] | None, k: int) -> "Rows":
        """From x of shape (n, p). The unit is NaN if the sample is not finite."""
        n, p = x.shape
        narrow = k <= 16 and p <= UNROLLED and k * p <= 128
        x = x if transforming() else aligned_copy(x)
        largest, _ = over_tiles(_largest, x, n, tile_rows(p), jnp.maximum)
        weights, unit = _normalised(x, weights, largest)
        if narrow:
            x, weights = _transposed(x, weights, unit)
            return Columns(x, weights, unit, n)
        if transforming():
            x = materialized(x * unit)
        elif unit != 1:
            x *= np.asarray(unit)
        return Table(x, weights, unit, n)

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def tile_size(self) -> int: ...

    @property
    def total(self) -> Float[Array, ""]:
        """The mass of all the rows."""
        return self.masses.sum(dtype=working_dtype())

    @property
    def masses(self) -> Float[Array, " n"]:
        real = jnp.arange(self.shape[0], dtype=np.int32) < self.count
        return real.astype(self.x.dtype) if self.weights is None else self.weights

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
    def points(self) -> Float[Array, "n p"]: ...

    @abstractmethod
    def squares_to(self, centers: Float[Array, "k p"], labels: Int[Array, " n"]) -> Array:
        """The squared distances to their own centres, in the centres' precision."""

    @abstractmethod
    def squares(self, point: Float[Array, " p"]) -> Float[Array, " n"]:
        """The squared distances to one point."""

    @abstractmethod
    def keys(self, targets: Targets) -> Int[Array, " n"]:
        """The least squared distances, tagged with their centres."""

    @abstractmethod
    def equal(self, points: Float[Array, "k p"], labels: Int[Array, " n"]) -> Bool[Array, " n"]:
        """Whether each row is its cluster's point, but for rounding."""

    @abstractmethod
    def force(
        self, centers: Float[Array, "k p"], labels: Int[Array, " n"], pulls: Array | None
    ) -> Float[Array, "k p"]:
        """Σ pull · (x − centre) over each cluster. A row with the label k is in none."""

    def force_of_weights(
        self, centers: Array, labels: Array, weights: Array | None, masses: Array, squares: Array
    ) -> Float[Array, "k p"]:
        """The same for r², given each cluster's mass and its sum of squares."""
        return self.force(centers, labels, weights)


class Columns(Rows):
    """For few centres: x is (p, n), and the rows fill the vector lanes."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[1], self.x.shape[0]

    @property
    def tile_size(self) -> int:
        # Each column is read once for each centre, and so should stay in the L1 cache.
        return 1024

    def holding(self, x: Float[Array, "m p"], weights: Float[Array, " m"]) -> "Columns":
        return Columns(materialized(x.T), weights, self.unit, len(x))

    def at(self, rows: Int[Array, " m"]) -> Float[Array, "m p"]:
        return self.x.at[:, rows].get(mode="promise_in_bounds", wrap_negative_indices=False).T

    def part(self, tile: Tile) -> "Columns":
        return Columns(tile.of(self.x, axis=1), tile.of(self.weights), self.unit, tile.size)

    def squares(self, point: Float[Array, " p"]) -> Float[Array, " n"]:
        return total((column - t) ** 2 for column, t in zip(self.x, point, strict=True))

    def points(self) -> Float[Array, "n p"]:
        return self.x.T

    def squares_to(self, centers: Float[Array, "k p"], labels: Int[Array, " n"]) -> Array:
        def pick(squares: Array, j: int) -> Array:
            return jnp.where(labels == j, self.squares(centers[j]), squares)

        return reduce(pick, range(1, len(centers)), self.squares(centers[0]))

    def keys(self, targets: Targets) -> Int[Array, " n"]:
        k = len(targets.centers)
        each = (tagged(self.squares(center), j, k) for j, center in enumerate(targets.centers))
        return reduce(jnp.minimum, each)

    def equal(self, points: Float[Array, "k p"], labels: Int[Array, " n"]) -> Bool[Array, " n"]:
        def own(values: Float[Array, " k"]) -> Array:
            choices = enumerate(values)
            return reduce(lambda a, b: jnp.where(labels == b[0], b[1], a), choices, values[0])

        gaps = ((column - own(t)) ** 2 for column, t in zip(self.x, points.T, strict=True))
        return total(gaps) <= own(_rounding(points) ** 2)

    def force(
        self, centers: Float[Array, "k p"], labels: Int[Array, " n"], pulls: Array | None
    ) -> Float[Array, "k p"]:
        terms = self.x[None] - centers[..., None]
        terms = terms if pulls is None else terms * pulls[None, None]
        return jnp.where(members(labels, len(centers))[:, None], terms, 0).sum(axis=2)


class Table(Rows):
    """For many: x is (n, p), and the centres or the coordinates fill the vector lanes."""

    source: tuple[Array, Tile] | None = None  # of a part: the whole, and its place there

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.x.shape[1]

    @property
    def tile_size(self) -> int:
        p = self.shape[1]
        return tile_rows(p if p <= UNROLLED else 8 * p)

    def holding(self, x: Float[Array, "m p"], weights: Float[Array, " m"]) -> "Table":
        return Table(x, weights, self.unit, len(x))

    def at(self, rows: Int[Array, " m"]) -> Float[Array, "m p"]:
        return take_rows(self.x, rows)

    def part(self, tile: Tile) -> "Table":
        return Table(tile.of(self.x), tile.of(self.weights), self.unit, tile.size, (self.x, tile))

    def squares(self, point: Float[Array, " p"]) -> Float[Array, " n"]:
        return ((self.x - point[None]) ** 2).sum(axis=1)

    def points(self) -> Float[Array, "n p"]:
        return self.x

    def squares_to(self, centers: Float[Array, "k p"], labels: Int[Array, " n"]) -> Array:
        return ((self.x - take_rows(centers, labels)) ** 2).sum(axis=1)

    def keys(self, targets: Targets) -> Int[Array, " n"]:
        assert self.source is not None
        return targets.keys(*self.source)

    def equal(self, points: Float[Array, "k p"], labels: Int[Array, " n"]) -> Bool[Array, " n"]:
        return self.squares_to(points, labels) <= take_rows(_rounding(points) ** 2, labels)

    def force(
        self, centers: Float[Array, "k p"], labels: Int[Array, " n"], pulls: Array | None
    ) -> Float[Array, "k p"]:
        terms = self.x - take_rows(materialized(jnp.pad(centers, [(0, 1), (0, 0)])), labels)
        terms = terms if pulls is None else terms * pulls[:, None]
        return _scattered(terms, labels, len(centers))

    def force_of_weights(
        self, centers: Array, labels: Array, weights: Array | None, masses: Array, squares: Array
    ) -> Float[Array, "k p"]:
        assert self.source is not None
        whole, tile = self.source
        if len(whole) < _MANY:
            return self.force(centers, labels, weights)

        def from_totals() -> Array:
            terms = tile.of(whole) if weights is None else tile.of(whole) * weights[:, None]
            return _scattered(terms, labels, len(centers)) - masses[:, None] * centers

        # Looking up each row's centre is slow, and saves no digits unless a cluster is far from 0.
        near = masses * (centers**2).max(axis=1) <= _NEAR**2 * squares
        return lax.cond(
            near.all(),
            from_totals,
            lambda: replace(self, x=tile.of(whole)).force(centers, labels, weights),
        )


def _rounding(points: Float[Array, "k p"]) -> Float[Array, " k"]:
    """A few of their last digits, unless those matter beside the typical length of 1."""
    eps = np.finfo(points.dtype).eps
    return materialized(jnp.minimum(32 * eps * jnp.abs(points).sum(axis=1), eps**0.5))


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
    unit = unit_for(lower_quartile(gaps, largest), largest)
    # Data of an ordinary size is left as it is.
    unit = jnp.where((unit >= 2**-6) & (unit <= 4) & (largest < 2.0**60), 1, unit)
    return weights, jnp.where(largest < np.inf, unit, np.nan)


@kernel
def _transposed(x: Float[Array, "n p"], weights: Array | None, unit: Array) -> tuple:
    """Padded, since a loop's last, partial vector costs as much as a dozen whole ones."""
    spare = -len(x) % (256 // x.dtype.itemsize)
    columns = materialized(jnp.pad(x.T * unit, [(0, 0), (0, spare)]))
    return columns, None if weights is None else jnp.pad(weights, (0, spare))
