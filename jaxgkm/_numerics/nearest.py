"""The nearest of many centres to each row of a tile, with no array of shape (rows, k, p)."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.keys import index_of, power_of_two, tagged
from jaxgkm._numerics.sorting import take_rows
from jaxgkm._numerics.tiles import Tile

# Sums of up to this many terms are written out, which XLA then holds in registers.
UNROLLED = 32


def total(terms: Iterable[Array]) -> Array:
    """In two chains of additions, which run side by side."""
    terms = list(terms)
    return reduce(jnp.add, [reduce(jnp.add, terms[i::2]) for i in range(min(2, len(terms)))])


def squared_gaps(
    a: Float[Array, "n p"], b: Float[Array, "k p"], tile: Tile | None = None
) -> Float[Array, "m k"]:
    """From each row of `a`, or of a tile of it, to each of `b`."""
    tile = tile or Tile(0, len(a))
    if a.shape[1] > UNROLLED:
        return materialized(((tile.of(a)[:, None] - b[None]) ** 2).sum(axis=2))
    pairs = zip(tile.columns(a), materialized(b.T), strict=True)
    return total((x - t[None]) ** 2 for x, t in pairs)


def lower_quartile(gaps: Float[Array, "m *p"], largest: Float[Array, "*p"]) -> Float[Array, "*p"]:
    """Of a few gaps, not counting zeros; or `largest` if all are 0."""
    ranks = ((gaps[None] <= gaps[:, None]) & (gaps[None] > 0)).sum(axis=1)
    above = (gaps > 0) & (4 * ranks >= (gaps > 0).sum(axis=0, keepdims=True))
    return jnp.where(above, gaps, largest[None]).min(axis=0)


def unit_for(typical: Float[Array, ""], largest: Float[Array, ""]) -> Float[Array, ""]:
    """A power of 2 that takes a typical length to about 1, and lets no difference overflow."""
    return 1 / power_of_two(jnp.maximum(typical, largest * float(4 * np.finfo(largest.dtype).tiny)))


def _first_best(scores: Float[Array, "k m"]) -> Int[Array, " m"]:
    """`argmax` down the columns, as a knockout, which keeps to whole vectors."""
    k, m = scores.shape
    size = k if k <= 4 * UNROLLED else UNROLLED
    heats = jnp.pad(scores, [(0, -k % size), (0, 0)], mode="edge").reshape(-1, size, m)
    best, places = heats[:, 0], jnp.zeros((len(heats), m), f"i{scores.dtype.itemsize}")
    for j in range(1, size):
        wins = heats[:, j] > best
        best, places = jnp.where(wins, heats[:, j], best), jnp.where(wins, j, places)
    if len(heats) == 1:
        return places[0]
    heat = _first_best(materialized(best))
    return heat * size + jnp.take_along_axis(places, heat[None], axis=0, mode="clip")[0]


class Targets(NamedTuple):
    """Centres, with what the search by matrix products needs if that is the faster one."""

    centers: Float[Array, "k p"]
    origin: Float[Array, " p"] | None = None
    expandable: Bool[Array, ""] | None = None

    @staticmethod
    def of(centers: Float[Array, "k p"]) -> "Targets":
        k, p = centers.shape
        if p < 20 or k * p < 512:
            return Targets(centers)
        gaps = squared_gaps(centers, centers)
        middle = jnp.argmin(jnp.sqrt(jnp.minimum(gaps, np.finfo(gaps.dtype).max)).sum(axis=1))
        closest = jnp.where(np.eye(k, dtype=bool), np.inf, gaps).min(axis=1)
        # |x − c|², expanded about the origin, errs by ε|c|², which must be small beside each gap.
        sizes = gaps[middle]
        sound = (sizes <= np.finfo(gaps.dtype).eps ** (-1 / 3) * closest) & (sizes < np.inf)
        return Targets(centers, centers[middle], sound.all())

    def keys(self, x: Float[Array, "n p"], tile: Tile) -> Int[Array, " m"]:
        """Each row's least squared distance, tagged with that centre."""
        if self.expandable is None:
            return self._by_differences(x, tile)
        return lax.cond(
            self.expandable,
            lambda: self._by_products(tile.of(x)),
            lambda: self._by_differences(x, tile),
        )

    def _by_differences(self, x: Array, tile: Tile) -> Array:
        k, p = self.centers.shape
        # The centres fill the vector lanes. Spare lanes repeat the last one, and so lose the tie.
        lanes = 1 if p > UNROLLED else min(64 // x.dtype.itemsize, 1 << (k - 1).bit_length())
        centers = jnp.pad(self.centers, [(0, -k % lanes), (0, 0)], mode="edge")
        labels = jnp.minimum(jnp.arange(len(centers), dtype=f"i{x.dtype.itemsize}"), k - 1)
        return tagged(squared_gaps(x, centers, tile), labels[None], k).min(axis=1)

    def _by_products(self, x: Array) -> Array:
        assert self.origin is not None
        k, centers = len(self.centers), self.centers - self.origin[None]
        products = jnp.matmul(centers, (x - self.origin[None]).T, precision="highest")
        scores = materialized(products) - materialized((centers**2).sum(axis=1) / 2)[:, None]
        labels = materialized(_first_best(scores))
        return tagged(((x - take_rows(self.centers, labels)) ** 2).sum(axis=1), labels, k)

    def labels(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        return index_of(self.keys(x, Tile(0, len(x))), len(self.centers)).astype(np.int32)
