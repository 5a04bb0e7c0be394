"""Student's t distribution, in the variable s = asinh T.

`jax.scipy.special.betainc` would give its tail, but is some fifty times slower, loses digits near
0, and has no derivative in the degrees of freedom.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

_LAGUERRE_NODES, _LAGUERRE_WEIGHTS = (a.tolist() for a in np.polynomial.laguerre.laggauss(24))


def _log_beta(df: Any) -> Array:
    """log B(df/2, 1/2)."""
    a = df / 2
    # For large a the difference of log-gammas cancels, and Stirling's series does not.
    inverse = 1 / jnp.maximum(a, 30.0)
    series = inverse / 8 - inverse**3 / 192 + inverse**5 / 640 - 17 * inverse**7 / 14336
    ratio = jnp.where(a > 30, series - jnp.log(a) / 2, gammaln(a) - gammaln(a + 0.5))
    return ratio + np.log(np.pi).item() / 2


def log_density(s: Float[Array, "*batch"], df: Any) -> Float[Array, "*batch"]:
    squared = jnp.sinh(s) ** 2
    shape = jnp.log1p(squared) - (df + 1) * jnp.log1p(squared / df) - jnp.log(df)
    return shape / 2 - _log_beta(df)


def _series(ratios: Float[Array, " terms"], z: Array) -> Array:
    """1 + r₀z + r₀r₁z² + …"""
    return jnp.polyval(jnp.append(1.0, jnp.cumprod(ratios))[::-1], z, unroll=20)


def _tail(s: Array, df: Any) -> Array:
    """Half the incomplete beta function I_x(a, 1/2), with a = df/2 and x = df/(df + T²)."""
    a, ratio = df / 2, jnp.minimum(jnp.sinh(s) / jnp.sqrt(df), np.finfo(s.dtype).max ** 0.49)
    x, depth = 1 / (1 + ratio**2), a * jnp.log1p(ratio**2)
    root_y, scale = ratio * jnp.sqrt(x), jnp.exp(-depth - _log_beta(df))
    far, central = x <= 0.5, (x > 0.5) & (depth < 4)

    # The hypergeometric series about either end; each is given only values where it converges.
    k = jnp.arange(79.0)
    outer = root_y * _series((a + 0.5 + k[:59]) / (a + 1 + k[:59]), jnp.where(far, x, 0.0)) / df
    z = jnp.where(central, root_y**2 * (a + 1), 0.0)
    inner = root_y * _series((a + 0.5 + k) / (1.5 + k) / (a + 1), z)
    # Between them the law is nearly normal, and the tail is ∫ e⁻ᵘ (1 − x e^(−u/a))^(−1/2) du.
    steps = -jnp.expm1(-jnp.array(_LAGUERRE_NODES) / a)
    terms = jax.lax.rsqrt(root_y[..., None] ** 2 + jnp.tensordot(x, steps, 0))
    between = jnp.tensordot(terms, jnp.array(_LAGUERRE_WEIGHTS), 1, precision="highest") / df
    return jnp.where(central, 0.5 - scale * inner, scale * jnp.where(far, outer, between))


@jax.custom_jvp
def tail(s: Float[Array, "*batch"], df: Any) -> Float[Array, "*batch"]:
    """P(asinh T > s), for s ≥ 0. Its slope is the density itself."""
    return jnp.where(jnp.isinf(jnp.sinh(s) ** 2), 0.0, _tail(s, df))


@partial(tail.defjvp, symbolic_zeros=True)
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (s, df), (s_dot, df_dot) = primals, tangents
    tangent = jnp.zeros_like(s)
    if not isinstance(s_dot, SymbolicZero):
        tangent -= jnp.exp(log_density(s, df)) * s_dot
    if not isinstance(df_dot, SymbolicZero):
        tangent += jax.jacfwd(_tail, argnums=1)(s, df) * df_dot
    return tail(s, df), tangent
