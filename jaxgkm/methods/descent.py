"""Newton's method for a criterion, safeguarded so that it never climbs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.status import failed, first_status
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.tuning import full_accuracy
from jaxgkm.methods.criterion import Criterion
from jaxgkm.methods.equations import Equations, Sums, without_radius
from jaxgkm.methods.trimming import settle

# Of the integrals, far from a minimum.
_ROUGH = 1e-4


class Point(NamedTuple):
    """Some parameters, and what Newton's method knows there."""

    z: Float[Array, " z"]
    objective: Float[Array, ""]  # without a loss, the squared size of the equations
    doubt: Float[Array, ""]  # the error of the objective
    noise: Float[Array, ""]  # the relative error of the integrals
    step: Float[Array, " z"]
    gain: Float[Array, ""]  # what the step should take off the objective
    firmness: Float[Array, ""]  # the least eigenvalue of the scaled Hessian
    stuck: Bool[Array, " k"]  # held by an atom, where the score jumps across 0
    pinned: Bool[Array, ""]  # the trimming radius ends on an atom
    quiet: Bool[Array, ""]  # the equations hold to within their error
    converged: Bool[Array, ""]
    flat: Bool[Array, ""]
    status: Int[Array, ""]
    levels: Int[Array, "components cells 3"] | None

    @staticmethod
    def unexamined(criterion: Criterion, z: Float[Array, " z"]) -> "Point":
        no, zero = jnp.array(False), jnp.zeros((), z.dtype)
        numbers = zero + np.inf, zero, zero, jnp.zeros_like(z), zero, zero
        k, p = criterion.shape
        levels = jnp.zeros((*criterion.pairs, 3), int) if p > 1 else None
        return Point(z, *numbers, jnp.zeros(k, bool), no, no, no, no, first_status(), levels)


def extent(criterion: Criterion, z: Array) -> Float[Array, ""]:
    return jnp.maximum(jnp.ptp(criterion.centers(z), axis=0).max(), criterion.clean.scale)


def linearised(
    criterion: Equations, z: Array, accuracy: Array
) -> tuple[Array, Bool[Array, ""], Sums, Callable[[Array], Array]]:
    """z with the radius that it calls for; whether that is pinned; and the smooth sums near it."""
    measure = criterion.clean

    def expand(z: Array) -> tuple[Array, Sums, Array]:
        def sums(z: Array) -> tuple[Array, Sums]:
            found = criterion.smooth(z, accuracy)
            return found.value, found

        slopes, found = jax.jacfwd(sums, has_aux=True)(z)
        return z, found, slopes

    def at_radius(radius: Array) -> tuple[Array, Array, tuple]:
        _, found, slopes = details = expand(z.at[-1].set(radius))
        room = 1 - criterion.alpha - dot(measure.weights, found.value[:, 0])
        # A density that has underflowed still has a tail.
        least = np.finfo(z.dtype).tiny ** 0.5 * bool(measure.stacks) / radius
        return room, jnp.maximum(dot(measure.weights, slopes[:, 0, -1]), least), details

    if criterion.trims:
        distances, tolerance = criterion.distances(z, measure.atoms), accuracy**0.6
        radius, pinned, details = settle(at_radius, distances, measure.masses, z[-1], tolerance)
        z = z.at[-1].set(radius)
    else:
        pinned, details = jnp.array(False), expand(z)
    base, found, slopes = details
    return z, pinned, found, lambda z: found.value + dot(slopes, z - base)


