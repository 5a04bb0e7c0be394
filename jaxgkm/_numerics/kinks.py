"""Finding where a user's function may jump or kink, from the comparisons that it makes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from jaxgkm._numerics.derivatives import implicit_roots
from jaxgkm._numerics.jaxprs import bind, inlining
from jaxgkm._numerics.roots import bisect
from jaxgkm._numerics.staging import Staged, is_float, number_like

# Where the operands of one of these are equal, a function may jump or kink.
_SWITCHES = frozenset({"lt", "le", "gt", "ge", "min", "max", "abs", "sign"})


def _switch_gaps(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Return x ↦ the differences that `function` compares with zero."""
    staged = Staged(function, number_like())

    def gaps_at(x: Array) -> Array:
        gaps = [jnp.zeros(0, x.dtype)]

        def record(eqn: JaxprEqn, operands: list) -> list:
            if eqn.primitive.name in _SWITCHES and is_float(operands[0]):
                gaps.append(jnp.ravel(operands[0] - sum(operands[1:])))
            return bind(eqn, operands)

        staged(x, apply=inlining(record))
        return jnp.concatenate(gaps)

    return gaps_at


def switch_points(function: Callable[[Array], Array]) -> tuple[Array, ...]:
    """The first and last r at which each comparison in `function` flips, or 0 if it never does."""
    gaps = jax.vmap(_switch_gaps(function))
    grid = jnp.asarray(np.geomspace(1e-18, 1e18, 1200))
    positive = jnp.tile(gaps(grid) > 0, (1, 2))
    count = positive.shape[1] // 2
    if count == 0:
        return ()
    flips = positive[1:] != positive[:-1]
    first = jnp.argmax(flips[:, :count], axis=0)
    last = len(flips) - 1 - jnp.argmax(flips[::-1, count:], axis=0)
    cell, found, own = jnp.concatenate([first, last]), flips.any(axis=0), np.arange(2 * count)

    def own_gaps(r: Array) -> Array:
        return gaps(r)[own, own % count]

    roots = bisect(lambda r: (own_gaps(r) > 0) != positive[cell, own], grid[cell], grid[cell + 1])
    roots = implicit_roots(lambda r: jnp.where(found, own_gaps(r), r), jnp.where(found, roots, 1.0))
    return tuple(jnp.where(found, roots, 0.0))
