"""The likeliest covariances that meet a restriction, given each cluster's mass and scatter."""

from abc import abstractmethod
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.matrices import Factors, cholesky, eigh, flatness, least_variance


def clipped(values: Float[Array, "k p"], masses: Float[Array, " k"], c: ArrayLike) -> Array:
    """Each d as d* in [m, c m], for the m that minimises Σ mass · (log d* + d/d*).

    The slope in m has the sign of Σ mass · [(m − d)₊ − (d/c − m)₊], which rises, and is linear
    between the points d and d/c. So its root is exact.

    >>> clipped(jnp.array([[1.0, 16.0]]), jnp.ones(1), 4.0)
    Array([[ 2.5, 10. ]], dtype=float32)
    """
    d, weights = values.ravel(), jnp.repeat(masses, values.shape[1])
    knots = materialized(jnp.concatenate([d, d / c]))
    d, lowered = jnp.split(knots, 2)
    gaps = jnp.maximum(knots[:, None] - d[None], 0) - jnp.maximum(lowered[None] - knots[:, None], 0)
    last = jnp.where((gaps * weights[None]).sum(axis=1) <= 0, knots, 0).max()
    shares = jnp.tile(weights, 2) * jnp.concatenate([d <= last, lowered > last])
    m = jnp.where(shares.any(), (shares * knots).sum() / shares.sum(), last)
    m = materialized(jnp.maximum(m, least_variance(values.dtype)))
    return jnp.clip(values, m, c * m)


def _ratio(logs: Float[Array, "k p"], masses: Float[Array, " k"]) -> Float[Array, ""]:
    """Of the largest to the least, among the clusters that have mass."""
    counted = (masses > 0)[:, None]
    return jnp.exp(jnp.where(counted, logs, -np.inf).max() - jnp.where(counted, logs, np.inf).min())


class Restriction(eqx.Module):
    """None at all."""

    @property
    def is_affine(self) -> bool:
        """Whether the fit follows any change in the units of the columns."""
        return True

    @property
    def shape_bound(self) -> Any:
        """On the ratio of one cluster's eigenvalues."""
        return np.inf

    def factors(
        self, scatters: Float[Array, "k p p"], masses: Array, guess: tuple
    ) -> tuple[Factors, Array]:
        """Those of the covariances; and the variances as they would be without the restriction.

        `guess` is for `eigh`.
        """
        factors = cholesky(scatters)
        return factors, factors.variances

    def ratio(self, free: Float[Array, "k p"], masses: Float[Array, " k"]) -> Array | None:
        """The least factor that those variances meet."""
        return None


class _Spectral(Restriction):
    """It keeps each scatter's eigenvectors."""

    factor: Float[ArrayLike, ""]

    @abstractmethod
    def variances(self, free: Float[Array, "k p"], masses: Array) -> Float[Array, "k p"]: ...

    def factors(self, scatters: Array, masses: Array, guess: tuple) -> tuple[Factors, Array]:
        values, vectors = eigh(scatters, *guess)
        free = materialized(jnp.maximum(values, 0))
        variances = materialized(self.variances(free, masses))
        scales = jnp.sqrt(variances)[..., None]
        return Factors((vectors * scales).mT, vectors / scales, variances), free


class Eigenvalues(_Spectral):
    """No eigenvalue of any cluster is more than `factor` times another."""

    @property
    def is_affine(self) -> bool:
        return False

    @property
    def shape_bound(self) -> Any:
        return self.factor

    def variances(self, free: Array, masses: Array) -> Array:
        return clipped(free, masses, self.factor)

    def ratio(self, free: Array, masses: Array) -> Array:
        return _ratio(jnp.log(free), masses)


class Determinants(_Spectral):
    """No determinant is more than `factor` times another."""

    shape_factor: Float[ArrayLike, ""] | None

    @property
    def is_affine(self) -> bool:
        return self.shape_factor is None

    @property
    def shape_bound(self) -> Any:
        return np.inf if self.is_affine else self.shape_factor

    def variances(self, free: Array, masses: Array) -> Array:
        c = 1 / flatness(free.dtype) if self.shape_factor is None else self.shape_factor
        shapes = jax.vmap(lambda own: clipped(own[None], jnp.ones(1, own.dtype), c)[0])(free)
        shapes = materialized(shapes / jnp.exp(jnp.log(shapes).mean(axis=1, keepdims=True)))
        volumes = (free / shapes).mean(axis=1, keepdims=True)
        return shapes * clipped(volumes, masses, self.factor ** (1 / free.shape[1]))

    def ratio(self, free: Array, masses: Array) -> Array:
        return _ratio(jnp.log(free).sum(axis=1, keepdims=True), masses)
