"""Finding a root, without derivatives."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float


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
