"""The exact 2-means and 2-medians of data on the line.

The clusters are intervals, so the global optimum is the best of the n − 1 splits of the sorted
rows, and prefix sums give the cost of every split at once.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.sorting import first_maximum
from jaxgkm._numerics.status import Status, failed, first_status, nan_where
from jaxgkm.methods.base import Fit
from jaxgkm.methods.batch import Batch, Side
from jaxgkm.penalties import Absolute, Penalty, Squared
from jaxgkm.rules import interval_index, midpoints

# Splits this close count as tied, so that shifting or scaling the data picks the same one.
_TIE = 2.0**-48


def _means_gain(side: Side) -> Array:
    """Σ (x − mean)² is Σ x² less this."""
    return side.total**2 * (1 / side.mass)


def _medians_gain(side: Side) -> Array:
    """Σ |x − median| is the sum over the inner half less the sum over the outer half."""
    return side.outer - side.total


_GAINS = {Squared: _means_gain, Absolute: _medians_gain}


def has_exact_solver(penalty: Penalty) -> bool:
    return type(penalty) in _GAINS


def fit_exactly(penalty: Penalty, batch: Batch) -> Fit:
    line = batch.line
    with jax.enable_x64(True):
        gain = sum(map(_GAINS[type(penalty)], line.sides))
        distinct = line.values[1:] > line.values[:-1]
        size = 1 + first_maximum(jnp.where(distinct, gain, -np.inf), _TIE)
        lower, upper = map(line.at, line.middles(size))
        last_left = line.at(size[None] - 1)[0]
    status = first_status(
        (~line.is_finite, Status.NOT_FINITE),
        (line.values[0] == line.values[-1], Status.TOO_FEW_VALUES),
    )

    if isinstance(penalty, Squared):
        centers = _means(batch, batch.x > last_left[:, None], lower.astype(working_dtype()))
    else:
        centers = _follow_rows(batch, lower) / 2 + _follow_rows(batch, upper) / 2
    centers = nan_where(failed(status)[None], centers.astype(batch.x.dtype))

    # Labels and the objective belong to the centres as rounded.
    x, exact_centers = batch.x.astype(working_dtype()), centers.astype(working_dtype())[..., None]
    labels = interval_index(midpoints(exact_centers), x)
    costs = penalty.loss(x - jnp.where(labels == 0, exact_centers[0], exact_centers[1]))
    objective = _average(batch, costs).astype(batch.x.dtype)
    return Fit(centers.T[..., None], objective, jnp.where(failed(status)[:, None], -1, labels), status)


def _average(batch: Batch, values: Float[Array, "R n"]) -> Float[Array, " R"]:
    if batch.weights is None:
        return values.mean(axis=1)
    weights = batch.weights.astype(values.dtype)
    weights = weights / jax.lax.stop_gradient(weights.max(axis=1, keepdims=True))
    return jnp.where(weights == 0, 0.0, weights * values).sum(axis=1) / weights.sum(axis=1)


def _means(batch: Batch, right: Int[Array, "R n"], medians: Float[Array, "2 R"]) -> Array:
    """From plain differences, so that one huge row costs the other cluster no precision."""

    def mean(member: Array, median: Array) -> Array:
        offsets = jnp.where(member, batch.x.astype(median.dtype) - median[:, None], 0.0)
        return median + _average(batch, offsets) / _average(batch, member.astype(median.dtype))

    return jnp.stack([mean(~right, medians[0]), mean(right, medians[1])])


def _follow_rows(batch: Batch, values: Float[Array, "2 R"]) -> Float[Array, "2 R"]:
    """Order statistics, with the derivatives of the rows that they came from."""

    @jax.custom_jvp
    def follow(x: Array, values: Array) -> Array:
        return values

    @follow.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        x, values = primals
        source = x[None] == values[..., None]
        share = source / jnp.maximum(source.sum(axis=2, keepdims=True), 1)
        return follow(x, values), (share.astype(x.dtype) * tangents[0][None]).sum(axis=2)

    return follow(batch.x, values)
