"""The matrix M and the influence of the centres, without trimming."""

from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import precise
from jaxgkm._numerics.quasi_random import with_error
from jaxgkm.analytic.line import Terms, line_terms
from jaxgkm.analytic.space import space_terms
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.base import require_distribution
from jaxgkm.methods import GeneralizedKMeans, fit


@precise
def m_matrix(method: GeneralizedKMeans, F: Distribution) -> Float[Array, "kp kp"]:
    """Minus the Hessian of the objective, with the centres stacked.

    On the line, for two centres, M = [[b − a₁, b], [b, b − a₂]]. With C the cut-off and τ half the
    distance between the centres, b = f(C) Ω′(τ) / 2 and a_j = ∫_{C_j} Ω″(|y − T_j|) dF +
    2 Ω′(0+) f(T_j). Each further cut-off adds its own b to the 2 × 2 block that it adjoins.

    In space, with r = |y − T_j| and u its direction, block (j, j) has the term
    −∫_{C_j} Ω″(r) uu′ + Ω′(r)/r (I − uu′) dF. A face B between centres d apart adds
    ±∫_B ω(y − T_i)(y − T_j)′ f dS / d to each block (i, j) of its two, with + where i = j.
    """
    require_distribution("F", F)
    anywhere = np.zeros(checks.point_shape(F.dimension))
    return with_error(lambda: terms(method, F, anywhere).matrix, return_error=False)


@precise
def center_influence(
    method: GeneralizedKMeans, F: Distribution, x: Float[ArrayLike, "..."], order: int = 1
) -> Float[Array, "*m k p"]:
    """IF(x; T, F) = M⁻¹ (ω₁(x), …, ω_k(x)), where ω_j(x) is −ω(x − T_j) in cluster j and 0 outside.

    With `order=2`, on the line, the second derivative. The result is shaped like `Fit.centers`.
    """
    require_distribution("F", F)
    if checks.as_order(order) == 1:
        return with_error(lambda: terms(method, F, x).first, return_error=False)
    if F.dimension > 1:
        raise NotImplementedError("the centres' second order has a formula only on the line")
    return terms(method, F, x).second  # type: ignore[return-value]


def terms(method: GeneralizedKMeans, F: Distribution, x: Any) -> Terms:
    if not isinstance(method, GeneralizedKMeans) or method.trims:
        raise NotImplementedError("these formulas are for GeneralizedKMeans without trimming")
    F._require_density("this formula")
    x, centers = F._locations("x", x), fit(method, F).centers
    if F.dimension == 1:
        return line_terms(method, F, centers, x)
    return space_terms(method, F, centers, x, F._scramble(reducible=method.k <= 2))
