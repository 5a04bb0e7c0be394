"""The best normal densities for a distribution: minima on a cloud, refined by Newton's method."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxgkm._numerics.keys import as_values
from jaxgkm._numerics.matrices import diagonal
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.sorting import ascending, lexical_order
from jaxgkm._numerics.status import Status, failed, first_status
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.distributions.cloud import cloud
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.moments import has_moments
from jaxgkm.distributions.slices import ONCE_UP_TO, ROUGH, TWICE_UP_TO
from jaxgkm.distributions.tuning import full_accuracy
from jaxgkm.methods.base import Fit
from jaxgkm.methods.descent import linearised
from jaxgkm.methods.equations import Optimum, without_radius
from jaxgkm.methods.gaussian.equations import Frame, NormalEquations
from jaxgkm.methods.gaussian.fit import GaussianFit, in_data_units
from jaxgkm.methods.gaussian.likelihood import Model
from jaxgkm.methods.gaussian.solver import Searcher, Start
from jaxgkm.methods.mass import Mass
from jaxgkm.methods.population import Solvable
from jaxgkm.methods.symmetry import has_mirror_image

# So many of the cloud's minima are refined, if their mean costs are within the margin of the least.
_REFINED, _MARGIN = 4, 0.08
# In standard deviations: a step that needs no test, and the gap below which two minima are one.
_SHORT, _SAME = 2e-3, 5e-3
_MOST_STEPS = 200


class NormalMethod(Solvable):
    """A method that fits normal densities."""

    n_starts: eqx.AbstractVar[int | None]
    max_iter: eqx.AbstractVar[int | None]
    tol: eqx.AbstractVar[Any]

    @abstractmethod
    def _model(self, p: int) -> Model: ...

    @abstractmethod
    def _trimmed_share(self, F: Distribution) -> Any:
        """For a sample, what is really trimmed."""

    @abstractmethod
    def _equations(self, F: Distribution, frame: Frame, scramble: Any) -> NormalEquations: ...

    def _searcher(self, n: int, p: int, room: int | None = None) -> Searcher:
        model = replace(self._model(p), room=room or self.k)
        return Searcher.of(model, n, p, self.n_starts, self.max_iter, self.tol)

    def _shapes_of(self, fit: Fit) -> tuple:
        return (fit.weights, fit.covariances) if isinstance(fit, GaussianFit) else ()

    def _for(self, F: Distribution) -> "NormalMethod":
        most = TWICE_UP_TO if F._order > 1 else ONCE_UP_TO
        if F.dimension > most and not F.is_discrete:
            raise ValueError(
                f"{type(self).__name__} is fitted to distributions up to p = {ONCE_UP_TO}, and has"
                f" a second-order influence up to p = {TWICE_UP_TO}; but p is {F.dimension}"
            )
        return self

    def _frame(self, F: Distribution, covariances: Array, weights: Array) -> Frame:
        unit = jnp.sqrt(diagonal(covariances)[jnp.argmax(weights)])
        return Frame(F._measure().origin, unit, jnp.asarray(self._trimmed_share(F)))

    def _optimum_of(self, F: Sample, fit: Any) -> Optimum:
        frame, no = self._frame(F, fit.covariances, fit.weights), jnp.array(False)
        system = self._equations(F, frame, None)
        z, pinned = system.from_fit(fit), jnp.array(system.trims)
        return Optimum(z, jnp.zeros(self.k, bool), pinned, no, jnp.zeros(()), None, fit, frame)

    def _optimum(self, F: Distribution, key: PRNGKeyArray, init: Any, scramble: Any) -> Optimum:
        measure = F._measure()
        if not measure.stacks:
            sample = Sample(measure.atoms, measure.masses)
            found = self._optimum_of(sample, self._fit_sample(sample, key, init))
            system = self._equations(F, found.frame, None)
            none = system.near(found, 0)(found.z).sum(axis=0)
            sums = system.sums(none, found.z, found.pinned, measure)[0]
            return found._replace(fit=system.as_fit(found.z, sums, found.fit.status))
        starts, count = _rough_minima(self, F, key, init)
        frame = self._frame(F, starts[1][0], starts[2][0])
        system = self._equations(F, frame, scramble)
        limits = self.max_iter, self.tol
        plain = NormalEquations(system.model, system.trims, F, frame, scramble)
        best, tied = _search(plain, jax.vmap(system.pack)(*starts), count, init is None, *limits)
        return _judged(system, best, tied, frame)


def _rough_minima(
    method: NormalMethod, F: Distribution, key: PRNGKeyArray, init: Any
) -> tuple[tuple[Array, ...], Int[Array, ""]]:
    """The arguments of `pack` for each, best first; and how many of them might be the best."""
    p, origin = F.dimension, F._measure().origin
    x, weights = cloud(F._measure().shifted(-origin), int(np.clip(p**2 // 4, 2, 16)))
    # Far nodes of no account would look like outliers.
    counted = weights > machine_epsilon() ** 0.7
    x, weights = jnp.where(counted[:, None], x, x[jnp.argmax(weights)][None]), counted * weights
    searcher, mass = method._searcher(*x.shape), Mass.of(weights, len(x))
    trimmed = method._trimmed_share(F) * mass.total
    if init is None:
        minima, units = searcher.rough_minima(x, mass, trimmed, key)
    else:
        centers, *shapes = init if isinstance(init, tuple) else (init,)
        start = Start(None, init=(centers - origin.reshape(1, -1), *shapes))
        best, _, units = searcher.solve(x, mass, trimmed, start)
        minima = jax.tree.map(lambda a: a[None], best)
    order = ascending(minima.objective)[:_REFINED]
    found, costs = jax.tree.map(lambda a: a[order], minima)

    def parameters(solution: Any) -> tuple[Array, ...]:
        normals = solution.normals
        means, covariances, _ = in_data_units(
            units, normals.moments.means, normals.covariances, x.dtype
        )
        return means, covariances, normals.weights, jnp.sqrt(as_values(solution.edge))

    return jax.vmap(parameters)(found), jnp.maximum((costs <= costs[0] + _MARGIN).sum(), 1)


class _Point(NamedTuple):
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
            damping, -2 * self.firmness + 4 * _flat(self) * (self.firmness < _flat(self))
        )
        matrix = self.stiffness + damping * jnp.eye(len(self.push))
        step = (1 + damping) * jnp.linalg.solve(matrix, self.push)
        saddle = (self.firmness < -_flat(self)) & (jnp.abs(step).max() < 0.05)
        step += jnp.where(saddle, jnp.copysign(0.1, dot(self.softest, step)), 0.0) * self.softest
        return step / jnp.maximum(1.0, 2 * jnp.abs(step).max())


def _flat(point: _Point) -> Float[Array, ""]:
    """A firmness that the integrals cannot tell from 0."""
    return machine_epsilon() ** 0.38 + 10 * point.noise


def _examine(system: NormalEquations, z: Array, accuracy: Array) -> _Point:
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
    return _Point(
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
    point: _Point
    damping: Float[Array, ""]
    steps: Int[Array, ""]
    hopeless: Bool[Array, ""]


def _descend(
    system: NormalEquations,
    examine: Callable,
    start: _Point,
    rival: _Point,
    ordered: bool,
    most: Array,
    tol: Any,
) -> _Point:
    """A run that is clearly bound for the `rival`, or for something worse, is given up."""
    p = system.shape[1]
    goal = machine_epsilon() ** (0.75 if p <= 3 else 0.58) if tol is None else tol

    def iterate(run: _Run) -> _Run:
        point, first = run.point, run.steps == 0
        step = jnp.where(first, 0.0, point.step(run.damping))
        before, z = jnp.abs(step).max(), point.z + dot(point.steps, step)
        z = z.at[system.free :].set(jnp.clip(z[-1], point.z[-1] / 2, 2 * point.z[-1]))
        exact = (p == 1) | (~first & (before < _SHORT)) | (run.steps == most)
        z = _in_order(system, z) if ordered else z
        trial = examine(z, jnp.where(exact, full_accuracy(), 10 * ROUGH).astype(z.dtype))

        after = jnp.abs(trial.step(jnp.zeros(()))).max()
        # Beyond three dimensions, the rule's own error moves a little with the parameters.
        noise = 100 * (trial.noise + machine_epsilon() * jnp.abs(z).max()) + _SHORT / 10 * (p > 3)
        quiet = (jnp.abs(trial.push).max() <= noise) & (trial.firmness > -_flat(trial))
        stalled = quiet & ~first & ((after > before / 2) | (trial.firmness < _flat(trial)))
        trial = trial._replace(converged=exact & ((after <= goal) | stalled))
        better = trial.objective - point.objective <= trial.doubt + point.doubt
        better |= (trial.objective < np.inf) & ((before < _SHORT) | (run.damping > 10) | first)
        damping = jnp.where(better, run.damping / 8 * (run.damping > 0.01), 4 * run.damping + 0.1)

        near = (
            _gap(system, trial.z + dot(trial.steps, trial.step(jnp.zeros(()))), rival.z) < 4 * _SAME
        )
        worse = trial.objective - 10 * len(
            step
        ) * after**2 - trial.doubt > rival.objective + 0.01 * (p > 3)
        hopeless = (
            better & rival.converged & (trial.firmness > 1e-2) & (after < 0.1) & (near | worse)
        )
        point = jax.tree.map(lambda a, b: jnp.where(better | first, a, b), trial, point)
        return _Run(
            point, damping, run.steps + 1, hopeless | (damping > 1e3) | ~(point.objective < np.inf)
        )

    def unfinished(run: _Run) -> Array:
        return ~run.point.converged & ~run.hopeless & (run.steps <= most)

    run = lax.while_loop(
        unfinished, iterate, _Run(start, jnp.zeros(()), jnp.array(0), jnp.array(False))
    )
    lost = run.hopeless & rival.converged & ~run.point.converged
    return run.point._replace(objective=jnp.where(lost, np.inf, run.point.objective))


def _hop(system: NormalEquations, best: _Point) -> tuple[Float[Array, " z"], Bool[Array, ""]]:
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


def _search(
    system: NormalEquations, starts: Array, count: Array, searching: bool, max_iter: Any, tol: Any
) -> tuple[_Point, Bool[Array, ""]]:
    """The best minimum, and whether another ties it."""
    hops = searching and system.clean.atoms.size > 0 and not system.model.mixture
    examine = jax.jit(partial(_examine, system))
    shapes = jax.eval_shape(examine, starts[0], jnp.ones(()))
    blank = jax.tree.map(jnp.zeros_like, shapes)._replace(objective=jnp.asarray(np.inf))
    most = _MOST_STEPS if max_iter is None else min(max_iter, 2**31 - 2)

    def attempt(index: Array, state: tuple[_Point, Array]) -> tuple[_Point, Array]:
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


def _judged(system: NormalEquations, best: _Point, tied: Array, frame: Frame) -> Optimum:
    (k, p), measure = system.shape, system.clean
    plan, sums, integrals = system.finished(best.z, best.plan, best.sums)
    masses, spreads = (
        best.sums[2 : 2 + system.free : system.width],
        diagonal(system.unpack(best.z)[1]),
    )
    collapsed = ~(spreads > machine_epsilon() ** 0.9 * measure.scale**2).all()
    status = first_status(
        (jnp.isnan(measure.total + frame.alpha + measure.scale), Status.NOT_FINITE),
        (not system.trims and ~has_moments(Measure(measure.stacks), 2), Status.INFINITE_MEAN),
        (bool(measure.atoms.size) & (collapsed | ~(best.objective < np.inf)), Status.CONCENTRATED),
        (~(best.objective < np.inf), Status.NOT_FINITE),
        (failed(best.status), best.status),
        (failed(integrals), integrals),
        (~best.converged, Status.NOT_CONVERGED),
        ((masses < machine_epsilon() ** 0.5).any(), Status.EMPTY_CLUSTER),
        (best.firmness < _flat(best), Status.SINGULAR),
        (tied, Status.TIED),
    )
    junction = jnp.array(False) if p == 1 else best.plan.outlines.junction.any()
    # Beyond three dimensions, only another turn of the rule shows its error.
    noise = best.noise if p <= 3 else jnp.ones(())
    fit = system.as_fit(best.z, sums, status)
    return Optimum(best.z, jnp.zeros(k, bool), best.pinned, junction, noise, plan, fit, frame)
