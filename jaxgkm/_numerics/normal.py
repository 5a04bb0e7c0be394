"""The normal quantile, in a form that is fast in float32 and exact in the far tails."""

from functools import cache
from statistics import NormalDist
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float
from numpy.polynomial import chebyshev

from jaxgkm._numerics.fusion import materialized

# The least tail probability that 32 random bits resolve: 6.3 standard deviations.
LEAST_TAIL = 2.0**-32
# With p the two-sided tail, z / (1 − p) is nearly a polynomial in y = √(4 − log(p (2 − p))).
_Y_RANGE = np.sqrt([4, 4 - np.log(2 * LEAST_TAIL)])
_Y_MIDDLE, _Y_RADIUS = float(_Y_RANGE.mean()), float(np.ptp(_Y_RANGE) / 2)


@cache
def _coefficients() -> list[float]:
    def ratio(t: Any) -> Any:
        log_product = 4 - (_Y_MIDDLE + _Y_RADIUS * t) ** 2
        middle = np.sqrt(-np.expm1(log_product))
        tail = np.exp(log_product) / (1 + middle)
        return -np.vectorize(NormalDist().inv_cdf)(tail / 2) / middle

    return chebyshev.cheb2poly(chebyshev.chebinterpolate(ratio, 16))[::-1].tolist()


def _horner(coefficients: list[float], t: Array) -> Array:
    value = jnp.zeros_like(t)
    for coefficient in coefficients:
        value = value * t + coefficient
    return value


def normal_deviate(tail: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """The z with P(|Z| > |z|) = |tail|, and the sign of `tail`.

    In float32 it is one polynomial, right to 2e-6 and twice as fast as `lax.erf_inv`.
    """
    p = jnp.abs(tail)
    if tail.dtype != np.float32:
        return jnp.copysign(ndtri(p / 2), tail)
    t = (jnp.sqrt(4 - jnp.log(p * (2 - p))) - _Y_MIDDLE) * (1 / _Y_RADIUS)
    # The even and the odd powers are two chains, which run side by side.
    even, odd = (_horner(_coefficients()[i::2], t**2) for i in (0, 1))
    ratio = even + odd * t
    return materialized(jnp.copysign(ratio * (1 - p), tail))
