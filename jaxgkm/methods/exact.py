"""The exact 2-means and 2-medians of data on the line.

The clusters are intervals, so the global optimum is the best of the n − 1 splits of the sorted
rows, and prefix sums give the cost of every split at once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxgkm._numerics.batching import in_float64
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.sorting import first_maximum, materialized
from jaxgkm._numerics.status import Status, failed, first_status, nan_where
from jaxgkm.methods.base import Fit
from jaxgkm.methods.batch import Batch, Line, Side
from jaxgkm.penalties import Absolute, Penalty, Squared
from jaxgkm.rules import interval_index, midpoints

# Splits this close count as tied, so that shifting or scaling the data picks the same one. The
# first of them is taken, and it never parts equal values.
_TIE = 2.0**-48


class _Solution(NamedTuple):
    centers: Float[Array, "R 2"]
    anchors: Float[Array, "R anchors"]  # the rows that give the centres their derivatives
    status: Int[Array, " R"]


def _best_size(line: Line, gain: Callable[[Side], Array]) -> Int[Array, " R"]:
    """The number of rows in the left cluster."""
    left, right = line.sides
    return 1 + first_maximum(gain(left) + gain(right), _TIE)


def _two_means(batch: Batch) -> tuple[Array, Array]:
    line = batch.line
    # Σ (x − mean)² is Σ x² less this gain.
    size = _best_size(line, lambda side: side.total**2 * (1 / side.mass))
    anchors = line.at(jnp.concatenate([line.middles(size)[0], size[None] - 1])).T
    means, accurate = line.means(size)

    def mended() -> Array:
        rows = lax.stop_gradient((batch.x, batch.weights))
        return jnp.where(accurate[:, None], means.T, _means_from_rows(*rows, anchors))

    # One huge row spoils the sums, and must not cost the other cluster its precision.
    return lax.cond(accurate.all(), lambda: means.T, mended), anchors


def _means_from_rows(x: Array, weights: Array | None, anchors: Array) -> Float[Array, "R 2"]:
    """From plain differences to each cluster's median. The third anchor ends the left cluster."""
    average, right = Batch(x, weights).average, x > anchors[:, 2:3]
    x, medians = x.astype(working_dtype()), anchors[:, :2].astype(working_dtype())

    def offset(member: Array, median: Array) -> Array:
        return average(jnp.where(member, x - median, 0.0)) / average(member.astype(x.dtype))

    return medians + jnp.stack([offset(~right, medians[:, :1]), offset(right, medians[:, 1:])], 1)


def _two_medians(batch: Batch) -> tuple[Array, Array]:
    line = batch.line
    # Σ |x − median| is the sum over the inner half less the sum over the outer half.
    size = _best_size(line, lambda side: side.outer - side.total)
    anchors = line.at(jnp.concatenate(line.middles(size))).T
    return anchors[:, :2] / 2 + anchors[:, 2:] / 2, anchors


def _medians_from_rows(x: Array, _: Array | None, anchors: Array) -> Float[Array, "R 2"]:
    """The anchors are both lower middle rows, then both upper ones."""
    equal = x[:, None] == anchors[..., None]
    middles = jnp.where(equal, x[:, None], 0.0).sum(axis=2) / equal.sum(axis=2).astype(x.dtype)
    return middles[:, :2] / 2 + middles[:, 2:] / 2


# Each penalty's solver, and a plain formula for its result, which is run only for derivatives.
_SOLVERS = {Squared: (_two_means, _means_from_rows), Absolute: (_two_medians, _medians_from_rows)}


def has_exact_solver(penalty: Penalty) -> bool:
    return type(penalty) in _SOLVERS


def _solve(solver: Callable[[Batch], tuple[Array, Array]], batch: Batch) -> _Solution:
    centers, anchors = solver(batch)
    line = batch.line
    status = first_status(
        (~line.is_finite, Status.NOT_FINITE),
        (line.values[0] == line.values[-1], Status.TOO_FEW_VALUES),
        (~jnp.isfinite(centers).all(axis=1), Status.NOT_FINITE),
    )
    return _Solution(centers.astype(batch.x.dtype), anchors, status)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(formula: Callable[..., Array], inputs: tuple, centers: Array) -> Array:
    return centers


@_differentiable.defjvp
def _(formula: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    centers = _differentiable(formula, *primals)
    return centers, jax.jvp(formula, primals[0], tangents[0])[1].astype(centers.dtype)


def fit_exactly(penalty: Penalty, batch: Batch) -> Fit:
    solver, formula = _SOLVERS[type(penalty)]
    if working_dtype() == np.float64:
        centers, anchors, status = _solve(solver, batch)
    else:
        # In float32, prefix sums miss the best split of one large sample in six.
        solve = in_float64(lambda x, weights: _solve(solver, Batch(x, weights)))
        centers, anchors, status = solve(batch.x, batch.weights)
    bad = failed(status)[:, None]
    centers = nan_where(bad, _differentiable(formula, (batch.x, batch.weights, anchors), centers))

    # Labels and the objective belong to the centres as they are rounded.
    wide = centers.T[..., None].astype(working_dtype())
    wide, cutoffs, bad = materialized((wide, midpoints(wide), bad))
    x = batch.x.astype(wide.dtype)
    labels = interval_index(cutoffs, x)
    objective = batch.average(penalty.loss(x - jnp.where(labels == 0, wide[0], wide[1])))
    return Fit(centers[..., None], objective.astype(centers.dtype), labels - bad, status)
