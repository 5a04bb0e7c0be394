"""Finding a root, and separately differentiating it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgkm._numerics.status import nan_where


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


def implicit_root(
    equation: Callable[[Array], Array], root: Float[Array, " k"], exists: ArrayLike = True
) -> Float[Array, " k"]:
    """Give `root` the derivatives, of every order, that keep `equation(root)` at zero.

    They are NaN unless `exists`.
    """

    def solve(linear: Callable[[Array], Array], y: Array) -> Array:
        jacobian = jax.jacfwd(linear)(jnp.zeros_like(y))
        return jnp.linalg.solve(nan_where(jnp.logical_not(exists), jacobian), y)

    return lax.custom_root(equation, root, lambda _, found: found, solve)


def implicit_roots(
    equations: Callable[[Array], Array], roots: Float[Array, " m"]
) -> Float[Array, " m"]:
    """As `implicit_root`, where equation i involves root i alone."""
    return lax.custom_root(
        equations, roots, lambda _, found: found, lambda linear, y: y / linear(jnp.ones_like(y))
    )
