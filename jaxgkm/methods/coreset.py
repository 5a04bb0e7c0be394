"""A weighted subset of a large sample, on which a search finds the same arrangement of clusters."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgkm._numerics.keys import as_keys, as_values, upper_cut
from jaxgkm._numerics.nearest import Targets
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.sorting import prefix_sums
from jaxgkm._numerics.tiles import Tile, over_tiles, tile_rows
from jaxgkm.methods.landscape import keys_of_tile
from jaxgkm.methods.rows import Rows

# The share of the subset that goes to the rows farthest from the rest.
_REMOTE = 0.25


def searched_rows(n: int, k: int) -> int:
    """How many rows the search looks at. Its result is then finished on them all."""
    enough = max(2**14, 64 * k)
    return n if n <= 4 * enough else enough


def coreset(rows: Rows, k: int, size: int, key: PRNGKeyArray) -> Rows:
    """The remotest rows, since a handful may deserve a centre, and a random draw of the others.

    It is priority sampling (Duffield, Lund and Thorup, 2007), whose sums are unbiased.
    """
    n, dtype = rows.shape[0], rows.x.dtype
    weights = rows.masses
    u = over_tiles(_uniforms, key, n, tile_rows(1))[1].astype(dtype)

    def largest(values: Array, count: int) -> tuple[Array, Array]:
        keys, budget = as_keys(values), jnp.asarray(count, working_dtype())
        edge = upper_cut(keys, None, budget, as_keys(jnp.ones((), dtype))).edge
        return keys > edge, as_values(edge)

    def places(chosen: Array, count: int) -> Array:
        ranks = jnp.arange(1, count + 1, dtype=np.int32)
        return jnp.minimum(jnp.searchsorted(prefix_sums(chosen.astype(np.int32)), ranks), n - 1)

    pilots = Targets.of(rows.at(places(largest(weights / u, k)[0], k)))
    squares = as_values(over_tiles(keys_of_tile, (rows, pilots), n, rows.tile_size)[1])
    remote, _ = largest(weights * jnp.fmin(squares, np.finfo(dtype).max), int(_REMOTE * size))
    chosen, threshold = largest(jnp.where(remote, np.inf, weights / u), size)
    members = places(chosen, size)
    masses = jnp.where(remote, weights, jnp.maximum(weights, threshold))[members]
    masses = jnp.where(jnp.arange(size) < chosen.sum(), masses, 0)
    return rows.holding(rows.at(members), masses / masses.max())


def _uniforms(key: PRNGKeyArray, tile: Tile) -> tuple[None, Float[Array, " size"]]:
    """Drawn by tiles, since a draw needs several times its size to work in."""
    return None, jax.random.uniform(
        jax.random.fold_in(key, tile.start), (tile.size,), np.float32, 2**-24
    )


def sampling_error(share: Float[Array, ""], size: int) -> Float[Array, ""]:
    """How far a group's share of such a subset can be from its true share."""
    return 4 * jnp.sqrt(share * (1 - share) / ((1 - _REMOTE) * size))
