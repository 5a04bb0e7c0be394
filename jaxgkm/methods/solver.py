"""Generalized k-means on data: which solver runs, and from which start."""

from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxgkm._numerics.batching import chunk_size, each_sample
from jaxgkm._numerics.fusion import in_one_kernel, materialized
from jaxgkm._numerics.precision import transforming, working_dtype
from jaxgkm._numerics.sorting import lexical_order
from jaxgkm._numerics.staging import is_float
from jaxgkm._numerics.status import Status, first_status
from jaxgkm._numerics.tiles import kernel
from jaxgkm.methods import intervals
from jaxgkm.methods.base import Fit, Solver
from jaxgkm.methods.batch import Batch
from jaxgkm.methods.coreset import coreset, sampling_error
from jaxgkm.methods.exact import fit_two_clusters
from jaxgkm.methods.labelling import labelled
from jaxgkm.methods.multistart import Effort, multistart
from jaxgkm.methods.reweighting import Landscape, Limits, Run
from jaxgkm.methods.rows import Rows
from jaxgkm.methods.seeding import CenterSearch, Draws
from jaxgkm.methods.sensitivity import differentiable
from jaxgkm.penalties import Absolute, Penalty, Squared

_POWERS: dict[type, int] = {Squared: 2, Absolute: 1}
# From this many terms in a pass, sharing it among the cores pays for a loop in Python.
_LARGE = 2**24


def searched_rows(n: int, k: int) -> int:
    """How many rows the search looks at. Its result is then finished on them all."""
    enough = max(2**14, 64 * k)
    return n if n <= 4 * enough else enough


