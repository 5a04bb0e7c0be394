"""Distances from new points to a fit's centres, at any scale."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxgkm._numerics.keys import power_of_two
from jaxgkm._numerics.nearest import squared_gaps
from jaxgkm._numerics.tiles import Tile, over_tiles, tile_rows


def root(squares: Array) -> Array:
    """With a derivative of 0 at 0."""
    return jnp.where(squares == 0, 0.0, jnp.sqrt(jnp.where(squares == 0, 1.0, squares)))


def _with_scaling(x: Float[Array, "m p"], center: Float[Array, " p"]) -> Float[Array, " m"]:
    halves = x / 2 - center[None] / 2
    size = power_of_two(lax.stop_gradient(jnp.abs(halves).max(axis=1)))
    return 2 * size * root(((halves / size[:, None]) ** 2).sum(axis=1))


def _of_tile(shared: tuple[Array, Array], tile: Tile) -> tuple[None, Float[Array, "m k"]]:
    centers, x = shared[0], tile.of(shared[1]).astype(shared[0].dtype)
    squares, info = squared_gaps(x, centers), np.finfo(centers.dtype)
    # A point on a centre looks like an underflow, and takes the slow way too.
    in_range = (squares.min() > info.tiny / info.eps) & (squares.max() < np.inf)
    return None, lax.cond(
        in_range,
        lambda: jnp.sqrt(squares),
        lambda: lax.map(lambda center: _with_scaling(x, center), centers).T,
    )


def to_each_center(centers: Float[Array, "k p"], x: Float[Array, "m p"]) -> Float[Array, "m k"]:
    return over_tiles(_of_tile, (centers, x), len(x), tile_rows(4 * sum(centers.shape)))[1]


def to_nearest_center(centers: Float[Array, "k p"], x: Float[Array, "m p"]) -> Float[Array, " m"]:
    return to_each_center(centers, x).min(axis=1)