def examine(criterion: Criterion, z: Array, tolerance: Array, accuracy: Array) -> Point:
    z, pinned, sums, smooth = linearised(criterion, z, accuracy)

    def equations(z: Array) -> tuple[Array, tuple[Array, Array]]:
        objective, equations = criterion.total(smooth(z), z, pinned, criterion.clean)
        return equations, (objective, equations)

    # `push` is the net force on each parameter, and `pull` the gross one that it is small against.
    jacobian, (objective, push) = jax.jacfwd(equations, has_aux=True)(z)
    sizes, free = criterion.sizes(sums, z), criterion.free
    pull, push, (hessian, follow) = sizes[1:], push[:free], without_radius(jacobian, free)
    resolution = tolerance + 2 * machine_epsilon() * jnp.abs(z[:free])
    push, hessian, stuck, held = _with_grip(criterion, z, push, hessian, resolution)

    size, noise = extent(criterion, z), sums.noise * jnp.where(held, 0.0, pull)
    # In space the Hessian has the error of its integrals, and two more derivatives' worth.
    least = 0.0 if criterion.shape[1] == 1 else machine_epsilon() ** 0.38 + 10 * sums.noise
    symmetric = criterion.method.has_loss
    inverse, firmness, softest = _inverse(
        hessian, machine_epsilon() * pull / size, least, symmetric
    )
    step = dot(inverse, push)
    vague = dot(jnp.abs(inverse), 8 * machine_epsilon() * jnp.where(held, 0.0, pull))
    flat = (firmness <= least) | (vague > machine_epsilon() ** 0.4 * size).any()
    quiet = (jnp.abs(push) <= noise).all()
    converged = (
        (jnp.abs(step) <= resolution) | (jnp.abs(push) <= 8 * machine_epsilon() * pull)
    ).all()

    if symmetric and criterion.shape[1] > 1:
        # On a saddle no force pushes, so step off it along the way that curves down.
        saddle = (firmness < -least) & (jnp.abs(step).max() < size / 50)
        way = softest * jnp.copysign(size / 20 / jnp.abs(softest).max(), dot(softest, push))
        step += jnp.where(saddle, way, 0.0)
        quiet, converged = quiet & ~saddle, converged & ~saddle

    slack = machine_epsilon() ** 0.75 + 10 * jnp.maximum(
        sums.noise, accuracy * (criterion.shape[1] > 1)
    )
    gain, doubt = dot(push, step) / 2 / (1 - criterion.method.alpha), slack * sizes[0]
    if not symmetric:
        gain = objective = (jnp.nan_to_num(push / pull, nan=1.0) ** 2).sum()
        doubt = slack
    step = jnp.append(step, dot(follow, step))
    numbers = objective, doubt, sums.noise, step, gain, firmness
    return Point(z, *numbers, stuck, pinned, quiet, converged, flat, sums.status, sums.levels)


def _with_grip(
    criterion: Criterion, z: Array, push: Array, hessian: Array, resolution: Array
) -> tuple[Array, Array, Bool[Array, " k"], Bool[Array, " free"]]:
    """An atom under a centre resists a move any way, with the penalty's slope at 0+."""
    (k, p), measure, penalty = criterion.shape, criterion.clean, criterion.penalty
    if penalty is None or not measure.atoms.size:
        return push, hessian, jnp.zeros(k, bool), jnp.zeros(push.shape, bool)
    on = (measure.atoms.reshape(1, -1, p) == criterion.centers(z)[:, None]).all(axis=2)
    under = jnp.where(penalty.is_sharp, (on * measure.masses[None]).sum(axis=1), 0.0)
    near, force = resolution.reshape(k, p).max(axis=1), jnp.linalg.norm(push.reshape(k, p), axis=1)
    grip = under * penalty.slope(near)
    stuck = (under > 0) & (force <= grip)
    push *= jnp.where(stuck, 0.0, jnp.where(under > 0, 1 - grip / force, 1.0)).repeat(p)
    # That slope only holds in the direction of the push, so such a centre moves on its own.
    loose, own = (under == 0).repeat(p), jnp.abs(jnp.diag(hessian)).reshape(k, p).max(axis=1)
    own = jnp.where(stuck, 1.0, own + under * jnp.maximum(penalty.curvature(near), 0.0))
    hessian = jnp.where(loose[:, None] & loose[None], hessian, jnp.diag(own.repeat(p)))
    return push, hessian, stuck, stuck.repeat(p)


def _inverse(hessian: Array, floor: Array, least: ArrayLike, symmetric: bool) -> tuple[Array, ...]:
    """|H|⁻¹, which makes every step go downhill, or else H⁻¹; H's least eigenvalue and vector."""
    # Scaled first, since a cluster of a few outliers has a tiny row.
    diagonal = jnp.maximum(jnp.abs(jnp.diag(hessian)), floor)
    unit = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 1.0)
    scaled = hessian * unit[:, None] * unit[None]
    if symmetric:
        values, left = jnp.linalg.eigh(scaled)
        right = left.T
    else:
        left, values, right = jnp.linalg.svd(scaled)
    # Along a direction that is flat to within the integrals' error, a step would only wander.
    sizes = jnp.where(jnp.abs(values) < least, 1.0, jnp.maximum(jnp.abs(values), machine_epsilon()))
    inverse = dot(right.T / sizes[None], left.T) * unit[:, None] * unit[None]
    return inverse, values.min(), unit * right[jnp.argmin(values)]


