"""The likeliest covariances that meet a restriction, given each cluster's mass and scatter."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.matrices import (
    Factors,
    cholesky,
    eigh,
    flatness,
    least_variance,
    whitening_of,
)
from jaxgkm._numerics.modules import Module
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm.distributions.elliptical import dot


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


def _projector(matrices: Array, values: Array, chosen: Bool[Array, "k p"]) -> Array:
    """On to the chosen eigenvectors of matrices that are diagonal in value.

    It has three derivatives, even where eigenvalues tie and `eigh` has none.
    """
    apart = chosen[:, None] != chosen[..., None]
    rates = jnp.where(apart, 1 / jnp.where(apart, values[..., None] - values[:, None], 1), 0)
    projector = jax.vmap(jnp.diag)(chosen.astype(values.dtype))
    # Each round makes one more order right: of commuting with the matrix, and of P² = P.
    for _ in range(3):
        change = dot(matrices, projector) - dot(projector, matrices)
        projector -= rates * (change - lax.stop_gradient(change))
        square = dot(projector, projector)
        projector = 3 * square - 2 * dot(square, projector)
    return projector


def clipped_matrices(scatters: Float[Array, "k p p"], masses: Array, c: ArrayLike) -> Array:
    """With their eigenvalues `clipped`, in a form that can be differentiated."""
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(scatters))
    values, slack = jnp.maximum(values, 0), 1 + machine_epsilon() ** 0.7
    bounded = clipped(values, *lax.stop_gradient((masses, c)))
    # For c = 1 no eigenvalue is free, even one that is at the bound already.
    high = values > bounded * slack
    low = (values * slack < bounded) | ((c == 1) & ~high)
    turned = dot(dot(vectors.mT, scatters), vectors)
    below, above = (_projector(turned, values, chosen) for chosen in (low, high))
    count = dot(masses, (low | high).sum(axis=1).astype(masses.dtype))
    pull = dot(masses, (turned * (below + above / c)).sum(axis=(1, 2)))
    m = jnp.where(count > 0, pull / jnp.where(count > 0, count, 1), bounded.min())
    turned += m * (below + c * above) - dot(turned, below + above)
    result = dot(dot(vectors, turned), vectors.mT)
    return (result + result.mT) / 2


def _ratio(logs: Float[Array, "k p"], masses: Float[Array, " k"]) -> Float[Array, ""]:
    """Of the largest to the least, among the clusters that have mass."""
    counted = (masses > 0)[:, None]
    return jnp.exp(jnp.where(counted, logs, -np.inf).max() - jnp.where(counted, logs, np.inf).min())


class Restriction(Module):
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

    def covariances(self, scatters: Float[Array, "k p p"], masses: Array) -> Array:
        """The same as matrices. This is slower, but has derivatives."""
        return scatters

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

    def covariances(self, scatters: Array, masses: Array) -> Array:
        return clipped_matrices(scatters, masses, self.factor)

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

    def covariances(self, scatters: Array, masses: Array) -> Array:
        shapes, p, c = scatters, scatters.shape[1], self.shape_factor
        if c is not None:
            shapes = jax.vmap(lambda own: clipped_matrices(own[None], jnp.ones(1), c)[0])(scatters)
        whitening, log_dets = whitening_of(shapes)
        sizes = jnp.exp(log_dets / p)[:, None, None]
        volumes = sizes * (dot(whitening, scatters) * whitening).sum(axis=(1, 2), keepdims=True) / p
        return shapes / sizes * clipped_matrices(volumes, masses, self.factor ** (1 / p))

    def ratio(self, free: Array, masses: Array) -> Array:
        return _ratio(jnp.log(free).sum(axis=1, keepdims=True), masses)
