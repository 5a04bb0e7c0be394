"""The asymptotic covariance and loss, as the slides have them but for their errata."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import precise, prepared
from jaxgkm._numerics.quasi_random import with_error
from jaxgkm.analytic.centers import terms
from jaxgkm.analytic.optimal import means_and_scale
from jaxgkm.distributions import Distribution, Mixture, Normal
from jaxgkm.distributions.base import require_distribution
from jaxgkm.methods import FisherLDA, GeneralizedKMeans, Logistic, Method, fit


@precise
def asymptotic_covariance(method: GeneralizedKMeans, F: Distribution) -> Float[Array, "kp kp"]:
    """M⁻¹ S M⁻¹ without trimming, where S is block diagonal with blocks E[ω ω′ 1{X ∈ C_j}]."""
    require_distribution("F", F)

    def compute() -> Array:
        centers, matrix, *_ = terms(method, F, np.zeros(checks.point_shape(F.dimension)))
        theta, staged = {"centers": jnp.asarray(centers)}, prepared(method)

        def products(x: Array) -> Array:
            omega = staged.score(theta, x.reshape(-1))["centers"].ravel()
            return jnp.outer(omega, omega)

        middle = F.expect(products, staged.boundaries(theta))
        return jnp.linalg.solve(matrix, jnp.linalg.solve(matrix, middle).T)

    return with_error(compute, return_error=False)


@precise
def asymptotic_loss(method: Method, F: Distribution) -> Float[Array, ""]:
    """Under two spherical normals in equal parts, whose means are Δ standard deviations apart.

    With φ the standard normal density at Δ/2:

    - `GeneralizedKMeans(2)`: Δφ / (16 σ² τ²) · [τ² ASV(T₁ + T₂) + σ² Σ ASV(T₁ − T₂)]. The first is
      along the means' line, and the sum is over the p − 1 directions across it, a factor that the
      slides leave out. τ is half the distance between the centres.
    - `FisherLDA()`: pφ (1 + Δ²/4) / Δ; or with equal priors given, φ [Δ/4 + (p − 1)(1 + Δ²/4) / Δ].
    - `Logistic()`: pφ / (Δ A₀), where A₀ = exp(−Δ²/8) E sech(ΔZ/2).

    >>> asymptotic_loss(FisherLDA(), Mixture([Normal(-1), Normal(1)])).round(4)
    np.float64(0.242)
    """
    axis, delta, sigma = _parameters(F)
    p, phi = F.dimension, norm.pdf(delta / 2)
    if isinstance(method, Logistic):
        mean = Normal().expect(lambda z: 1 / jnp.cosh(delta * z / 2), np.linspace(-2, 2, 17))
        return p * phi / (delta * jnp.exp(-(delta**2) / 8) * mean)
    if isinstance(method, FisherLDA) and method.estimator is None:
        each = phi * (1 + delta**2 / 4) / delta
        if method.priors is None:
            return p * each
        half = checks.require("priors", method.priors, lambda w: abs(w - 0.5) < 1e-9, "1/2")
        return phi * delta / 4 + (p - 1) * each + 0 * half.sum()
    if not isinstance(method, GeneralizedKMeans) or method.k != 2:
        raise NotImplementedError(
            "the loss has a formula for GeneralizedKMeans(2), the classical FisherLDA and Logistic"
        )
    blocks, centers = asymptotic_covariance(method, F).reshape(2, p, 2, p), fit(method, F).centers
    own, cross = blocks[0, :, 0] + blocks[1, :, 1], blocks[0, :, 1] + blocks[1, :, 0]
    slide, tilt = axis @ (own + cross) @ axis, jnp.trace(own - cross) - axis @ (own - cross) @ axis
    tau = jnp.linalg.norm(centers[1] - centers[0]) / 2
    return delta * phi / (16 * sigma**2 * tau**2) * (tau**2 * slide + sigma**2 * tilt)


def _parameters(F: Any) -> tuple[Float[Array, " p"], Float[Array, ""], Float[Array, ""]]:
    """The direction of the means' line, Δ and σ."""
    parts: Any = F.components if isinstance(F, Mixture) else []
    if [type(part) for part in parts] != [Normal] * 2 or not F._is_spherical:
        raise ValueError("F must be the optimal model: a Mixture of two Normals, each with a scale")
    means, sigma = means_and_scale(F)
    gap = jnp.ravel(means[1] - means[0])
    return gap / jnp.linalg.norm(gap), jnp.linalg.norm(gap) / sigma, sigma
