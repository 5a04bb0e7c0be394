"""Newton's method for the centres of a distribution, safeguarded so that it never climbs."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm.methods.criterion import Criterion


class Point(NamedTuple):
    """Some centres, and what Newton's method knows there."""

    centers: Float[Array, " k"]
    objective: Float[Array, ""]
    step: Float[Array, " k"]
    stuck: Bool[Array, " k"]  # held by an atom, where the score jumps across 0
    converged: Bool[Array, ""]
    flat: Bool[Array, ""]

    @staticmethod
    def unexamined(centers: Float[Array, " k"]) -> "Point":
        no, worst = jnp.array(False), jnp.full((), np.inf, centers.dtype)
        return Point(
            centers, worst, jnp.zeros_like(centers), jnp.zeros(centers.shape, bool), no, no
        )


def examine(criterion: Criterion, t: Float[Array, " k"], tolerance: Array) -> Point:
    def terms(t: Array, x: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        score = criterion.score(t, x)
        return score, (criterion.loss(t, x), score, jnp.abs(score))

    # `push` is the net force on each centre, and `pull` the gross one that it is small against.
    jacobian, (objective, push, pull) = jax.jacfwd(partial(criterion.mean, terms), has_aux=True)(t)
    hessian, eye = -(jacobian + jacobian.T) / 2, np.eye(len(t), dtype=bool)
    resolution = tolerance + 2 * machine_epsilon() * jnp.abs(t)

    # An atom under a centre resists a move either way, with the penalty's slope at 0+.
    measure, penalty = criterion.measure, criterion.penalty
    under = ((measure.atoms[None] == t[:, None]) * measure.masses[None]).sum(axis=1)
    under = jnp.where(penalty.is_sharp, under, 0.0)
    grip = under * penalty.slope(resolution)
    stuck = (under > 0) & (jnp.abs(push) <= grip)
    push = jnp.where(stuck, 0.0, push - jnp.sign(push) * grip)
    hessian += jnp.diag(under * jnp.maximum(penalty.curvature(resolution), 0.0))
    # That slope only holds in the direction of the push, so such a centre moves on its own.
    hessian = jnp.where(eye | ((under == 0)[:, None] & (under == 0)[None]), hessian, 0.0)
    hessian = jnp.where(eye & stuck[None], 1.0, hessian)

    inverse, definite = _absolute_inverse(hessian, floor=machine_epsilon() * pull / (t[-1] - t[0]))
    step = (inverse * push[None]).sum(axis=1)
    noise = 8 * machine_epsilon() * jnp.where(stuck, 0.0, pull)
    converged = ((jnp.abs(step) <= resolution) | (jnp.abs(push) <= noise)).all()
    doubt = (jnp.abs(inverse) * noise[None]).sum(axis=1)
    flat = ~definite | (doubt > machine_epsilon() ** 0.4 * (t[-1] - t[0])).any()
    return Point(t, objective, step, stuck, converged, flat)


def _absolute_inverse(hessian: Array, floor: Array) -> tuple[Array, Bool[Array, ""]]:
    """|H|⁻¹, which makes every step go downhill, and whether H was positive definite."""
    # Scaled first, since a cluster of a few outliers has a tiny row.
    diagonal = jnp.maximum(jnp.abs(jnp.diag(hessian)), floor)
    unit = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 1.0)
    values, vectors = jnp.linalg.eigh(hessian * unit[:, None] * unit[None])
    vectors = vectors * unit[:, None]
    sizes = jnp.maximum(jnp.abs(values), machine_epsilon())
    inverse = (vectors[:, None] * vectors[None] / sizes[None, None]).sum(axis=2)
    return inverse, values[0] > 0


def _advance(t: Array, step: Array, atoms: Array) -> Array:
    """t + step, cut short on the last atom that a centre would cross, where it may stick."""
    if not atoms.size:
        return t + step
    fractions = (atoms[None] - t[:, None]) / step[:, None]
    fractions = jnp.where((fractions > 0) & (fractions <= 1), fractions, 0.0)
    last = jnp.where(fractions.any(axis=1), fractions.max(axis=1), 2.0)
    landing = atoms[jnp.argmax(fractions, axis=1)]
    fraction = jnp.minimum(last.min(), 1.0)
    return jnp.where(last == fraction, landing, t + fraction * step)


def descend(criterion: Criterion, start: Float[Array, " k"], tol: Array, max_iter: Array) -> Point:
    """Go from `start` to a local minimum, within a trust radius that shrinks after a bad step."""
    measure = criterion.measure
    tolerance = jnp.maximum(tol, 4 * machine_epsilon()) * measure.scale
    # Near the optimum a good step gains less than the objective's rounding error.
    slack = machine_epsilon() ** 0.75

    def unfinished(state: tuple[Point, Array, Array]) -> Array:
        point, radius, iteration = state
        return ~point.converged & (iteration <= max_iter) & (radius > tolerance / 4)

    def iterate(state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        point, radius, iteration = state
        length = jnp.abs(point.step).max()
        step = point.step * jnp.minimum(1.0, radius / length)
        trial = examine(
            criterion, jnp.sort(_advance(point.centers, step, measure.atoms)), tolerance
        )
        better = trial.objective - point.objective <= slack * jnp.abs(trial.objective)
        moved = jnp.abs(trial.centers - point.centers).max()
        radius = jnp.where(better, jnp.maximum(radius, 2 * moved), moved / 4)
        return (
            jax.tree.map(lambda a, b: jnp.where(better, a, b), trial, point),
            radius,
            iteration + 1,
        )

    radius = jnp.maximum(start[-1] - start[0], measure.scale) / 2
    point, _, _ = lax.while_loop(
        unfinished, iterate, (Point.unexamined(start), radius, jnp.array(0))
    )
    last_step = jnp.where(point.converged & ~point.flat, point.step, 0.0)
    return point._replace(centers=point.centers + last_step)
