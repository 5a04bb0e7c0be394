"""Starts for the search: many seeds, each taken by cheap steps to a minimum on weighted rows."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.sorting import argsort
from jaxgkm.distributions.cloud import cloud
from jaxgkm.distributions.elliptical import dot
from jaxgkm.methods.criterion import Criterion

_SEEDS_PER_CENTER = 16
_MOST_STEPS = 40
# Seeds are drawn in proportion to these powers of the distance from those before. The low ones
# suit bounded penalties and trimming, and the high ones find outliers that can hold a centre.
_POWERS = (2.0, 1.0, 0.0, 3.0)
# In spreads of a cluster: the step that ends a run, and the gap below which two minima are one.
_STILL, _SAME = 0.004, 0.1
# Minima are refined if within this share of the losses' mean deviation of the best.
_MARGIN = 0.15


class _Rough(NamedTuple):
    z: Float[Array, " z"]
    objective: Float[Array, ""]
    deviation: Float[Array, ""]
    step: Float[Array, "k p"]
    spreads: Float[Array, " k"]


class Rows:
    """A criterion on a cloud of points, which are laid out with the rows last."""

    def __init__(self, criterion: Criterion) -> None:
        self.criterion, measure = criterion, criterion.clean
        # More centres have more minima, whose objectives are closer.
        x, self.weights = cloud(measure, detail=min(math.ceil(criterion.method.k**2 / 9), 8))
        # Nearer than this, a row would hold a centre that a density does not.
        self.x, self.blur = x.T, measure.scale / 20 if measure.stacks else 0.0

    def _distances(self, centers: Float[Array, "k p"]) -> Float[Array, "k n"]:
        return jnp.sqrt(((self.x[None] - centers[..., None]) ** 2).sum(axis=1))

    def _kept(self, r: Float[Array, " n"]) -> tuple[Float[Array, " n"], Float[Array, ""]]:
        """The weight of each row after trimming, and the radius."""
        if not self.criterion.method.trims:
            return self.weights, r[0]
        order, share = argsort(r), 1 - self.criterion.method.alpha
        edge = jnp.argmax(self.weights[order].cumsum() >= share * (1 - 1e-6))
        radius = r[order[edge]]
        inside, on = (jnp.where(test, self.weights, 0.0) for test in (r < radius, r == radius))
        return inside + on * (share - inside.sum()) / on.sum(), jnp.maximum(radius, self.blur)

    def examine(self, centers: Float[Array, "k p"]) -> _Rough:
        """With the reweighted step, which for r² is Lloyd's."""
        criterion, distances = self.criterion, self._distances(centers)
        r = distances.min(axis=0)
        weights, radius = self._kept(r)
        members = jnp.where(distances == r[None], weights[None], 0.0)
        blurred = jnp.maximum(r, self.blur)
        spreads = (members * blurred[None]).sum(axis=1) / members.sum(axis=1)
        theta = criterion.method.initial(centers, dot(weights, blurred) / weights.sum())
        z = criterion.pack(theta, radius)
        if criterion.penalty is None:
            terms = criterion.terms(z, self.x.T)
            terms = jnp.where((weights[:, None] > 0) & ~jnp.isnan(terms), terms, 0.0)
            losses, scores = terms[:, 1], terms[:, 2 : 2 + centers.size].reshape(-1, *centers.shape)
            pulls = weights[None] * jnp.linalg.norm(scores, axis=2).T
            force = (weights[:, None, None] * scores).sum(axis=0)
            stiffness = (pulls / jnp.maximum(distances, self.blur)).sum(axis=1)
        else:
            losses = jnp.where(weights > 0, criterion.penalty.loss(r), 0.0)
            pulls = (
                members
                * jnp.where(weights > 0, criterion.penalty.slope(blurred) / blurred, 0.0)[None]
            )
            stiffness = pulls.sum(axis=1)
            force = dot(pulls, self.x.T) - stiffness[:, None] * centers
        objective = dot(weights, losses)
        deviation = dot(weights, jnp.abs(losses - objective / weights.sum()))
        step = jnp.where(stiffness[:, None] > 0, force / stiffness[:, None], 0.0)
        return _Rough(z, objective, deviation, step, jnp.nan_to_num(spreads))

    def seed(self, uniforms: Float[Array, " k"], power: Array) -> Float[Array, "k p"]:
        def add(nearest: Array, u: Array) -> tuple[Array, Array]:
            chances = self.weights * jnp.where(
                nearest < np.inf, nearest**power * (nearest > 0), 1.0
            )
            chances = jnp.nan_to_num(chances, posinf=0.0).cumsum()
            center = self.x[:, jnp.argmax(chances > u * chances[-1])]
            return jnp.minimum(nearest, self._distances(center[None])[0]), center

        centers = lax.scan(add, jnp.full_like(self.weights, np.inf), uniforms)[1]
        return centers[jnp.argsort(centers[:, 0])]

    def minimum(self, centers: Float[Array, "k p"], known: Float[Array, "seeds k p"]) -> _Rough:
        """Where a run ends; with an infinite objective if that is a `known` minimum."""

        def is_known(point: _Rough) -> Array:
            gaps = jnp.linalg.norm(
                self.criterion.centers(point.z)[None, :, None] - known[:, None], axis=3
            )
            return (gaps.min(axis=2) <= _SAME * point.spreads[None]).all(axis=1).any()

        def iterate(state: tuple) -> tuple:
            point, rate, steps, _ = state
            trial = self.examine(self.criterion.centers(point.z) + rate * point.step)
            better = (trial.objective <= point.objective) | (steps == 0)
            point = jax.tree.map(lambda a, b: jnp.where(better, a, b), trial, point)
            # A plain step overshoots for a steep penalty, and creeps along a flat valley.
            rate = jnp.where(better, jnp.minimum(1.3 * rate, top_rate), rate / 3)
            still = (rate * jnp.linalg.norm(point.step, axis=1) <= _STILL * point.spreads).all()
            return point, rate, steps + 1, still | is_known(point) | (steps == _MOST_STEPS)

        top_rate = 1.7 if self.criterion.method.has_loss else 1.0
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(self.examine, centers))
        blank = blank._replace(z=self.criterion.with_centers(blank.z, centers))
        state = blank, jnp.ones(()), jnp.array(0), jnp.array(False)
        point = lax.while_loop(lambda state: ~state[3], iterate, state)[0]
        return point._replace(objective=jnp.where(is_known(point), np.inf, point.objective))


