"""The fit to one sample: find a start, run it to convergence on all the rows, and label them."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgkm._numerics.fusion import in_one_kernel
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.sorting import lexical_order
from jaxgkm._numerics.staging import is_float
from jaxgkm._numerics.status import Status, first_status
from jaxgkm._numerics.tiles import kernel
from jaxgkm.methods.base import Fit
from jaxgkm.methods.coreset import coreset, sampling_error, searched_rows
from jaxgkm.methods.labelling import labelled
from jaxgkm.methods.landscape import Landscape
from jaxgkm.methods.multistart import multistart
from jaxgkm.methods.reweighting import Limits, Run, descend
from jaxgkm.methods.rows import Rows
from jaxgkm.methods.seeding import CenterSearch, Draws

if TYPE_CHECKING:
    from jaxgkm.methods.solver import KMeansSolver


def fit_rows(shared: tuple["KMeansSolver", Draws | PRNGKeyArray | None], sample: tuple) -> Fit:
    """By a search if there is a source of randomness, and otherwise from `init`.

    With `proven`, that start is an exact solver's, and any search only stands by.
    """
    (solver, source), (x, weights, init, proven) = shared, sample
    landscape, start = _landscape(solver, x, weights, init)
    from_user, steps = source is None and proven is None, solver.max_iter
    candidates: Any = [start], [np.int32(1)]
    if proven is not None:
        # One step of Lloyd's gives an exact solver's means the digits that its sums lost.
        steps = jnp.where(proven, landscape.is_lloyd, steps)
    if source is not None and proven is None:
        candidates = _searched(solver, landscape, source)
    elif source is not None:
        search = jax.jit(lambda: _searched(solver, landscape, source))
        ones = jnp.ones(search.eval_shape()[1].shape, np.int32)
        candidates = lax.cond(proven, lambda: (jnp.stack([start] * len(ones)), ones), search)

    tol = np.finfo(x.dtype).eps ** 0.6 if solver.tol is None else solver.tol
    # From a user's start, r² takes Lloyd's own steps, as in other libraries.
    accelerated = not (from_user and landscape.is_lloyd)
    best: Any = None
    for centers, count in zip(*candidates, strict=True):
        limits = Limits(steps, tol, np.inf if best is None else best[0].point.objective)
        found = descend(landscape, centers, limits, accelerated), count
        best = found if best is None else _better(best, found)

    run, count = best
    centers, status, proven = _outcome(landscape, run, proven, ordered=from_user)
    fit = labelled(solver.penalty, landscape, centers, status)
    return replace(fit, proven=proven & (fit.status == 0), n_best=count, n_iter=run.steps)


@kernel
def fit_at(solver: "KMeansSolver", x: Array, weights: Any, centers: Array) -> Fit:
    """The labels and objective of centres that need not be an optimum."""
    landscape, _ = _landscape(solver, x.reshape(len(x), -1), weights, None)
    return labelled(solver.penalty, landscape, centers * landscape.rows.unit, first_status())


def _landscape(solver: "KMeansSolver", x: Array, weights: Any, init: Any) -> tuple[Landscape, Any]:
    rows = Rows.of(x, weights, solver.k)
    penalty, trimmed, start = _scaled(solver, weights, init, rows)
    return Landscape(rows, penalty, trimmed), start


@kernel
def _scaled(solver: "KMeansSolver", weights: Array | None, init: Any, rows: Rows) -> tuple:
    """The penalty, the mass to trim and the start, in the rows' type and units."""
    dtype, trimmed = rows.x.dtype, jnp.asarray(solver.n_trimmed, working_dtype())
    if weights is not None:
        trimmed = trimmed / weights.max() + solver.alpha * rows.total
    penalty = jax.tree.map(lambda a: jnp.asarray(a, dtype) if is_float(a) else a, solver.penalty)
    start = None if init is None else (init * rows.unit).astype(dtype)
    return penalty, trimmed if solver.trims else None, start


@kernel
def _searched(
    solver: "KMeansSolver", landscape: Landscape, source: Draws | PRNGKeyArray
) -> tuple[Float[Array, "c k p"], Int[Array, " c"]]:
    """One or two candidates for the optimum, and the starts that led to each."""
    rows, trimmed = landscape.rows, landscape.trimmed
    size = searched_rows(rows.count, solver.k)
    draws = source if isinstance(source, Draws) else Draws.of(source, solver.effort, size, solver.k)
    if size < rows.count:
        assert not isinstance(source, Draws)
        rows = coreset(rows, solver.k, size, jax.random.fold_in(source, 1))

    def best(trimmed: Array | None) -> tuple[Array, Array]:
        smaller = Landscape(rows, landscape.penalty, trimmed)
        search = CenterSearch(smaller, solver.k, draws, solver.max_iter)
        pool = in_one_kernel(lambda: multistart(search, solver.effort))
        return pool.at(pool.best).theta.centers, jnp.maximum(pool.starts[pool.best], 1)

    if trimmed is None or rows is landscape.rows:
        return jax.tree.map(lambda a: a[None], best(trimmed))
    # Whether α covers a group of outliers can turn on chance in the subset, so both ways are tried.
    alpha = trimmed / landscape.rows.total
    alphas = jnp.clip(alpha + np.array([1, -1]) * sampling_error(alpha, size), 0, (1 + alpha) / 2)
    return lax.map(best, alphas * rows.total)


@kernel
def _better(old: tuple[Run, Array], new: tuple[Run, Array]) -> tuple[Run, Array]:
    wins = new[0].point.objective < old[0].point.objective
    return jax.tree.map(partial(jnp.where, wins), new, old)


@kernel
def _outcome(
    landscape: Landscape, run: Run, proven: Array | None, *, ordered: bool
) -> tuple[Float[Array, "k p"], Int[Array, ""], Bool[Array, ""]]:
    point, rows, penalty = run.point, landscape.rows, landscape.penalty
    proven = jnp.array(False) if proven is None else proven
    info, spread = np.finfo(rows.x.dtype), point.spreads.max()
    scale = (jnp.where(spread > 0, spread, 1) * landscape.length).astype(working_dtype())
    # Either Ω has underflowed, or it really is flat as far as every row.
    vanishes = (point.objective < info.tiny / info.eps) & (point.farthest > info.tiny**0.5)
    rises = penalty.slope(jnp.sqrt(point.farthest).astype(scale.dtype) * landscape.length) > 0
    keeps_some = True if landscape.trimmed is None else landscape.trimmed < rows.total
    status = first_status(
        (jnp.isnan(rows.unit) | ~jnp.asarray(keeps_some), Status.NOT_FINITE),
        (not penalty.homogeneous and penalty.is_invalid(scale), Status.INVALID_PENALTY),
        (point.has_empty & (point.farthest == 0), Status.TOO_FEW_VALUES),
        (jnp.isnan(point.objective), Status.NOT_FINITE),
        (jnp.isinf(point.objective) | (vanishes & rises), Status.OUT_OF_RANGE),
        (vanishes, Status.SINGULAR),
        (~run.converged & ~proven, Status.NOT_CONVERGED),
    )
    return point.centers if ordered else point.centers[lexical_order(point.centers)], status, proven
