"""The labels, objective and radius that belong to some centres, in the working precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.keys import as_keys, as_values, mass, upper_cut
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.status import Status, failed, first_status, nan_where
from jaxgkm._numerics.tiles import Tile, kernel, over_tiles
from jaxgkm.methods.base import Fit
from jaxgkm.methods.landscape import Landscape
from jaxgkm.penalties import Penalty
from jaxgkm.rules.nearest import Labeller


def labelled(
    penalty: Penalty,
    landscape: Landscape,
    centers: Float[Array, "k p"],
    status: Int[Array, ""],
) -> Fit:
    """The centres are in the rows' units."""
    shared = _labeller(centers), landscape.rows, centers
    n, size = landscape.rows.shape[0], landscape.tile_size // 2
    _, (labels, squares) = over_tiles(_label, shared, n, size)
    return _scored(penalty, landscape, centers, labels, squares, status)


@kernel
def _labeller(centers: Array) -> Labeller:
    return Labeller.of(centers.astype(working_dtype()))


def _label(shared: tuple, tile: Tile) -> tuple[None, tuple[Array, Array]]:
    labeller, rows, centers = shared
    part = rows.part(tile)
    labels = materialized(labeller(part.points()))
    squares = part.squares_to(centers.astype(working_dtype()), labels)
    return None, (labels, materialized(squares.astype(rows.x.dtype)))


def trim(
    squares: Array, weights: Array | None, budget: Array, guess: Any = 1.0
) -> tuple[Float[Array, " n"], Bool[Array, " n"], Float[Array, ""]]:
    """The weight that each row keeps; whether it is trimmed whole; and the square at the edge."""
    keys = as_keys(squares)
    counted = keys if weights is None else keys * (weights > 0)
    edge, spare = upper_cut(counted, weights, budget, as_keys(jnp.asarray(guess, squares.dtype)))
    # Of the rows that tie at the edge, the last go first.
    places = jnp.where(keys == edge, jnp.arange(1, len(keys) + 1, dtype=np.int32), 0)
    last, split = upper_cut(places, weights, spare, jnp.int32(len(keys)))
    gone = (keys > edge) | (places > last)
    kept = (1.0 if weights is None else weights) - jnp.where(places == last, split, 0)
    return jnp.where(gone, 0, kept), gone, as_values(edge)


@kernel
def _scored(
    penalty: Penalty,
    landscape: Landscape,
    centers: Array,
    labels: Array,
    squares: Array,
    status: Array,
) -> Fit:
    weights, unit, radius = landscape.rows.weights, landscape.rows.unit, None
    labels, squares, weights = jax.tree.map(
        lambda a: a[: landscape.rows.count], (labels, squares, weights)
    )
    if landscape.trimmed is not None:
        weights, gone, edge = trim(squares, weights, landscape.trimmed)
        labels, radius = jnp.where(gone, -1, labels), (jnp.sqrt(edge) / unit).astype(centers.dtype)
    losses = jnp.vectorize(penalty.value)(jnp.sqrt(squares.astype(working_dtype())) / unit)
    if weights is None:
        objective, farthest = losses.mean(), as_keys(squares).max()
    else:
        counts = weights > 0
        objective = jnp.where(counts, weights * losses, 0).sum() / mass(counts, weights)
        farthest = jnp.where(counts, as_keys(squares), 0).max()
    # The search took such a row to be nearer, which is harmless only if Ω is flat out there.
    reach = jnp.sqrt(landscape.horizon.astype(working_dtype())) * landscape.length
    lost = as_values(farthest) > landscape.horizon
    lost &= ~(penalty.value(reach) == penalty.value(reach * np.inf))
    status = first_status((failed(status), status), (lost, Status.OUT_OF_RANGE), (True, status))
    bad = failed(status)
    centers, objective, radius = nan_where(
        bad, (centers / unit, objective.astype(centers.dtype), radius)
    )
    return Fit(centers, objective, jnp.where(bad, -1, labels), status, radius)
