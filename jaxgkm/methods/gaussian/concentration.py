"""Concentration steps, or EM for a mixture: each is stretched, and undone if that does harm."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.matrices import Factors
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.spans import over_span
from jaxgkm.methods.gaussian.likelihood import Likelihood, Moments, Normals, Scratch
from jaxgkm.methods.multistart import Minimum
from jaxgkm.methods.reweighting import Limits, secant_rate

_LONGEST_RATE = 32.0
# A run is given up if this many steps like its last would not take it below the bar.
_HOPE = 30.0
# Steps are stretched once they are below this, in standard deviations.
_CALM = 0.1
# The most correlation left by eigenvectors, whose square is their effect on the cost.
_ROUGH = 1e-6


class Solution(NamedTuple):
    """Where a run ended."""

    normals: Normals
    edge: Int[Array, ""]
    worst: Float[Array, " p"]  # the costliest row that is kept
    steps: Int[Array, ""]
    converged: Bool[Array, ""]

    @staticmethod
    def blank(k: int, p: int) -> "Solution":
        dtype = working_dtype()
        vectors, matrices = np.zeros((k, p), dtype), np.zeros((k, p, p), dtype)
        moments: Any = np.zeros((k, p + 1, p + 1), dtype)
        factors = Factors._make((matrices, matrices, vectors))
        normals = Normals._make((Moments(moments), vectors[:, 0], factors, vectors, vectors[:, 0]))
        edge = np.ones((), dtype).view(f"i{dtype.itemsize}")
        return Solution._make((normals, edge, vectors[0], np.int32(0), np.False_))

    def at(self, moments: Moments) -> "Solution":
        """A start, of which only the moments and the edge are read."""
        return self._replace(normals=self.normals._replace(moments=moments))


class _Run(NamedTuple):
    normals: Normals
    cost: Float[Array, ""]
    update: Moments  # what a plain step from the normals gives
    rate: Float[Array, ""]
    scratch: Scratch
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    going: Bool[Array, ""]


def concentrate(likelihood: Likelihood, start: Solution, limits: Limits, stretch: bool) -> Minimum:
    """The objective is the mean cost, less p log 2π."""
    eps = np.finfo(start.worst.dtype).eps

    def advance(run: _Run) -> _Run:
        before = run.update.table - run.normals.moments.table
        trial = Moments(materialized(run.update.table + (run.rate - 1) * before))
        _, whitening, variances = run.normals.factors
        axes = whitening * jnp.sqrt(variances)[..., None]
        axes = materialized(jnp.where(run.steps < 0, jnp.eye(axes.shape[1])[None], axes))
        normals = likelihood.model.normals(trial, (axes, jnp.minimum(limits.tol, _ROUGH)))
        cost, update, scratch = likelihood.examine(normals, run.scratch)
        gain, steps = run.cost - cost, run.steps + 1
        # A plain step needs no test, which rounding could fail.
        accepted = (gain >= -16 * eps * (1 + jnp.abs(cost))) | ((run.rate == 1) & (cost < np.inf))

        scales = jnp.sqrt((normals.factors.root**2).sum(axis=2))
        scales = materialized(1 / jnp.pad(scales, [(0, 0), (0, 1)], constant_values=1))
        scales = scales[:, None] * scales[..., None] * (update.shares > 0)[:, None, None]
        after = update.table - trial.table
        size = ((jnp.abs(after) - eps * jnp.abs(trial.table)) * scales).max()
        converged = accepted & (size <= jnp.maximum(limits.tol, 64 * eps))
        rate = jnp.ones_like(run.rate)
        if stretch:
            aim = jnp.clip(secant_rate(run.rate, before * scales, after * scales), 1, _LONGEST_RATE)
            rate = jnp.where(accepted & (steps > 0) & (size < _CALM), aim, rate)
        hopeless = accepted & (steps > 1) & (cost - limits.bar > _HOPE * gain)
        going = ~converged & ~hopeless & (steps < limits.steps) & (accepted | (run.rate > 1))
        normals, cost, update = jax.tree.map(
            partial(jnp.where, accepted), (normals, cost, update), run[:3]
        )
        return _Run(normals, cost, update, rate, scratch, steps, converged, going)

    normals, scratch = start.normals, likelihood.scratch(start.edge)
    one, no = jnp.ones(()), jnp.array(False)
    run = _Run(normals, one * np.inf, normals.moments, one, scratch, jnp.int32(-1), no, ~no)
    run = lax.while_loop(lambda run: run.going, advance, run)
    worst = _costliest(likelihood, run.scratch)
    return Minimum(
        Solution(run.normals, run.scratch.edge, worst, run.steps, run.converged), run.cost
    )


def _costliest(likelihood: Likelihood, scratch: Scratch) -> Float[Array, " p"]:
    tiles, size = scratch.keys.shape

    def last(keys: Array, tile: Array) -> Array:
        rows = tile * size + jnp.arange(size, dtype=np.int32)
        return jnp.where(keys == scratch.edge, rows, 0).max()

    arrays = scratch.keys, jnp.arange(tiles, dtype=np.int32)
    return likelihood.sheets.row(over_span(last, arrays, likelihood.span, jnp.maximum, np.int32(0)))
