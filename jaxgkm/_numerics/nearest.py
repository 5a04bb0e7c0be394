"""The nearest of many centres to each row of a tile, with no array of shape (rows, k, p)."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.keys import index_of, power_of_two, tagged
from jaxgkm._numerics.sorting import materialized, take_rows

# Sums of up to this many terms are written out, which XLA then holds in registers.
UNROLLED = 32


def total(terms: Iterable[Array]) -> Array:
    """In two chains of additions, which run side by side."""
    terms = list(terms)
    return reduce(jnp.add, [reduce(jnp.add, terms[i::2]) for i in range(min(2, len(terms)))])


def squared_gaps(a: Float[Array, "m p"], b: Float[Array, "k p"]) -> Float[Array, "m k"]:
    if a.shape[1] > UNROLLED:
        return materialized(((a[:, None] - b[None]) ** 2).sum(axis=2))
    columns = materialized(b.T)
    return total((a[:, q, None] - column[None]) ** 2 for q, column in enumerate(columns))


def unit_for(typical: Float[Array, ""], largest: Float[Array, ""]) -> Float[Array, ""]:
    """A power of 2 that takes a typical length to about 1, and lets no difference overflow."""
    return 1 / power_of_two(jnp.maximum(typical, largest / np.finfo(largest.dtype).max * 16))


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

    def keys(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        """Each row's least squared distance, tagged with that centre."""
        if self.expandable is None:
            return self._by_differences(x)
        return lax.cond(self.expandable, self._by_products, self._by_differences, x)

    def _by_differences(self, x: Array) -> Array:
        k, p = self.centers.shape
        # The centres fill the vector lanes. Spare lanes repeat the last one, and so lose the tie.
        lanes = 1 if p > UNROLLED else min(64 // x.dtype.itemsize, 1 << (k - 1).bit_length())
        centers = jnp.pad(self.centers, [(0, -k % lanes), (0, 0)], mode="edge")
        labels = jnp.minimum(jnp.arange(len(centers), dtype=f"i{x.dtype.itemsize}"), k - 1)
        return tagged(squared_gaps(x, centers), labels[None], k).min(axis=1)

    def _by_products(self, x: Array) -> Array:
        assert self.origin is not None
        k, centers = len(self.centers), self.centers - self.origin[None]
        products = jnp.matmul(centers, (x - self.origin[None]).T, precision="highest")
        scores = materialized(products) - materialized((centers**2).sum(axis=1) / 2)[:, None]
        best, labels = scores[0], jnp.zeros(len(x), f"i{x.dtype.itemsize}")
        if k > 2 * UNROLLED:
            labels = jnp.argmax(scores, axis=0).astype(labels.dtype)
        else:
            for j in range(1, k):
                labels, best = jnp.where(scores[j] > best, j, labels), jnp.maximum(scores[j], best)
        labels = materialized(labels)
        return tagged(((x - take_rows(self.centers, labels)) ** 2).sum(axis=1), labels, k)

    def labels(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        return index_of(self.keys(x), len(self.centers)).astype(np.int32)