def _advance(criterion: Criterion, z: Array, step: Array) -> Array:
    """z + step, cut short on the last atom that a centre would pass, where it may stick."""
    if criterion.penalty is None or not criterion.clean.atoms.size:
        return z + step
    t, move = criterion.centers(z), criterion.centers(step)[:, None]
    atoms = criterion.clean.atoms.reshape(-1, t.shape[1])
    towards, length = atoms[None] - t[:, None], (move**2).sum(axis=2)
    fractions = (towards * move).sum(axis=2) / length
    misses = ((towards - fractions[..., None] * move) ** 2).sum(axis=2)
    passed = (fractions > 0) & (fractions <= 1) & (misses <= length / 16)
    fractions = jnp.where(passed & (criterion.penalty.is_sharp | (t.shape[1] == 1)), fractions, 0.0)
    last = jnp.where(fractions.any(axis=1), fractions.max(axis=1), 2.0)
    fraction = jnp.minimum(last.min(), 1.0)
    z, landing = z + fraction * step, atoms[jnp.argmax(fractions, axis=1)]
    landed = jnp.where((last == fraction)[:, None], landing, criterion.centers(z))
    return criterion.with_centers(z, landed)


def separation(first: Float[Array, "k p"], second: Float[Array, "k p"]) -> Float[Array, ""]:
    """How far a centre of either set can be from the other set."""
    gaps = jnp.abs(first[:, None] - second[None]).max(axis=2)
    return jnp.maximum(gaps.min(axis=0).max(), gaps.min(axis=1).max())


class _Run(NamedTuple):
    point: Point
    radius: Float[Array, ""]  # of trust
    steps: Int[Array, ""]
    hopeless: Bool[Array, ""]


def descend(criterion: Criterion, start: Array, tol: Array, max_iter: Array, rival: Point) -> Point:
    """Go from `start` to a local minimum, within a trust radius that shrinks after a bad step.

    A run that is clearly bound for the `rival`, or for something worse, is given up.
    """
    (k, p), scale, size = criterion.shape, criterion.clean.scale, extent(criterion, start)
    tolerance = jnp.maximum(tol, 4 * machine_epsilon()) * scale
    # Other parameters than centres count by their relative change, and the radius not at all.
    others = start[k * p : criterion.free]
    units = jnp.append(jnp.ones(k * p), jnp.where(others == 0, 1.0, size / jnp.abs(others)))

    def length(step: Array) -> Array:
        return jnp.abs(step[: criterion.free] * units).max()

    def unfinished(run: _Run) -> Array:
        going = ~run.point.converged & ~run.hopeless & ~failed(run.point.status)
        return going & (run.steps <= max_iter) & (run.radius > tolerance / 4)

    def iterate(run: _Run) -> _Run:
        point, before = run.point, length(run.point.step)
        z = _advance(criterion, point.z, point.step * jnp.minimum(1.0, run.radius / before))
        if criterion.method.trims:
            z = z.at[-1].set(jnp.clip(z[-1], point.z[-1] / 2, 2 * point.z[-1]))
        # The error after this step is about its square, so integrals need only its fourth power.
        wanted = jnp.where(run.steps == 0, _ROUGH, (jnp.minimum(before, run.radius) / size) ** 4)
        exact = (p == 1) | (wanted < 1e3 * full_accuracy()) | (run.steps == max_iter)
        accuracy = jnp.where(exact, full_accuracy(), jnp.minimum(wanted, _ROUGH))
        trial = examine(criterion, z, tolerance, accuracy)

        after = length(trial.step)
        stalled = trial.quiet & (after > before / 2)
        # Where convergence is plainly quadratic, the step after next is below rounding.
        ahead = (after**3 < machine_epsilon() ** 0.8 * scale * before**2) & (trial.firmness > 1e-2)
        ahead &= (p > 1) & (after < 1e-5 * scale)
        trial = trial._replace(converged=exact & (trial.converged | stalled | ahead))
        # Near the optimum a good step gains less than the objective's error.
        better = trial.objective - point.objective <= trial.doubt + point.doubt
        better |= run.steps == 0
        moved = length(trial.z - point.z)
        radius = jnp.where(better, jnp.maximum(run.radius, 2 * moved), moved / 4)

        near = separation(criterion.centers(trial.z + trial.step), criterion.centers(rival.z))
        worse = trial.objective - 4 * trial.gain - trial.doubt > rival.objective + rival.doubt
        predictable = better & (p > 1) & (trial.firmness > 1e-2) & (after < scale / 4)
        hopeless = predictable & rival.converged & (worse | (near < scale / 50))
        point = jax.tree.map(lambda a, b: jnp.where(better, a, b), trial, point)
        return _Run(point, radius, run.steps + 1, hopeless & ~trial.converged)

    first = _Run(Point.unexamined(criterion, start), size / 2, jnp.array(0), jnp.array(False))
    point, _, _, hopeless = lax.while_loop(unfinished, iterate, first)
    finish = point.converged & ~point.flat
    objective = jnp.where(hopeless, np.inf, point.objective - jnp.where(finish, point.gain, 0.0))
    return point._replace(z=point.z + jnp.where(finish, point.step, 0.0), objective=objective)
