"""Descent by reweighted steps: each is stretched by the secant rule, and undone if it does harm."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxgkm._numerics.keys import as_keys
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.tiles import kernel, repeat_while
from jaxgkm.methods.landscape import Landscape, Point, ratio

_LONGEST_RATE = 16.0
# A run is given up if this many steps like its last would not take it below the bar.
_HOPE = 20.0


class Run(NamedTuple):
    point: Point
    trial: Float[Array, "k p"]
    rate: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    going: Bool[Array, ""]


class Limits(NamedTuple):
    """When a run stops."""

    steps: Int[ArrayLike, ""]
    tol: Float[ArrayLike, ""]
    bar: Float[ArrayLike, ""] = np.inf


def descend(
    landscape: Landscape,
    centers: Float[Array, "k p"],
    limits: Limits,
    accelerated: bool = True,
    edge: Array | None = None,
) -> Run:
    """`edge` is a guess at where trimming starts."""

    def advance(run: Run) -> Run:
        found = landscape.examine(run.trial, run.point.anchors, run.point.edge)
        return _judged(landscape, run, found, limits, accelerated=accelerated)

    return repeat_while(lambda run: run.going, advance, _start(centers, edge))


def secant_rate(rate: Array, before: Array, after: Array) -> Float[Array, ""]:
    """The rate at which steps, changing as they just did, would vanish (Barzilai and Borwein)."""
    change = before - after
    secant = (before * change).sum() / (change**2).sum()
    return rate * jnp.where(secant > 0, jnp.clip(secant, 0.1, 3), 2)


@kernel
def _start(centers: Array, edge: Array | None) -> Run:
    """A run that has yet to examine its centres."""
    zeros, one, no = jnp.zeros_like(centers), jnp.ones((), centers.dtype), jnp.array(False)
    edge = as_keys(one) if edge is None else edge
    worst, still = jnp.asarray(np.inf, working_dtype()), jnp.zeros(len(centers), bool)
    point = Point(centers, worst, zeros, zeros[:, 0], centers, still, jnp.int32(0), edge, one, no)
    return Run(point, centers, one, jnp.int32(-1), no, ~no)


@kernel
def _judged(
    landscape: Landscape, run: Run, found: Point, limits: Limits, *, accelerated: bool
) -> Run:
    """Accept the trial or not, and choose the next."""
    old, steps, eps = run.point, run.steps + 1, np.finfo(found.centers.dtype).eps
    gain = old.objective - found.objective
    offset = jnp.abs(landscape.at_zero) * landscape.rows.shape[0]
    # Lloyd's own step needs no test, which rounding could fail.
    accepted = (gain >= -4 * eps * (jnp.abs(old.objective) + offset)) | (steps == 0)
    accepted |= landscape.is_lloyd & (run.rate == 1) & (found.objective < np.inf)
    point = jax.tree.map(partial(jnp.where, accepted), found, old)
    repeated = (found.signature == old.signature) & (steps > 0)

    scales = jnp.where(old.jumps | found.jumps, 0, ratio(1, found.spreads))[:, None]
    rate = jnp.minimum(secant_rate(run.rate, old.step * scales, found.step * scales), _LONGEST_RATE)
    plain = (steps == 0) | (landscape.is_lloyd & repeated) | (not accelerated)
    rate = jnp.where(plain, 1, jnp.maximum(rate, 1) if landscape.is_lloyd else rate)
    rate = jnp.where(accepted, rate, jnp.where(run.rate > 1.5, 1, run.rate / 3))

    size = jnp.abs(point.step) * jnp.where(accepted, 1, rate) - eps * jnp.abs(point.centers)
    size = size.max(axis=1)
    within = ~(size > limits.tol * point.spreads).any() & repeated
    converged = within | ~(size > 4 * eps * point.spreads).any()
    converged &= ~(accepted & (point.jumps[:, None] & (point.anchors != point.centers)).any())
    hopeless = accepted & (steps > 1) & (point.objective - limits.bar > _HOPE * gain)
    going = ~converged & ~hopeless & (steps < limits.steps) & ~jnp.isnan(point.objective)
    lands = (point.jumps & accepted)[:, None]
    trial = jnp.where(lands, point.anchors, point.centers + rate * point.step)
    return Run(point, trial, rate, steps, converged, going)
