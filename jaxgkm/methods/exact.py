"""The exact 2-means and 2-medians of data on the line.

The clusters are intervals, so the global optimum is the best of the n − 1 splits of the sorted
rows, and prefix sums give the cost of every split at once.
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.sorting import first_maximum
from jaxgkm._numerics.status import Status, failed, first_status, nan_where
from jaxgkm.methods.base import Fit
from jaxgkm.methods.batch import Batch, Line, Side
from jaxgkm.penalties import Penalty, Squared
from jaxgkm.rules.base import interval_index
from jaxgkm.rules.nearest import midpoints

# Splits this close count as tied, so that shifting or scaling the data picks the same one. The
# first of them is taken, and it never parts equal values.
_TIE = 2.0**-48


def _best_size(line: Line, gain: Callable[[Side], Array]) -> Int[Array, " R"]:
    """The number of rows in the left cluster."""
    left, right = line.sides
    return 1 + first_maximum(gain(left) + gain(right), _TIE)


def _two_means(batch: Batch) -> Float[Array, "R 2"]:
    line = batch.line
    # Σ (x − mean)² is Σ x² less this gain.
    size = _best_size(line, lambda side: side.total**2 * (1 / side.mass))
    means, accurate = line.means(size)

    def mended() -> Array:
        anchors = line.at(jnp.concatenate([line.middles(size)[0], size[None] - 1])).T
        rows = lax.stop_gradient((batch.x, batch.weights))
        return jnp.where(accurate[:, None], means.T, _means_from_rows(*rows, anchors))

    # One huge row spoils the sums, and must not cost the other cluster its precision.
    return lax.cond(accurate.all(), lambda: means.T, mended)


def _means_from_rows(x: Array, weights: Array | None, anchors: Array) -> Float[Array, "R 2"]:
    """From plain differences to each cluster's median. The third anchor ends the left cluster."""
    average, right = Batch(x, weights).average, x > anchors[:, 2:3]
    x, medians = x.astype(working_dtype()), anchors[:, :2].astype(working_dtype())

    def offset(member: Array, median: Array) -> Array:
        return average(jnp.where(member, x - median, 0.0)) / average(member.astype(x.dtype))

    return medians + jnp.stack([offset(~right, medians[:, :1]), offset(right, medians[:, 1:])], 1)


def _two_medians(batch: Batch) -> Float[Array, "R 2"]:
    line = batch.line
    # Σ |x − median| is the sum over the inner half less the sum over the outer half.
    size = _best_size(line, lambda side: side.outer - side.total)
    anchors = line.at(jnp.concatenate(line.middles(size))).T
    return anchors[:, :2] / 2 + anchors[:, 2:] / 2


def _solve(penalty: Penalty, batch: Batch) -> tuple[Float[Array, "R 2"], Int[Array, " R"]]:
    centers, line = (_two_means if type(penalty) is Squared else _two_medians)(batch), batch.line
    status = first_status(
        (~line.is_finite, Status.NOT_FINITE),
        (line.values[0] == line.values[-1], Status.TOO_FEW_VALUES),
        (~jnp.isfinite(centers).all(axis=1), Status.NOT_FINITE),
    )
    return centers.astype(batch.x.dtype), status


def fit_two_clusters(penalty: Penalty, batch: Batch) -> Fit:
    """For r² or r. The result has no derivatives."""
    centers, status = batch.in_float64(lambda batch: _solve(penalty, batch))
    bad = failed(status)[:, None]
    centers = nan_where(bad, centers)

    # Labels and the objective belong to the centres as they are rounded.
    wide = centers.T[..., None].astype(working_dtype())
    wide, cutoffs, bad = materialized((wide, midpoints(wide), bad))
    x = batch.x.astype(wide.dtype)
    labels = interval_index(cutoffs, x)
    objective = batch.average(penalty.loss(x - jnp.where(labels == 0, wide[0], wide[1])))
    objective, ones = lax.stop_gradient(objective).astype(centers.dtype), jnp.ones_like(status)
    fit = Fit(centers[..., None], objective, labels - bad, status)
    return replace(fit, proven=status == 0, n_best=ones, n_iter=0 * ones)
