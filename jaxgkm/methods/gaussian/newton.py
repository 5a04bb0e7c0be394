"""Newton's method for the fixed point of a concentration step, from several starts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxgkm._numerics.matrices import diagonal
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.sorting import lexical_order
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.slices import ROUGH
from jaxgkm.distributions.tuning import full_accuracy
from jaxgkm.methods.descent import linearised
from jaxgkm.methods.equations import without_radius
from jaxgkm.methods.gaussian.equations import NormalEquations
from jaxgkm.methods.symmetry import has_mirror_image

# In standard deviations: a step that needs no test, and the gap below which two minima are one.
_SHORT, _SAME = 2e-3, 5e-3
_MOST_STEPS = 200


class Point(NamedTuple):
    z: Float[Array, " z"]
    objective: Float[Array, ""]
    doubt: Float[Array, ""]  # the error of the objective
    noise: Float[Array, ""]
    sums: Float[Array, " terms"]
    # In the units of `steps`: a concentration step, and 1 less its Jacobian.
    push: Float[Array, " free"]
    stiffness: Float[Array, "free free"]
    steps: Float[Array, "z free"]  # with the radius following
    firmness: Float[Array, ""]  # the least eigenvalue of the stiffness
    softest: Float[Array, " free"]  # its eigenvector
    pinned: Bool[Array, ""]
    converged: Bool[Array, ""]
    status: Int[Array, ""]
    plan: PyTree

    def step(self, damping: Array) -> Float[Array, " free"]:
        """Newton's with no damping, and a concentration step with much. It leaves a saddle."""
        damping = jnp.maximum(
            damping, -2 * self.firmness + 4 * self.flat * (self.firmness < self.flat)
        )
        matrix = self.stiffness + damping * jnp.eye(len(self.push))
        step = (1 + damping) * jnp.linalg.solve(matrix, self.push)
        saddle = (self.firmness < -self.flat) & (jnp.abs(step).max() < 0.05)
        step += jnp.where(saddle, jnp.copysign(0.1, dot(self.softest, step)), 0.0) * self.softest
        return step / jnp.maximum(1.0, 2 * jnp.abs(step).max())

    @property
    def flat(self) -> Float[Array, ""]:
        """A firmness that the integrals cannot tell from 0."""
        return machine_epsilon() ** 0.38 + 10 * self.noise


def _examine(system: NormalEquations, z: Array, accuracy: Array) -> Point:
    z, pinned, found, smooth = linearised(system, z, accuracy)
    measure, free = system.clean, system.free

    def equations(z: Array) -> tuple[Array, tuple]:
        sums, edge = system.sums(dot(measure.weights, smooth(z)), z, pinned, measure)
        objective, push = system.balance(z, sums)
        return jnp.append(push, edge), (objective, push, sums)

    jacobian, (objective, push, sums) = jax.jacfwd(equations, has_aux=True)(z)
    (stiffness, follow), steps = without_radius(jacobian, free), system.steps(z)[:free, :free]
    scaled = jnp.linalg.solve(steps, jnp.column_stack([push, dot(stiffness, steps)]))
    valid = jnp.isfinite(scaled).all() & jnp.isfinite(objective)
    rates, vectors = (a.real for a in jnp.linalg.eig(jnp.where(valid, scaled[:, 1:], 0.0)))
    softest = vectors[:, jnp.argmin(rates)]
    doubt = (machine_epsilon() ** 0.75 + 10 * found.noise) * (1 + jnp.abs(objective))
    return Point(
        *(
            z,
            jnp.where(valid, objective, np.inf),
            doubt,
            found.noise,
            sums,
            scaled[:, 0],
            scaled[:, 1:],
        ),
        *(
            jnp.concatenate([steps, dot(follow, steps)]),
            rates.min(),
            softest / jnp.abs(softest).max(),
        ),
        *(pinned, jnp.array(False), found.status, found.levels),
    )


