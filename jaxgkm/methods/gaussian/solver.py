"""One sample's best normal densities: a search of a subset, then of every row, then a last run."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxgkm._numerics import checks
from jaxgkm._numerics.batching import chunk_size
from jaxgkm._numerics.devices import on_cpu
from jaxgkm._numerics.fusion import in_one_kernel, materialized
from jaxgkm._numerics.modules import Module
from jaxgkm.methods.coreset import sampling_error
from jaxgkm.methods.gaussian.concentration import Solution, concentrate
from jaxgkm.methods.gaussian.effort import default_effort
from jaxgkm.methods.gaussian.likelihood import Likelihood, Model, Moments
from jaxgkm.methods.gaussian.search import NormalSearch, uniforms_per_run
from jaxgkm.methods.gaussian.sheets import Layout, Sheets, Units
from jaxgkm.methods.mass import Mass
from jaxgkm.methods.multistart import Effort, Minimum, Pool, multistart
from jaxgkm.methods.options import most_steps
from jaxgkm.methods.reweighting import Limits

# In standard deviations, the step at which the search leaves a run: for a mixture, and otherwise.
_STILL = {True: 1e-3, False: 1e-6}
# The distinct minima that a search holds, and how many of them go on from the subset.
KEPT, _CARRIED = 8, 4
_SHORT, _MOST_STEPS = 4, 100


class Draws(NamedTuple):
    """All the random numbers of a search. Samples of one size can share them."""

    runs: Float[Array, "runs m"]
    rows: Float[Array, " drawn"]


class Start(NamedTuple):
    """A search from `draws` and any `pool` of earlier results; or else one run from `init`."""

    draws: Draws | None
    pool: Pool | None = None
    init: Any = None  # centres, or a tuple of those, weights and covariances


class Found(NamedTuple):
    """The solution is in these units."""

    best: Minimum
    n_best: Int[Array, ""]
    units: Units


class Searcher(Module):
    """For samples of one shape."""

    model: Model
    starts: Int[ArrayLike, ""]
    patience: Int[np.ndarray, " 2"]  # on the subset, and on the whole sample
    max_iter: Int[ArrayLike, ""]
    tol: Float[ArrayLike, ""] | None
    layout: Layout = eqx.field(static=True)
    runs: int = eqx.field(static=True)

    @staticmethod
    def of(model: Model, n: int, p: int, n_starts: Any, max_iter: Any, tol: Any) -> "Searcher":
        k, room = int(model.k), model.room
        layout = Layout.of(n, p, max(2200 if room > 1 else 600, 20 * room * (p + 1)))
        starts, patience = default_effort(model, k, layout, p, n_starts)
        efforts = (default_effort(model, j + 1, layout, p, n_starts) for j in range(room))
        runs = max(Effort(first, 0, KEPT, 0, max(later)).runs for first, later in efforts)
        checks.require_memory(
            f"a search with k = {k:,}, p = {p:,} and {starts:,} starts",
            4 * runs * uniforms_per_run(room, p) + 64 * room * p**2 * (KEPT + 4) + 32 * n * room,
            "lower k or n_starts, or use fewer columns",
        )
        counts = np.int32(starts), np.array(patience, np.int32), most_steps(max_iter)
        return Searcher(model, *counts, tol, layout, runs)

    def chunk_size(self, n: int, p: int) -> int:
        """A search takes a millisecond or more, so on the CPU a few hide the cost of a call."""
        if on_cpu():
            return int(np.clip(2**11 // n, 1, 8))
        return chunk_size(n * (p + self.model.room))

    def draws(self, key: PRNGKeyArray, n: int, p: int) -> Draws:
        width = uniforms_per_run(self.model.room, p)
        rows = self.layout.drawn * self.layout.size or n
        u = jax.random.uniform(key, (self.runs * width + rows,), np.float32)
        return materialized(Draws(u[rows:].reshape(self.runs, width), u[:rows]))

    def solve(self, x: Float[Array, "n p"], mass: Mass, trimmed: Array, start: Start) -> Found:
        (draws, earlier, init), tol = start, self._tolerance(x.dtype)
        units, whole = self._likelihood(x, mass, trimmed, draws)
        if draws is None:
            init = init if isinstance(init, tuple) else (init,)
            blank, limits = Solution.blank(*init[0].shape), Limits(self.max_iter, tol)
            first, stretch = blank.at(_moments(units, *init)), self.model.mixture
            best = in_one_kernel(lambda: concentrate(whole, first, limits, stretch))
            return Found(best, jnp.int32(1), units)
        pool = in_one_kernel(lambda: self._search(whole, mass.total, draws.runs, earlier, 3))
        return Found(pool.at(pool.best), jnp.maximum(pool.starts[pool.best], 1), units)

    def rough_minima(
        self, x: Float[Array, "n p"], mass: Mass, trimmed: Array, key: PRNGKeyArray
    ) -> tuple[Minimum, Units]:
        """All the distinct ones, short of the last run."""
        draws = self.draws(key, *x.shape)
        units, whole = self._likelihood(x, mass, trimmed, draws)
        pool = in_one_kernel(lambda: self._search(whole, mass.total, draws.runs, None, 2))
        return pool.minima, units

    def _tolerance(self, dtype: np.dtype) -> Any:
        return np.finfo(dtype).eps ** 0.6 if self.tol is None else self.tol

    def _likelihood(
        self, x: Array, mass: Mass, trimmed: Array, draws: Draws | None
    ) -> tuple[Units, Likelihood]:
        units = in_one_kernel(lambda: Units.of(x, mass.weights, self.model.restriction.is_affine))
        layout = self.layout if draws else self.layout._replace(drawn=0)
        sheets = Sheets.of(units.applied(x), mass.weights, layout, draws and draws.rows)
        span = np.int32(layout.drawn), np.int32(layout.drawn + layout.whole)
        rows = mass.total if mass.weights is None else (mass.weights > 0).sum(dtype=x.dtype)
        return units, Likelihood(self.model, sheets, span, jnp.asarray(trimmed, x.dtype), rows)

    def _search(self, whole: Likelihood, total: Array, u: Array, pool: Any, stages: int) -> Pool:
        """The stages are turns of one loop, so that they are compiled once."""
        m, tol = max(self.layout.drawn * self.layout.size, 1), self._tolerance(total.dtype)
        # Outliers that α just covers may be more by chance in the subset. If α does not cover
        # them, a variation on the whole sample will give them a cluster.
        alpha = whole.trimmed / total
        alpha = jnp.minimum(alpha + sampling_error(alpha, m) / 2, (1 + alpha) / 2)
        subset = (np.int32(0), whole.span[0]), alpha * m, float(m)
        first = np.int32(0 if self.layout.drawn else 1)

        def stage(i: Array, pool: Pool) -> Pool:
            scope = jax.tree.map(lambda a, b: jnp.where(i == 0, a, b), subset, whole[2:])
            last, still = i == 2, _STILL[self.model.mixture]
            effort = Effort(
                starts=jnp.where(i == first, self.starts, 0),
                short=jnp.minimum(self.max_iter, _SHORT - 2 * (self.model.k == 1)),
                kept=KEPT,
                steps=jnp.where(last, self.max_iter, jnp.minimum(self.max_iter, _MOST_STEPS)),
                patience=jnp.append(self.patience, 0)[i],
            )
            search = NormalSearch(Likelihood(*whole[:2], *scope), u, jnp.where(last, tol, still))
            return multistart(search, effort, pool.reopened(jnp.where(last, 1, _CARRIED)))

        blank = Solution.blank(self.model.room, whole.sheets.drawn.shape[1])
        return lax.fori_loop(first, np.int32(stages), stage, pool or Pool.empty(blank, KEPT))


def _moments(units: Units, centers: Array, weights: Any = None, covariances: Any = None) -> Moments:
    """Of a start. Centres alone get equal weights, and balls of a typical size."""
    (k, p), unit = centers.shape, units.unit
    if weights is None:
        return Moments.of(jnp.ones(k) / k, units.applied(centers), jnp.tile(jnp.eye(p), (k, 1, 1)))
    scatters = materialized(covariances * unit[None, None]) * unit[None, :, None]
    return Moments.of(weights.astype(unit.dtype), units.applied(centers), scatters)