def _tidied(criterion: Criterion, z: Array, spreads: Array) -> Array:
    """Put centres back on the span of a spherical model's means, if only the cloud took them off.

    Integrals there are exact in any dimension. Newton's method leaves again unless it is a minimum.
    """
    measure, centers = criterion.clean, criterion.centers(z)
    spherical = (
        all(laws.root.ndim == 1 for _, laws in measure.stacks) if centers.shape[1] > 3 else False
    )
    if not spherical or criterion.penalty is None or len(measure.masses) > centers.shape[1]:
        return z
    points = jnp.concatenate(
        [measure.each(lambda law: law.loc), measure.atoms.reshape(-1, centers.shape[1])]
    )
    _, extents, frame = jnp.linalg.svd(points - points[:1], full_matrices=False)
    frame = jnp.where((extents > machine_epsilon() ** 0.6 * extents[0])[:, None], frame, 0.0)
    inside = points[:1] + dot(dot(centers - points[:1], frame.T), frame)
    close = (jnp.linalg.norm(centers - inside, axis=1) <= _SAME * spreads).all()
    return criterion.with_centers(z, jnp.where(close, inside, centers))


def rough_minima(
    criterion: Criterion, key: PRNGKeyArray
) -> tuple[Float[Array, "starts z"], Int[Array, ""]]:
    """The distinct minima that might be the best, best first; and how many there are."""
    method, rows = criterion.method, Rows(criterion)
    seeds = max(2 * method.n_starts, _SEEDS_PER_CENTER * method.k)

    def run(known: Array, case: tuple[Array, Array]) -> tuple[Array, _Rough]:
        i, uniforms = case
        point = rows.minimum(rows.seed(uniforms, jnp.array(_POWERS)[i % len(_POWERS)]), known)
        centers = jnp.where(point.objective < np.inf, criterion.centers(point.z), np.inf)
        return known.at[i].set(centers), point

    uniforms = jax.random.uniform(key, (seeds, method.k), np.float32)
    _, found = lax.scan(
        run, jnp.full((seeds, *criterion.shape), np.inf), (jnp.arange(seeds), uniforms)
    )
    order = jnp.argsort(found.objective)[: method.n_starts]
    bound = found.objective[order[0]] + _MARGIN * found.deviation[order[0]]
    # Parameters other than centres have not moved yet, so their objectives say little.
    bound = bound if criterion.free == np.prod(criterion.shape) else np.finfo(bound.dtype).max
    starts = jax.vmap(partial(_tidied, criterion))(found.z[order], found.spreads[order])
    return starts, jnp.maximum((found.objective[order] <= bound).sum(), 1)