def _in_order(system: NormalEquations, z: Array) -> Array:
    centers, covariances, weights = system.unpack(z)
    # Coordinates that agree but for the search's error leave the order to the next one.
    keys = jnp.column_stack(
        [centers / system.unit[None], diagonal(covariances) / system.unit[None] ** 2]
    )
    order = lexical_order(keys, 1e-6 if system.shape[1] <= 3 else _SAME)
    return system.pack(centers[order], covariances[order], weights[order], z[-1])


def _gap(system: NormalEquations, first: Array, second: Array) -> Float[Array, ""]:
    """Between two fits, in any order of their clusters, of which empty ones do not count."""

    def table(z: Array) -> tuple[Array, Array]:
        centers, covariances, weights = system.unpack(z)
        units = jnp.outer(system.unit, system.unit)[None]
        shapes = jnp.arcsinh(covariances / units).reshape(len(weights), -1)
        return jnp.column_stack([centers / system.unit[None], shapes, weights]), weights > 0

    (own, used), (other, _) = table(first), table(second)
    return jnp.where(used, jnp.abs(own[:, None] - other[None]).max(axis=2).min(axis=1), 0.0).max()


class _Run(NamedTuple):
    point: Point
    damping: Float[Array, ""]
    steps: Int[Array, ""]
    hopeless: Bool[Array, ""]
    exact: Bool[Array, ""]  # whether the integrals have their full accuracy, which they then keep


def _descend(
    system: NormalEquations,
    examine: Callable,
    start: Point,
    rival: Point,
    ordered: bool,
    most: Array,
    tol: Any,
) -> Point:
    """A run that is clearly bound for the `rival`, or for something worse, is given up."""
    p = system.shape[1]
    goal = machine_epsilon() ** (0.75 if p <= 3 else 0.58) if tol is None else tol

    def iterate(run: _Run) -> _Run:
        point, first = run.point, run.steps == 0
        step = jnp.where(first, 0.0, point.step(run.damping))
        before, z = jnp.abs(step).max(), point.z + dot(point.steps, step)
        z = z.at[system.free :].set(jnp.clip(z[-1], point.z[-1] / 2, 2 * point.z[-1]))
        exact = run.exact | (~first & (before < 10 * _SHORT)) | (run.steps == most)
        z = _in_order(system, z) if ordered else z
        trial = examine(z, jnp.where(exact, full_accuracy(), 10 * ROUGH).astype(z.dtype))

        onward = trial.step(jnp.zeros(()))
        after = jnp.abs(onward).max()
        # Beyond three dimensions, the rule's own error moves a little with the parameters.
        noise = 100 * (trial.noise + machine_epsilon() * jnp.abs(z).max()) + _SHORT / 10 * (p > 3)
        quiet = (jnp.abs(trial.push).max() <= noise) & (trial.firmness > -trial.flat)
        stalled = quiet & ~first & ((after > before / 2) | (trial.firmness < trial.flat))
        trial = trial._replace(converged=exact & ((after <= goal) | stalled))
        better = trial.objective - point.objective <= trial.doubt + point.doubt
        better |= (trial.objective < np.inf) & (
            (before < _SHORT) | (run.damping > 10) | (exact != run.exact)
        )
        damping = jnp.where(better, run.damping / 8 * (run.damping > 0.01), 4 * run.damping + 0.1)

        near = _gap(system, trial.z + dot(trial.steps, onward), rival.z) < 4 * _SAME
        least = trial.objective - 10 * len(step) * after**2 - trial.doubt - 0.01 * (p > 3)
        predictable = better & (trial.firmness > 1e-2) & (after < 0.1)
        hopeless = predictable & rival.converged & (near | (least > rival.objective))
        point = jax.tree.map(lambda a, b: jnp.where(better | first, a, b), trial, point)
        hopeless |= (damping > 1e3) | ~(point.objective < np.inf)
        return _Run(point, damping, run.steps + 1, hopeless, exact)

    def unfinished(run: _Run) -> Array:
        return ~run.point.converged & ~run.hopeless & (run.steps <= most)

    run = lax.while_loop(
        unfinished,
        iterate,
        _Run(start, jnp.zeros(()), jnp.array(0), jnp.array(False), jnp.array(p == 1)),
    )
    lost = run.hopeless & rival.converged & ~run.point.converged
    return run.point._replace(objective=jnp.where(lost, np.inf, run.point.objective))


