"""The influence of the centres.

With ψ_j(t) = ∫_{C_j} ω(y − t_j) dF, the centres solve (1 − ε)ψ(t) + ε ω(x − t_j) 1{x ∈ C_j} = 0.
Derivatives of ψ are taken by parts, onto the density, so they hold for a penalty with kinks.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxgkm._numerics import checks
from jaxgkm._numerics.derivatives import derivative
from jaxgkm._numerics.precision import compiled, precise
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.base import require_distribution
from jaxgkm.distributions.families import Family
from jaxgkm.distributions.integrals import integrate
from jaxgkm.methods import GeneralizedKMeans, fit
from jaxgkm.methods.criterion import Criterion
from jaxgkm.penalties import Penalty
from jaxgkm.rules import midpoints


class Terms(NamedTuple):
    centers: Float[Array, " 2"]
    matrix: Float[Array, "2 2"]
    first: Float[Array, "*m 2"]
    second: Float[Array, "*m 2"]


@precise
def m_matrix(method: GeneralizedKMeans, F: Distribution) -> Float[Array, "2 2"]:
    """M = [[b − a₁, b], [b, b − a₂]], which is minus the Hessian of the objective.

    With C the cut-off and τ half the distance between the centres, b = f(C) Ω′(τ) / 2 and
    a_j = ∫_{C_j} Ω″(|y − T_j|) dF + 2 Ω′(0+) f(T_j).
    """
    return terms(method, F, 0.0).matrix


@precise
def center_influence(
    method: GeneralizedKMeans, F: Distribution, x: Float[ArrayLike, "*m"], order: int = 1
) -> Float[Array, "*m 2 1"]:
    """IF(x; T, F) = M⁻¹ (ω₁(x), ω₂(x)), where ω_j(x) is −ω(x − T_j) in cluster j and 0 outside.

    With `order=2`, the second derivative. The result is shaped like that of `Fit.centers`.
    """
    found = terms(method, F, x)
    return (found.first if checks.as_order(order) == 1 else found.second)[..., None]


def terms(method: GeneralizedKMeans, F: Distribution, x: Any) -> Terms:
    require_distribution("F", F)
    F._require_density("this formula")
    return _terms(method.penalty, F, fit(method, F).centers[:, 0], checks.as_locations("x", x))


@compiled
def _terms(penalty: Penalty, F: Distribution, centers: Array, x: Array) -> Terms:
    criterion = Criterion(penalty, F)
    t, points = centers - criterion.origin, x.ravel() - criterion.origin
    cutoff, tau = midpoints(t), (t[1] - t[0]) / 2
    measure = criterion.measure
    f, f_slope = measure.density(cutoff)[0], derivative(measure.density)(cutoff)[0]

    def by_parts(family: Family) -> Float[Array, "2 2"]:
        """∫_{C_j} ω(y − T_j) f′(y) dy for one component, and the same with f″."""
        rate = derivative(family._log_density)

        def integrand(y: Array) -> Array:
            ratios = jnp.stack([rate(y), rate(y) ** 2 + derivative(rate)(y)], axis=1)
            return ratios[:, :, None] * criterion.score(t, y)[:, None]

        return integrate(family._measure(), integrand, *criterion.boundaries(t))

    by_slope, by_bend = (measure.weights[:, None, None] * measure.each(by_parts)).sum(axis=0)
    b = f * penalty.slope(tau) / 2
    a = 2 * b - by_slope
    matrix = b - jnp.diag(a)

    def solve(right: Array) -> Array:
        return jnp.linalg.solve(matrix, right.T).T

    omega = -criterion.score(t, points)
    first = solve(omega)

    # The second derivative of ψ along the first-order motion of the centres.
    cutoff_rate, tau_rate = first.mean(axis=1, keepdims=True), jnp.diff(first, axis=1) / 2
    edge = penalty.curvature(tau) * f * tau_rate + penalty.slope(tau) * f_slope * (
        cutoff_rate + first
    )
    bend = np.array([[1, -1]]) * edge * tau_rate + by_bend[None] * first**2
    omega_slope = derivative(lambda y: criterion.score(t, y))(points)
    second = solve(2 * omega + 2 * omega_slope * first - bend)
    return Terms(centers, matrix, first.reshape(*x.shape, 2), second.reshape(*x.shape, 2))
