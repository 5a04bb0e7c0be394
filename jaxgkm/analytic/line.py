"""M and both orders of the centres' influence, on the line.

With ψ_j(t) = ∫_{C_j} ω(y − t_j) dF, the centres solve (1 − ε)ψ(t) + ε ω(x − t_j) 1{x ∈ C_j} = 0.
Derivatives of ψ are taken by parts, onto the density, so they hold for a penalty with kinks.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgkm._numerics.derivatives import derivative
from jaxgkm._numerics.precision import compiled
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.integrals import integrate
from jaxgkm.distributions.line import Family
from jaxgkm.distributions.measure import Measure
from jaxgkm.methods import GeneralizedKMeans
from jaxgkm.methods.criterion import Criterion
from jaxgkm.rules.nearest import midpoints


class Terms(NamedTuple):
    centers: Float[Array, "k p"]
    matrix: Float[Array, "kp kp"]
    first: Float[Array, "*m k p"]
    second: Float[Array, "*m k p"] | None


@compiled
def line_terms(method: GeneralizedKMeans, F: Distribution, centers: Array, x: Array) -> Terms:
    criterion, penalty = Criterion(method, F, None), method.penalty
    t, points = (centers - criterion.origin)[:, 0], x.ravel() - criterion.origin[0, 0]
    cutoffs, tau, measure = midpoints(t), jnp.diff(t) / 2, criterion.measure
    f, f_slope = measure.density(cutoffs), derivative(measure.density)(cutoffs)

    def score(y: Array) -> Array:
        return criterion.terms(t, y)[:, 2:]

    def by_parts(family: Family) -> Float[Array, "2 k"]:
        """∫_{C_j} ω(y − T_j) f′(y) dy for one component, and the same with f″."""
        rate = derivative(family._log_density)

        def integrand(y: Array) -> Array:
            ratios = jnp.stack([rate(y), rate(y) ** 2 + derivative(rate)(y)], axis=1)
            return ratios[:, :, None] * score(y)[:, None]

        return integrate(Measure.of(family), integrand, *criterion.cells(t).on_line())

    by_slope, by_bend = (measure.weights[:, None, None] * measure.each(by_parts)).sum(axis=0)
    b = f * penalty.slope(tau) / 2
    diagonal = by_slope - jnp.pad(b, (0, 1)) - jnp.pad(b, (1, 0))
    matrix = jnp.diag(diagonal) + jnp.diag(b, 1) + jnp.diag(b, -1)

    def solve(right: Array) -> Array:
        return jnp.linalg.solve(matrix, right.T).T

    omega = -score(points)
    first = solve(omega)

    # The second derivative of ψ along the first-order motion of the centres.
    cutoff_rate, tau_rate = (first[:, 1:] + first[:, :-1]) / 2, jnp.diff(first, axis=1) / 2

    def edge(center_rate: Array) -> Array:
        stretch = (penalty.curvature(tau) * f)[None] * tau_rate
        return (
            stretch + (penalty.slope(tau) * f_slope)[None] * (cutoff_rate + center_rate)
        ) * tau_rate

    on_right = jnp.pad(edge(first[:, :-1]), [(0, 0), (0, 1)])
    on_left = jnp.pad(edge(first[:, 1:]), [(0, 0), (1, 0)])
    bend = on_right - on_left + by_bend[None] * first**2
    second = solve(2 * omega + 2 * derivative(score)(points) * first - bend)
    shape = (*x.shape, *centers.shape)
    return Terms(centers, matrix, first.reshape(shape), second.reshape(shape))