def _hop(system: NormalEquations, best: Point) -> tuple[Float[Array, " z"], Bool[Array, ""]]:
    """Move the most indifferent atom to its second best place; and whether it may stay there.

    An atom near a boundary makes two minima, too close for the cloud to tell apart.
    """
    measure, z = system.clean, best.z
    places = system.places(z, measure.atoms)
    order = jnp.argsort(places, axis=0)
    margins = jnp.diff(jnp.take_along_axis(places, order[:2], axis=0), axis=0)[0]
    atom = jnp.argmin(jnp.where(measure.masses > 0, margins, np.inf))
    gains = jax.nn.one_hot(order[1, atom], len(places)) - jax.nn.one_hot(
        order[0, atom], len(places)
    )
    terms = gains[:-1, None] * system.quadratic_terms(z, measure.atoms[atom][None])[0]
    # The clusters lean further once the rest of the mass has followed.
    sums = best.sums.at[2 : 2 + system.free].add(measure.masses[atom] * terms.ravel())
    push = jnp.linalg.solve(best.steps[: system.free], (system.step(z, sums) - z)[: system.free])
    z += dot(best.steps, best._replace(push=push).step(jnp.zeros(())))
    return z, jnp.argmin(system.places(z, measure.atoms[atom][None])) != order[0, atom]


def refine(
    system: NormalEquations, starts: Array, count: Array, searching: bool, max_iter: Any, tol: Any
) -> tuple[Point, Bool[Array, ""]]:
    """The best minimum, and whether another ties it."""
    hops = searching and system.clean.atoms.size > 0 and not system.model.mixture
    examine = jax.jit(partial(_examine, system))
    shapes = jax.eval_shape(examine, starts[0], jnp.ones(()))
    blank = jax.tree.map(jnp.zeros_like, shapes)._replace(objective=jnp.asarray(np.inf))
    most = _MOST_STEPS if max_iter is None else min(max_iter, 2**31 - 2)

    def attempt(index: Array, state: tuple[Point, Array]) -> tuple[Point, Array]:
        (best, tied), wanted = state, index < count
        z = starts[jnp.minimum(index, len(starts) - 1)]
        if hops:
            hopped, possible = _hop(system, best)
            z, wanted = jnp.where(wanted, z, hopped), wanted | possible
        rival = best._replace(converged=best.converged & (index < count))
        found = _descend(
            system, examine, blank._replace(z=z), rival, searching, jnp.where(wanted, most, -1), tol
        )
        gain = best.objective - found.objective
        close = (jnp.abs(gain) <= found.doubt + best.doubt) & (found.objective < np.inf)
        wins = jnp.where(close & (found.converged != best.converged), found.converged, gain > 0)
        ties = close & found.converged & best.converged & (_gap(system, found.z, best.z) > _SAME)
        best = jax.tree.map(lambda a, b: jnp.where(wins | (index == 0), a, b), found, best)
        return best, ties | (tied & ~((gain > 0) & ~close))

    best, tied = lax.fori_loop(0, count + hops, attempt, (blank, jnp.array(False)))
    if searching:
        blur = system.unit.max() * (_SAME if system.shape[1] <= 3 else 10 * _SAME)
        centers, _, weights = system.unpack(best.z)
        used = jnp.where((weights > 0)[:, None], centers, centers[jnp.argmax(weights)][None])
        tied |= has_mirror_image(system.clean, used, blur)
    return best, tied
