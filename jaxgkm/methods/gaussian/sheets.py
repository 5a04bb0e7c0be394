"""A sample as the search for normal densities holds it: rescaled, and cut into tiles."""

from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.matrices import SMALL
from jaxgkm._numerics.nearest import lower_quartile, unit_for
from jaxgkm._numerics.sorting import prefix_sums, ranks, take_rows

# The rows from which a middle and a typical length are read.
_PROBES = 17


def reach(dtype: np.dtype) -> float:
    """Rows are moved in to so many typical lengths, where their fourth powers are finite."""
    return float(np.finfo(dtype).max) ** 0.2


def drawn_rows(weights: Float[Array, " n"] | None, n: int, u: Float[Array, " m"]) -> Array:
    """One row from each of m equal parts of the mass."""
    places = (jnp.arange(len(u)) + u) / len(u)
    if weights is None:
        return jnp.minimum((places * n).astype(np.int32), n - 1)
    masses = prefix_sums(weights)
    targets = jnp.clip(places, np.finfo(np.float32).eps, 1) * masses[-1]
    return jnp.minimum(jnp.searchsorted(masses, targets), n - 1).astype(np.int32)


class Units(NamedTuple):
    """Powers of 2 that take each column's typical length to about 1."""

    unit: Float[Array, " p"]
    middle: Float[Array, " p"]  # times the unit; it is among the bulk of the rows

    @staticmethod
    def of(x: Float[Array, "n p"], weights: Float[Array, " n"] | None, by_column: bool) -> "Units":
        # The golden ratio's multiples follow no period that the rows may have.
        u = (jnp.arange(1, _PROBES + 1) * 0.6180339887) % 1
        probes = materialized(take_rows(x, drawn_rows(weights, len(x), u)))
        median = jax.vmap(ranks, 1, 1)(probes) == _PROBES // 2
        middle = jnp.where(median, probes, 0).sum(axis=0)
        gaps = jnp.abs(probes / 2 - jnp.roll(probes, 1, axis=0) / 2)
        widest, largest = jnp.abs(x / 2 - middle[None] / 2).max(axis=0), jnp.abs(middle)
        if not by_column:
            gaps, widest, largest = (a.max(axis=-1, keepdims=True) for a in (gaps, widest, largest))
        typical = jnp.where(widest > 0, lower_quartile(gaps, widest), largest + (largest == 0))
        unit = jnp.broadcast_to(unit_for(2 * typical, largest), middle.shape)
        return materialized(Units(unit, middle * unit))

    def applied(self, x: Float[Array, "m p"]) -> Float[Array, "m p"]:
        middle, far = self.middle[None], reach(x.dtype)
        return jnp.clip(x * self.unit[None], middle - far, middle + far)

    def too_far(self, x: Float[Array, "m p"]) -> Bool[Array, " m"]:
        """Whether rows in these units may have been moved in."""
        return (jnp.abs(x - self.middle[None]) > reach(x.dtype) / 2).any(axis=1)


class Layout(NamedTuple):
    size: int  # of a tile
    drawn: int  # the tiles of the subset, which come first
    whole: int  # those of the sample

    @staticmethod
    def of(n: int, p: int, subset: int) -> "Layout":
        """The subset, of about that many rows, is left out unless it is far smaller than n."""
        most = 2400 // (p + 1) if p <= SMALL else 2048  # A tile stays in the L1 cache.
        # Whole vectors, but no power of 2, whose columns would compete for lines of the cache.
        sizes = (32 * -(-n // (32 * tiles)) for tiles in count(-(-n // most)))
        size = next(size for size in sizes if size % 512)
        drawn = max(1, round(subset / size))
        return Layout(size, drawn * (n > 2 * drawn * size), -(-n // size))


class Sheets(NamedTuple):
    """Each tile has the columns of its rows, and then a column of ones. Padding has no weight."""

    x: Float[Array, "tiles p+1 size"]
    weights: Float[Array, "tiles size"]
    drawn: Float[Array, "m p"]  # rows of equal weight, from which starts are made

    @staticmethod
    def of(x: Float[Array, "n p"], weights: Any, layout: Layout, u: Any) -> "Sheets":
        """For a search, `u` has a uniform number for each row of the subset, or of the sample."""
        (n, p), (size, _, whole) = x.shape, layout
        as_it_is = u is None or (weights is None and not layout.drawn)
        drawn = x if as_it_is else take_rows(x, drawn_rows(weights, n, u))
        weights = jnp.ones(n, x.dtype) if weights is None else weights
        if layout.drawn:
            x, weights = (
                jnp.concatenate([drawn, x]),
                jnp.pad(weights, (len(u), 0), constant_values=1),
            )
        x = jnp.pad(x, [(0, whole * size - n), (0, 1)], constant_values=1)
        weights = jnp.pad(weights, (0, whole * size - n)).reshape(-1, size)
        return materialized(Sheets(x.reshape(-1, size, p + 1).mT, weights, drawn))

    def row(self, index: Int[Array, ""]) -> Float[Array, " p"]:
        size = self.weights.shape[1]
        return self.x[index // size, :-1, index % size]
