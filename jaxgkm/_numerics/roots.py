"""Finding a root, without derivatives."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

_NEWTON_STEPS = 8


def bisect(
    holds: Callable[[Array], Bool[Array, "*batch"]],
    low: Float[Array, "*batch"],
    high: Float[Array, "*batch"],
) -> Float[Array, "*batch"]:
    """The least float in (low, high] from which `holds` is true. It has no derivative.

    Halving the count of floats in the interval, rather than its length, reaches the last bit in
    a fixed number of steps at any scale, even from infinite ends.
    """
    integer = np.iinfo(f"int{8 * low.dtype.itemsize}")

    def flip_negatives(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ integer.max, bits)

    def rank(x: Array) -> Array:
        return flip_negatives(lax.bitcast_convert_type(lax.stop_gradient(x), integer.dtype))

    def value(rank: Array) -> Array:
        return lax.bitcast_convert_type(flip_negatives(rank), low.dtype)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        below, above = ends
        middle = (below >> 1) + (above >> 1) + ((below | above) & 1)
        found = holds(value(middle))
        return jnp.where(found, below, middle), jnp.where(found, middle, above)

    return value(lax.fori_loop(0, integer.bits, halve, (rank(low), rank(high)))[1])


def from_table(
    terms: Callable[[Array], tuple[Array, Array]], grid: Float[Array, " g"], levels: Array
) -> tuple[Array, Bool[Array, " m"]]:
    """Where the sum of two terms, which increases, reaches each level; and whether that was found.

    Newton's method starts from the values on a grid, and must stay in its interval.
    """
    table = jnp.add(*terms(grid))
    upper = jnp.clip(jnp.searchsorted(table, levels), 1, len(grid) - 1)
    low, high, below, above = grid[upper - 1], grid[upper], table[upper - 1], table[upper]
    eps = np.finfo(grid.dtype).eps

    def step(state: tuple) -> tuple:
        count, x, _ = state
        (coarse, fine), slopes = jax.jvp(terms, (x,), (jnp.ones_like(x),))
        move = ((levels - coarse) - fine) / jnp.add(*slopes)
        # What is then left is about the square of this step.
        found = jnp.abs(move) <= eps**0.5 * (high - low) + eps * jnp.abs(x)
        return count + 1, jnp.clip(x + move, low, high), found & (high - low < np.inf)

    def unfinished(state: tuple) -> Array:
        return (state[0] < _NEWTON_STEPS) & ~state[2].all()

    start = low + (high - low) * jnp.clip((levels - below) / (above - below), 0, 1)
    return lax.while_loop(unfinished, step, (0, start, jnp.zeros(start.shape, bool)))[1:]
