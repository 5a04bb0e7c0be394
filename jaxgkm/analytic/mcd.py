"""The influence of the MCD's centre at a normal."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
lazy from scipy.special import chdtr, chdtri

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import precise, prepared
from jaxgkm.distributions import Normal
from jaxgkm.methods import MCD


@precise
def mcd_center_influence(
    method: MCD, F: Normal, x: Float[ArrayLike, "..."]
) -> Float[Array, "*m 1 p"]:
    """With d the Mahalanobis distance, q the `keep` quantile of χ²_p and G the cdf of χ²_{p+2},
    the raw centre has IF(x) = (x − μ) 1{d² ≤ q} / G(q).

    With r the 0.975 quantile, the reweighted one has (x − μ) 1{d² ≤ r} / 0.975 plus
    1 − G(r) / 0.975 times the raw one's.
    """
    if not isinstance(method, MCD) or method.h or not isinstance(F, Normal):
        raise ValueError("this formula needs an MCD that is given by keep, and a Normal")
    p, F = F.dimension, prepared(F)
    x = checks.as_locations("x", x, p)
    gaps = jnp.reshape(x, (-1, p)) - jnp.reshape(F.loc, (1, p))
    pulls = gaps / F.scale**2 if F.cov is None else jnp.linalg.solve(F.cov, gaps.T).T
    squares = (gaps * pulls).sum(axis=1, keepdims=True)
    q, r = chdtri(p, 1 - np.asarray(method.keep, float)), chdtri(p, 0.025)
    factor = (squares <= q) / chdtr(p + 2, q)
    if method.reweight:
        factor = (squares <= r) / 0.975 + (1 - chdtr(p + 2, r) / 0.975) * factor
    return (factor * gaps).reshape(*x.shape[: x.ndim - (p > 1)], 1, p)
