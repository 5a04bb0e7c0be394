"""The best normal densities for a distribution: minima on a cloud, refined by Newton's method."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxgkm._numerics.keys import as_values
from jaxgkm._numerics.matrices import diagonal
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.sorting import ascending
from jaxgkm._numerics.status import Status, failed, first_status
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.distributions.cloud import cloud
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.moments import has_moments
from jaxgkm.distributions.slices import ONCE_UP_TO, TWICE_UP_TO
from jaxgkm.methods.base import Fit
from jaxgkm.methods.equations import Optimum
from jaxgkm.methods.gaussian.equations import Frame, NormalEquations
from jaxgkm.methods.gaussian.fit import GaussianFit, in_data_units
from jaxgkm.methods.gaussian.likelihood import Model
from jaxgkm.methods.gaussian.newton import Point, refine
from jaxgkm.methods.gaussian.solver import Searcher, Start
from jaxgkm.methods.mass import Mass
from jaxgkm.methods.population import Solvable

# So many of the cloud's minima are refined, if their mean costs are within the margin of the least.
_REFINED, _MARGIN = 4, 0.08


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

    def _most_noise(self, F: Distribution) -> float:
        # Beyond three dimensions, a result comes with its own error.
        return machine_epsilon() ** 0.45 if F.dimension <= 3 else np.inf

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
        best, tied = refine(plain, jax.vmap(system.pack)(*starts), count, init is None, *limits)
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


def _judged(system: NormalEquations, best: Point, tied: Array, frame: Frame) -> Optimum:
    (k, p), measure = system.shape, system.clean
    plan, sums, integrals = system.finished(best.z, best.plan, best.sums)
    masses = best.sums[2 : 2 + system.free : system.width]
    spreads = diagonal(system.unpack(best.z)[1])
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
        (best.firmness < best.flat, Status.SINGULAR),
        (tied, Status.TIED),
    )
    junction = jnp.array(False) if p == 1 else best.plan.outlines.junction.any()
    # Beyond three dimensions, only another turn of the rule shows its error.
    noise = best.noise if p <= 3 else jnp.ones(())
    fit = system.as_fit(best.z, sums, status)
    return Optimum(best.z, jnp.zeros(k, bool), best.pinned, junction, noise, plan, fit, frame)
