"""The mean and covariance of a distribution, which the classical Fisher rule plugs in."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgkm._numerics.precision import compiled
from jaxgkm._numerics.status import Status, failed, first_status, nan_where, report
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.distributions.cloud import place_and_spread
from jaxgkm.distributions.integrals import over_atoms
from jaxgkm.distributions.moments import (
    has_moments,
    mean_and_scatter,
    quadratic_terms,
    whole_moments,
)
from jaxgkm.methods.base import Fit
from jaxgkm.methods.limit import Limit, Scatter
from jaxgkm.methods.population import valued


class Moments(Fit):
    covariances: Float[Array, "1 p p"] | None = None


class Classical:
    """It stands in for an `MCD`."""

    def _fit_distribution(self, F: Distribution, key: PRNGKeyArray | None, init: Any) -> Fit:
        fit = _fit(F._unperturbed)
        report(fit.status, "fit")
        return valued(F, _fit(F), fit) if F._is_perturbed else fit

    def _limit(self, F: Distribution, key: PRNGKeyArray | None) -> Limit:
        return _limit(F)


class _Terms:
    """`quadratic_terms` about the middle of the law."""

    def __init__(self, F: Distribution) -> None:
        self.measure, clean = F._measure(), lax.stop_gradient(F._unperturbed._measure())
        self.anchor, self.unit = place_and_spread(clean)
        self.finite = [has_moments(clean, power) for power in (2, 4)]

    def at(self, x: Array) -> Float[Array, "m terms"]:
        return quadratic_terms((x.reshape(len(x), -1) - self.anchor[None]) / self.unit[None])

    def sums(self, degree: int) -> Array:
        def at(x: Array) -> Array:
            return self.at(x) if degree == 2 else self.at(x)[:, None] * self.at(x)[..., None]

        measure = self.measure
        sums = over_atoms(measure, at) if measure.atoms.size else jnp.zeros(())
        if measure.stacks:
            moments = whole_moments(measure, self.anchor, self.unit, degree)
            sums += jnp.tensordot(measure.weights, moments, 1, precision="highest")
        return sums

    def as_fit(self, sums: Array) -> Moments:
        status = first_status((~self.finite[0], Status.INFINITE_MEAN))
        mean, scatter = nan_where(failed(status), mean_and_scatter(sums))
        centers, covariance = (
            self.anchor + self.unit * mean,
            scatter * jnp.outer(self.unit, self.unit),
        )
        return Moments(centers[None], jnp.zeros(()), None, status, covariances=covariance[None])


@compiled
def _fit(F: Distribution) -> Fit:
    terms = _Terms(F)
    return terms.as_fit(terms.sums(2))


@compiled
def _limit(F: Distribution) -> Limit:
    terms = _Terms(F)
    mean = terms.sums(2)
    if isinstance(F, Sample):
        scatter = Scatter.of_rows(terms.at(F.x), terms.measure.masses)
    else:
        squares = np.arange(len(mean)) > F.dimension
        scatter = Scatter.of(terms.sums(4), mean, ~terms.finite[1] & squares)
    return Limit.of(lambda shift: terms.as_fit(mean + shift), scatter, first_status())
