"""The derivatives of a fit to data, in which no row changes its cluster."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ops import segment_max, segment_min, segment_sum
from jaxtyping import Array, Float, Int

from jaxgkm._numerics.derivatives import implicit_roots
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.status import failed, nan_where
from jaxgkm.methods.base import Fit
from jaxgkm.methods.batch import Batch
from jaxgkm.penalties import Absolute, Penalty

if TYPE_CHECKING:
    from jaxgkm.methods.solver import KMeansSolver


def differentiable(solver: "KMeansSolver", batch: Batch, fit: Fit) -> Fit:
    """Attach the derivatives, at no cost unless they are taken."""
    values = fit.centers, fit.objective, fit.radius
    moving = solver.penalty, solver.alpha, batch.x, batch.weights
    fixed = solver.n_trimmed, fit.centers, fit.labels, fit.status
    centers, objective, radius = _attached(moving, lax.stop_gradient(fixed), values)
    return replace(fit, centers=centers, objective=objective, radius=radius)


@jax.custom_jvp
def _attached(moving: tuple, fixed: tuple, values: tuple) -> tuple:
    return values


@_attached.defjvp
def _(primals: Any, tangents: Any) -> tuple[tuple, tuple]:
    n_trimmed, *fits = primals[1]
    values = _attached(*primals)

    def formula(penalty: Penalty, alpha: Array, x: Array, weights: Array | None) -> tuple:
        def one(sample: tuple) -> tuple:
            return _from_rows(penalty, alpha, n_trimmed, values[2] is not None, *sample)

        return jax.vmap(one)((x, weights, *fits))

    changes = jax.jvp(formula, primals[0], tangents[0])[1]
    return values, jax.tree.map(lambda a, value: a.astype(value.dtype), changes, values)


def _from_rows(
    penalty: Penalty,
    alpha: Array,
    n_trimmed: Array,
    trims: bool,
    x: Array,
    weights: Array | None,
    centers: Float[Array, "k p"],
    labels: Int[Array, " n"],
    status: Int[Array, ""],
) -> tuple:
    """The centres, objective and radius, from plain formulas."""
    x, centers = x.reshape(len(x), -1).astype(working_dtype()), centers.astype(working_dtype())
    given = jnp.ones(len(x)) if weights is None else weights.astype(x.dtype)
    masses = jnp.where(labels >= 0, given, 0.0)
    # Trimmed rows may be remote enough to overflow.
    x = jnp.where((labels >= 0)[:, None], x, centers[:1])
    labels = jnp.maximum(labels, 0)
    lengths = lax.stop_gradient(jnp.linalg.norm(x - centers[labels], axis=1))
    edge = jnp.argmax(jnp.where(masses > 0, lengths, -1))
    if trims and weights is not None:
        masses = masses.at[edge].add((1 - alpha) * given.sum() - n_trimmed - masses.sum())
    masses /= lax.stop_gradient(masses.max())

    moved = _centers(penalty, x, masses, labels, centers)
    residuals = x - moved[labels]
    objective = (masses * jax.vmap(penalty.vector_loss)(residuals)).sum() / masses.sum()
    radius = Absolute().vector_loss(residuals[edge]) if trims else None
    return nan_where(failed(status), (moved, objective, radius))


def _centers(
    penalty: Penalty, x: Array, masses: Array, labels: Array, centers: Array
) -> Float[Array, "k p"]:
    """Each is the root of Σ mass · ω(x − t), unless it is stuck to a row, which it then follows."""
    inside, own, k = (masses > 0)[:, None], centers[labels], len(centers)
    if type(penalty) is Absolute and x.shape[1] == 1:
        below = segment_max(jnp.where(inside & (x <= own), x, -np.inf), labels, k)
        return below / 2 + segment_min(jnp.where(inside & (x >= own), x, np.inf), labels, k) / 2
    under = inside & (x == own).all(axis=1, keepdims=True)
    counts, sizes = (segment_sum(rows.astype(x.dtype), labels, k) for rows in (under, inside))
    rows = segment_sum(jnp.where(under, x, 0.0), labels, k) / jnp.maximum(counts, 1)
    stuck = (counts > 0) & (penalty.is_sharp | (counts == sizes))

    def equations(t: Array) -> Array:
        scores = masses[:, None] * jax.vmap(penalty.vector_score)(x - t[labels])
        return jnp.where(stuck, t - rows, segment_sum(scores, labels, k))

    return implicit_roots(equations, centers)
