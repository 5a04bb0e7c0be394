"""On the line, the window of a given mass that has the least variance: the exact MCD."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.sorting import argsort, first_maximum, prefix_sums, sort


def _take(columns: Float[Array, "n R"], rows: Array) -> Float[Array, "m R"]:
    return jnp.take_along_axis(columns, rows, axis=0, mode="clip")


def _outward_sums(terms: Array, above: Array) -> Float[Array, "n+1 R"]:
    """Over the rows before each, less the sum below the median. Remote rows then spoil only the
    windows that hold them."""
    up = prefix_sums(jnp.where(above, terms, 0))
    down = prefix_sums(jnp.where(above, 0, terms)[::-1])[::-1]
    return materialized(jnp.pad(up, [(1, 0), (0, 0)]) - jnp.pad(down, [(0, 1), (0, 0)]))


def tightest(
    x: Float[Array, "R n"],
    weights: Float[Array, "R n"] | None,
    kept: Float[Array, " R"],
    whole: bool,
) -> tuple[Float[Array, " R"], Float[Array, " R"]]:
    """The window's mean, and the largest squared distance from that within it.

    `kept` is over half of the mass. With `whole`, it is a count and every weight is 0 or 1.
    """
    dtype, n, kept = x.dtype, x.shape[1], kept.astype(np.float64)[None]
    x = x if weights is None else jnp.where(weights > 0, x, np.inf)
    if whole:
        values = materialized(sort(x).T).astype(np.float64)
        masses = (values < np.inf).astype(np.float64)
        total, before = masses.sum(axis=0, keepdims=True), jnp.arange(n + 1.0)[:, None]
        starts = before[: n // 2 + 1]
    else:
        assert weights is not None
        order = argsort(x).T
        values, masses = (_take(a.T, order).astype(np.float64) for a in (x, weights))
        before = jnp.pad(prefix_sums(masses), [(1, 0), (0, 0)])
        # The variance is concave in the masses, so one end of the best window splits no row.
        total, starts = before[-1:], jnp.concatenate([before, before - kept])
    starts = jnp.clip(starts, 0, total - kept)

    def row_at(mass: Array) -> Array:
        """The row that holds the mass just after so much."""
        if whole:
            return mass.astype(np.int32)
        return jax.vmap(lambda a, v: jnp.searchsorted(a[1:], v, "right"), 1, 1)(before, mass)

    median = materialized(_take(values, row_at(total / 2)))
    gaps = materialized(jnp.where(masses > 0, values - median, 0))
    low, high = materialized((row_at(starts), row_at(starts + kept)))

    def mean_of(terms: Array) -> Array:
        sums = _outward_sums(masses * terms, gaps > 0)
        window = _take(sums, high) - _take(sums, low)
        if not whole:
            window += (starts + kept - _take(before, high)) * _take(terms, high)
            window -= (starts - _take(before, low)) * _take(terms, low)
        return materialized(window / kept)

    means = mean_of(gaps)
    best = first_maximum(means**2 - mean_of(gaps**2), 0.0)[None]
    mean, ends = _take(means, best), jnp.concatenate([_take(low, best), _take(high, best) - 1])
    edge = ((_take(gaps, ends) - mean) ** 2).max(axis=0)
    return (median + mean)[0].astype(dtype), edge.astype(dtype)
