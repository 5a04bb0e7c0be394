"""Where a function with whole-number values changes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

PARTS = 4


def first_true(chosen: Bool[Array, " n"], size: int) -> Int[Array, " size"]:
    """The places of the first few, padded with the last place."""
    places = (chosen.cumsum()[None] <= jnp.arange(size)[:, None]).sum(axis=1)
    return jnp.minimum(places, len(chosen) - 1)


def find_changes(
    signature: Callable[[Float[Array, " m"]], Int[Array, " m"]],
    grid: Float[Array, " most*PARTS+1"],
    resolution: Any,
    margin: float,
) -> tuple[Float[Array, " most"], Int[Array, ""]]:
    """The changes, padded with the grid's end; and their count, which is over `most` if some are
    lost. Those within the `margin` of each other are one, which rounding has made flicker."""
    most = len(grid) // PARTS
    rows, fractions = jnp.arange(most), jnp.linspace(0, 1, PARTS + 1)

    def narrow(state: tuple[Array, Array]) -> tuple[Array, Array]:
        points, count = state
        values = signature(points.ravel()).reshape(points.shape)
        changed = (values[:, 1:] != values[:, :-1]) & (rows < count)[:, None]
        changed &= (jnp.ptp(points, axis=1) > margin)[:, None] | (changed.cumsum(axis=1) == 1)
        places = first_true(changed.ravel(), most)
        low, high = points[:, :-1].ravel()[places, None], points[:, 1:].ravel()[places, None]
        # The ends are kept to the bit, so that each interval still holds its change.
        points = jnp.where(fractions[None] == 1, high, low + (high - low) * fractions[None])
        return points, changed.sum(dtype=np.int32)

    def unfinished(state: tuple[Array, Array]) -> Array:
        points, count = state
        return ((jnp.ptp(points, axis=1) > resolution) & (rows < count)).any() & (count <= most)

    first = grid[PARTS * np.arange(most)[:, None] + np.arange(PARTS + 1)[None]]
    points, count = lax.while_loop(unfinished, narrow, (first, jnp.int32(most)))
    found = points[:, PARTS // 2]
    distinct = (rows < count) & (jnp.diff(found, prepend=-np.inf) > margin)
    found = jnp.where(rows < distinct.sum(), found[first_true(distinct, most)], grid[-1])
    return found, jnp.where(count > most, count, distinct.sum(dtype=np.int32))
