"""Closed forms under the paper's optimal model (N): N(μ₁, σ²) and N(μ₂, σ²) in equal parts."""

from typing import Any

import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, ArrayLike, Float

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import precise, prepared
from jaxgkm.analytic.errors import own_group
from jaxgkm.distributions import Distribution, Mixture, Normal


@precise
def optimal_cutoff(F: Distribution) -> Float[Array, ""]:
    """Proposition 1: a method that is optimal under (N) cuts at (μ₁ + μ₂)/2."""
    means, _ = _parameters(F)
    return means.mean()


@precise
def optimal_training_error_influence(
    F: Distribution, x: Float[ArrayLike, "*m"], group: int
) -> Float[Array, "*m"]:
    """Proposition 3: under (N), IF(ER) = 1{x is misclassified} − Φ(−Δ/2σ) for any such method."""
    means, sigma = _parameters(F)
    in_left_group = means[own_group(F, group)] < means.mean()
    wrong = (prepared(checks.as_locations("x", x)) <= means.mean()) != in_left_group
    return wrong - ndtr(-jnp.abs(means[1] - means[0]) / (2 * sigma))


def _parameters(F: Any) -> tuple[Float[Array, " 2"], Float[Array, ""]]:
    kinds = [type(component) for component in F.components] if isinstance(F, Mixture) else []
    if kinds != [Normal, Normal]:
        raise ValueError("F must be the optimal model: a Mixture of two Normal components")
    F._require_line("this formula")
    return means_and_scale(F)


def means_and_scale(F: Any) -> tuple[Float[Array, "2 *p"], Float[Array, ""]]:
    """Of a mixture of two spherical normals, which must have equal weights and scales."""
    F = prepared(F)
    first, second = F.components
    half = checks.require("F's first weight", F.weights[0], lambda w: abs(w - 0.5) < 1e-9, "1/2")
    ratio = first.scale / second.scale
    one = checks.require("the ratio of F's scales", ratio, lambda r: abs(r - 1) < 1e-9, "1")
    # Under tracing, a failed requirement is NaN.
    return jnp.stack([first.loc, second.loc]) + 0 * half * one, first.scale