def default_effort(n: int, p: int, k: int, n_starts: int | None) -> Effort:
    """Small samples have more minima that nearly tie, and can afford to look for them."""
    work = searched_rows(n, k) * k * (p + 2)
    starts = n_starts or int(np.clip(2**27 // work, 8, 16 * k))
    patience = n_starts or int(np.clip(2**20 // work, starts, 64 * k))
    return Effort(
        starts, short=3, kept=min(starts, 2 + starts // 8, 12), steps=100, patience=patience
    )


class KMeansSolver(Solver):
    """For samples of one shape. It trims the weight `n_trimmed` plus the share `alpha`."""

    k: int = eqx.field(static=True)
    penalty: Penalty
    alpha: Float[ArrayLike, ""]
    n_trimmed: Float[ArrayLike, ""]
    trims: bool = eqx.field(static=True)
    effort: Effort = eqx.field(static=True)
    max_iter: Int[ArrayLike, ""]
    tol: Float[ArrayLike, ""] | None

    def _room(self, n: int, p: int, weighted: bool) -> int:
        """The most rows that an exact solver can trim, or −1 if there is none."""
        if p > 1 or type(self.penalty) not in _POWERS or (self.trims and weighted):
            return -1
        return intervals.most_trimmed(n, self.k, self.trims)

    def chunk_size(self, n: int, p: int) -> int:
        exact = self._room(n, p, False) >= 0
        if jax.default_backend() != "cpu" or (exact and self.k == 2 and not self.trims):
            return chunk_size(n * p * (1 if exact else self.k), 2**17)
        # Enough to hide the cost of a call, and few enough to keep every core busy to the end.
        return int(np.clip(2 ** (15 if exact else 13) // n, 1, 64))

    def fit_batch(self, batch: Batch, key: PRNGKeyArray, init: Array | None = None) -> Fit:
        solver, init = lax.stop_gradient((self, init))
        fit = solver._fit_batch(batch, key, init)
        return differentiable(self, batch, fit)

    def fit_sample(self, x: Any, weights: Any, key: PRNGKeyArray, init: Any) -> Fit:
        n, p = x.reshape(len(x), -1).shape
        exact = init is None and self._room(n, p, weights is not None) >= 0
        large = n * self.k * (p + 2) >= _LARGE and jax.default_backend() == "cpu"
        if transforming() or exact or not large:
            return super().fit_sample(x, weights, key, init)
        (solver, weights), x = jax.device_put((self, weights)), x.reshape(n, p)
        return _fit_rows((solver, None if init is not None else key), (x, weights, init, None))

    def _fit_batch(self, batch: Batch, key: PRNGKeyArray, init: Array | None) -> Fit:
        x, weights = lax.stop_gradient((batch.x.reshape(*batch.x.shape[:2], -1), batch.weights))
        (_, n, p), proven, source = x.shape, None, None if init is not None else key
        room = self._room(n, p, weights is not None) if init is None else -1
        if room >= 0 and self.k == 2 and not self.trims:
            return fit_two_clusters(self.penalty, batch)
        if room >= 0:
            init, proven = self._exact_centers(batch, room)
            # The search stands by for too many trimmed rows, or weights too unequal for sums.
            source = key if weights is not None or (self.trims and room < n - self.k) else None
        if source is not None and searched_rows(n, self.k) == n:
            source = materialized(Draws.of(key, self.effort, n, self.k))
        return each_sample(
            partial(in_one_kernel, _fit_rows), (self, source), (x, weights, init, proven)
        )

    def _exact_centers(self, batch: Batch, room: int) -> tuple[Float[Array, "R k 1"], Array]:
        power = _POWERS[type(self.penalty)]
        solve = partial(intervals.best_centers, k=self.k, power=power, room=room)

        def solve_all(batch: Batch, trimmed: Array) -> tuple[Array, Array]:
            line = batch.line
            rows = jax.tree.map(jnp.transpose, (line.values, line.weights))
            return each_sample(
                lambda _, sample: in_one_kernel(solve, *sample), None, (*rows, trimmed)
            )

        trimmed = jnp.asarray(self.n_trimmed).astype(np.int32)
        possible = trimmed <= room
        trimmed = jnp.full(len(batch.x), jnp.where(possible, trimmed, 0))
        centers, proven = batch.in_float64(solve_all, trimmed)
        return centers[..., None], proven & possible


@kernel
def _scaled(solver: KMeansSolver, weights: Array | None, init: Any, rows: Rows) -> tuple:
    """The penalty, the mass to trim and the start, in the rows' units."""
    dtype, trimmed = rows.x.dtype, solver.n_trimmed
    if weights is not None and rows.weights is not None:
        trimmed = trimmed / weights.max() + solver.alpha * rows.weights.sum(dtype=working_dtype())
    penalty = jax.tree.map(lambda a: jnp.asarray(a, dtype) if is_float(a) else a, solver.penalty)
    trimmed = jnp.asarray(trimmed, working_dtype()) if solver.trims else None
    return penalty, trimmed, None if init is None else (init * rows.unit).astype(dtype)


@kernel
def _searched(
    solver: KMeansSolver, landscape: Landscape, source: Draws | PRNGKeyArray
) -> tuple[Float[Array, "c k p"], Int[Array, " c"]]:
    """One or two candidates for the optimum, and the starts that led to each."""

    def best(landscape: Landscape, draws: Draws) -> tuple[Array, Array]:
        search = CenterSearch(landscape, solver.k, draws, most_steps=solver.max_iter)
        pool = in_one_kernel(lambda: multistart(search, solver.effort))
        return pool[pool.best].theta.centers, jnp.maximum(pool.starts[pool.best], 1)

    if isinstance(source, Draws):
        return jax.tree.map(lambda a: a[None], best(landscape, source))
    size, (thinning, searching) = (
        searched_rows(landscape.rows.count, solver.k),
        jax.random.split(source),
    )
    draws = Draws.of(searching, solver.effort, size, solver.k)
    if size == landscape.rows.count:
        return _searched(solver, landscape, Draws.of(source, solver.effort, size, solver.k))
    rows = coreset(landscape.rows, solver.k, size, thinning)
    if landscape.trimmed is None:
        return _searched(solver, Landscape(rows, landscape.penalty), draws)
    # Whether α covers a group of outliers can turn on chance in the subset, so both ways are tried.
    alpha = landscape.trimmed / landscape.rows.total
    alphas = jnp.clip(alpha + np.array([1, -1]) * sampling_error(alpha, size), 0, (1 + alpha) / 2)
    return lax.map(
        lambda a: best(Landscape(rows, landscape.penalty, a * rows.total), draws), alphas
    )


def _fit_rows(shared: tuple[KMeansSolver, Any], sample: tuple) -> Fit:
    """Fit one sample: by a search if there is a `source` of randomness, and otherwise from `init`.

    With `proven`, that start is an exact solver's.
    """
    (solver, source), (x, weights, init, proven) = shared, sample
    rows = Rows.of(x, weights, solver.k)
    penalty, trimmed, start = _scaled(solver, weights, init, rows)
    landscape, own_start = Landscape(rows, penalty, trimmed), source is None and proven is None
    if source is None:
        starts, counts = [start], [np.int32(1)]
    elif proven is None:
        starts, counts = _searched(solver, landscape, source)
    else:
        search = partial(_searched, solver, landscape, source)
        ones = jnp.ones(jax.eval_shape(search)[1].shape, np.int32)
        starts, counts = lax.cond(proven, lambda: (jnp.stack([start] * len(ones)), ones), search)

    tol = np.finfo(x.dtype).eps ** 0.6 if solver.tol is None else solver.tol
    # One step of Lloyd's gives an exact solver's means the digits that its sums lost.
    steps = (
        solver.max_iter
        if proven is None
        else jnp.where(proven, landscape.is_lloyd, solver.max_iter)
    )
    # From a user's start, r² takes Lloyd's own steps, as other libraries do.
    accelerated = not (own_start and landscape.is_lloyd)
    best: Any = None
    for start, count in zip(starts, counts, strict=True):
        limits = Limits(steps, tol, np.inf if best is None else best[0].point.objective)
        found = landscape.descend(landscape.start(start), limits, accelerated), count
        best = found if best is None else _better(best, found)

    centers, status, proven = _outcome(landscape, best[0], proven, ordered=own_start)
    fit = labelled(solver.penalty, landscape, centers, status)
    return replace(fit, proven=proven, n_best=best[1], n_iter=best[0].steps)


@kernel
def _better(old: tuple[Run, Array], new: tuple[Run, Array]) -> tuple[Run, Array]:
    return jax.tree.map(
        partial(jnp.where, new[0].point.objective < old[0].point.objective), new, old
    )


@kernel
def _outcome(
    landscape: Landscape, run: Run, proven: Array | None, *, ordered: bool
) -> tuple[Float[Array, "k p"], Int[Array, ""], Bool[Array, ""]]:
    point, unit, penalty = run.point, landscape.rows.unit, landscape.penalty
    proven = jnp.array(False) if proven is None else proven
    info, scale = np.finfo(unit.dtype), point.spreads.max()
    invalid = type(penalty) not in _POWERS and penalty.is_invalid(
        (jnp.where(scale > 0, scale, 1) * landscape.length).astype(working_dtype())
    )
    vanishes = (point.objective < info.tiny / info.eps) & (scale > info.tiny**0.25)
    status = first_status(
        (jnp.isnan(unit), Status.NOT_FINITE),
        (invalid, Status.INVALID_PENALTY),
        (point.starved, Status.TOO_FEW_VALUES),
        (jnp.isnan(point.objective), Status.NOT_FINITE),
        (jnp.isinf(point.objective) | vanishes, Status.OUT_OF_RANGE),
        (~run.converged & ~proven, Status.NOT_CONVERGED),
    )
    centers = point.centers
    return centers if ordered else centers[lexical_order(centers)], status, proven & (status == 0)
