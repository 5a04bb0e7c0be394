"""The MCD under any distribution: one trimmed normal, its consistency factor, and reweighting."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
lazy from scipy.special import expit, gammainc, gammaincinv

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.integrals import over_atoms
from jaxgkm.distributions.moments import mean_and_scatter
from jaxgkm.distributions.tuning import full_accuracy
from jaxgkm.methods.equations import Optimum, in_shares
from jaxgkm.methods.gaussian.equations import Densities, NormalEquations
from jaxgkm.methods.gaussian.fit import GaussianFit

# The share of a normal sample that reweighting keeps.
_LEVEL = 0.975
# The consistency factor is a Chebyshev series in the logit of the share, within ± this.
_LOGITS, _DEGREE = 24.0, 160


def _factor(p: int, share: Any) -> Any:
    """1 over the variance of a coordinate of N(0, I), within the ball that holds that share."""
    return share / gammainc(p / 2 + 1, gammaincinv(p / 2, share))


@cache
def _series(p: int) -> tuple[float, ...]:
    def log_factor(t: np.ndarray) -> np.ndarray:
        return np.log(_factor(p, expit(_LOGITS * t)))

    return tuple(np.polynomial.chebyshev.chebinterpolate(log_factor, _DEGREE))


def consistency_factor(p: int, share: Float[Array, ""]) -> Float[Array, ""]:
    """For a share that may be traced: JAX has no quantiles of χ²."""
    inside = jnp.clip(
        share, expit(1e-3 - _LOGITS), min(expit(_LOGITS - 1e-3), 1 - machine_epsilon())
    )
    angle = jnp.arccos(jax.scipy.special.logit(inside) / _LOGITS)
    factor = jnp.exp((jnp.array(_series(p)) * jnp.cos(jnp.arange(_DEGREE + 1) * angle)).sum())
    return jnp.where(share >= 1, 1, factor)


def reweighting(p: int) -> tuple[float, float]:
    """The squared distance that it keeps up to, and its consistency factor."""
    return 2 * gammaincinv(p / 2, _LEVEL).item(), _factor(p, _LEVEL).item()


class RawEquations(NormalEquations):
    """z has the subset's own scatter, without the factor."""

    @property
    def factor(self) -> Float[Array, ""]:
        return consistency_factor(self.shape[1], 1 - self.alpha)

    def from_fit(self, fit: GaussianFit) -> Float[Array, " z"]:
        raw: Any = fit.raw or fit
        radius = raw.radius * jnp.sqrt(self.factor)
        return self.pack(
            raw.centers - self.origin, raw.covariances / self.factor, raw.weights, radius
        )

    def _estimate(
        self, centers: Array, covariances: Array, square: Any, status: Array, z: Array
    ) -> GaussianFit:
        rule, p = Densities._unchecked(centers, covariances, jnp.ones(1)), self.shape[1]
        level = None if square is None else rule._whitened()[1][0] + square
        log_det = self.floor(z) - p * np.log(2 * np.pi).item()
        return self.described(rule, level, status, objective=log_det)

    def as_fit(self, z: Array, sums: Array, status: Array) -> GaussianFit:
        centers, scatters, _ = self.unpack(z)
        square = z[-1] ** 2 / self.factor if self.trims else None
        return self._estimate(centers, self.factor * scatters, square, status, z)


class ReweightedEquations(RawEquations):
    """The terms of a second ball come last. No equation reads them, so the search has none."""

    @property
    def _second_radius(self) -> Float[Array, ""]:
        return jnp.sqrt(reweighting(self.shape[1])[0] * self.factor)

    def _second_terms(self, z: Array, x: Array) -> Float[Array, "m width"]:
        inside = self.distances(z, x) <= self._second_radius
        return in_shares(inside, self.quadratic_terms(z, x)[:, 0])

    def _second_moments(self, z: Array, plan: Any) -> Float[Array, "components width"]:
        return self.partition(z, self._second_radius).moments(self.clean, 2, plan)[:, 0, 0]

    def kept_terms(self, z: Array, x: Array, shares: Array | None) -> Array:
        return jnp.column_stack([super().kept_terms(z, x, shares), self._second_terms(z, x)])

    def _near(self, optimum: Optimum) -> Callable[[Array], Array]:
        first, second = optimum.levels
        return lambda z: jnp.column_stack(
            [self._moments(z, first), self._second_moments(z, second)]
        )

    def finished(self, z: Array, plan: Any, sums: Array) -> tuple[Any, Array, Int[Array, ""]]:
        ball, measure = self.partition(z, self._second_radius), self.clean
        second = ball.plan(measure, 2, self.scramble, full_accuracy())
        moments = dot(measure.weights, self._second_moments(z, second))
        if measure.atoms.size:
            moments += over_atoms(measure, lambda x: self._second_terms(z, x))
        status = jnp.maximum(
            super().finished(z, plan, sums)[2], ball.status(measure, 2, second, full_accuracy())
        )
        return (plan, second), jnp.append(sums, moments), status

    def products(self, z: Array) -> tuple[Array, Int[Array, ""]]:
        first, status = super().products(z)
        second, also = self._fourth_moments(z, self._second_radius)
        # The balls have one centre, so they share the smaller.
        nested = self.trims and z[-1] < self._second_radius
        both = jnp.where(nested, first[2:, 2:], second[0, 0])
        both = jnp.concatenate([both[:1], 0 * both[:1], both])
        return jnp.block([[first, both], [both.T, second[0, 0]]]), jnp.maximum(status, also)

    def as_fit(self, z: Array, sums: Array, status: Array) -> GaussianFit:
        (square, factor), (shift, scatter) = (
            reweighting(self.shape[1]),
            mean_and_scatter(sums[None, -self.width :]),
        )
        centers = self.unpack(z)[0] + shift * self.unit[None]
        fit = self._estimate(centers, factor * scatter * self._areas, square, status, z)
        return replace(fit, raw=super().as_fit(z, sums, status))
