"""Rules that give each label a cost, which is linear or quadratic."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgkm._numerics import checks
from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.matrices import inner, whitened_squares, whitening_of
from jaxgkm._numerics.parabolas import Parabolas
from jaxgkm._numerics.precision import (
    working_dtype,
)
from jaxgkm._numerics.sorting import first_least
from jaxgkm._numerics.status import nan_where
from jaxgkm.distributions import Cells
from jaxgkm.distributions.families import as_positive_definite
from jaxgkm.distributions.measure import Measure
from jaxgkm.rules.base import Rule, has_nan
from jaxgkm.rules.boundaries import Linear
from jaxgkm.rules.nearest import NearestCenter


class Scoring(Rule):
    """Gives x the label of least cost, the first if several tie. Costs are at most quadratic."""

    @property
    @abstractmethod
    def k(self) -> int: ...

    @abstractmethod
    def _costs(self, x: Float[Array, "m p"]) -> Float[Array, "k m"]:
        """−2 log of the posteriors, but for a term that is the same for every label."""

    @abstractmethod
    def _along(self, origin: Float[Array, " p"], steps: Float[Array, "m p"]) -> Parabolas:
        """The costs at origin + t · step."""

    @abstractmethod
    def _quadrics(self, origin: Float[Array, " p"]) -> Float[Array, "k p+1 p+1"]:
        """The costs as y′Cy, with y = (1, x − origin)."""

    @property
    @abstractmethod
    def _frame(self) -> tuple[Float[Array, " 1"], Float[Array, " 1"]]:
        """On the line, a typical place and length."""

    def _labels(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        return first_least(jax.lax.stop_gradient(self._costs(x)))

    def _predicted(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        return self._labels(x)

    def _posteriors(self, x: Float[Array, "m p"]) -> Float[Array, "m k"]:
        return jax.nn.softmax(-self._costs(x) / 2, axis=0).T

    def _intervals(self) -> tuple[Float[Array, " c"], Int[Array, " c+1"]]:
        origin, step = jax.lax.stop_gradient(self._frame)
        cutoffs, labels = self._along(origin, step[None]).lowest()
        return nan_where(has_nan(self), origin + step * cutoffs[:, 0]), labels[:, 0]


class Discriminant(Scoring):
    """Gives x to the group g with the largest `coefficients[g]`·x + `intercepts[g]`."""

    coefficients: Float[Array, "k p"]
    intercepts: Float[Array, " k"]

    def __init__(self, coefficients: Any, intercepts: Any) -> None:
        coefficients = checks.finite("coefficients", checks.as_points("coefficients", coefficients))
        self.coefficients = coefficients.reshape(len(coefficients), -1)
        self.intercepts = checks.finite("intercepts", checks.as_real("intercepts", intercepts))
        if self.intercepts.shape != (self.k,):
            raise ValueError(f"intercepts must have shape ({self.k},), not {self.intercepts.shape}")

    @property
    def dimension(self) -> int:
        return self.coefficients.shape[-1]

    @property
    def k(self) -> int:
        return len(self.coefficients)

    @property
    def names_groups(self) -> bool:
        return True

    def _costs(self, x: Float[Array, "m p"]) -> Float[Array, "k m"]:
        return materialized(-2 * (inner(self.coefficients, x) + self.intercepts[:, None]))

    def _along(self, origin: Array, steps: Array) -> Parabolas:
        slopes = -2 * inner(self.coefficients, steps)
        return Parabolas(0 * slopes, slopes, 0 * slopes + self._costs(origin[None]))

    def _quadrics(self, origin: Array) -> Array:
        first = jnp.column_stack([self._costs(origin[None]) / 2, -self.coefficients])
        half = jnp.pad(first[:, None], [(0, 0), (0, self.dimension), (0, 0)])
        return half + half.mT

    @property
    def _frame(self) -> tuple[Array, Array]:
        steepest = jnp.abs(self.coefficients).max(axis=0)
        return jnp.zeros(1), 1 / jnp.where(steepest > 0, steepest, 1)

    def _cells(self, near: Measure) -> Cells:
        """For two groups."""
        normal, offset = (a[1] - a[0] for a in (self.coefficients, self.intercepts))
        return Linear._unchecked(normal, offset)._cells(near)


class Quadratic(Scoring):
    """Cluster j is where `weights[j]` times the density of N(`centers[j]`, `covariances[j]`) is
    largest. By default the weights are equal.

    >>> Quadratic([0.0, 0.0], [1.0, 4.0]).predict([-2.0, 0.0, 2.0])
    array([1, 0, 1], dtype=int32)
    """

    centers: Float[Array, "k p"]
    covariances: Float[Array, "k p p"]
    weights: Float[Array, " k"]

    def __init__(self, centers: Any, covariances: Any, weights: Any = None) -> None:
        self.centers = NearestCenter(centers).centers
        (k, p), covariances = self.centers.shape, checks.as_real("covariances", covariances)
        if covariances.shape != (k, p, p) and (p, covariances.shape) != (1, (k,)):
            raise ValueError(f"covariances must have shape {k, p, p}, not {covariances.shape}")
        for j, covariance in enumerate(covariances):
            as_positive_definite(f"covariances[{j}]", covariance)
        self.covariances = covariances.reshape(k, p, p)
        weights = np.ones(k, self.centers.dtype) if weights is None else weights
        self.weights = checks.as_weights(weights, k, "clusters")
        checks.require("the largest weight", self.weights.max(), lambda w: w > 0, "positive")

    @property
    def dimension(self) -> int:
        return self.centers.shape[-1]

    @property
    def k(self) -> int:
        return len(self.centers)

    def _whitened(self) -> tuple[Float[Array, "k p p"], Float[Array, " k"]]:
        """Each cluster's whitening, and −2 log w_j φ_j at its centre."""
        whitening, log_dets = whitening_of(jnp.asarray(self.covariances))
        constant = self.dimension * np.log(2 * np.pi).item()
        return whitening, constant + log_dets - 2 * jnp.log(self.weights)

    def _squares(self, x: Float[Array, "m p"]) -> tuple[Float[Array, "k m"], Float[Array, " k"]]:
        """The squared Mahalanobis distances, and the cost at each centre."""
        (whitening, offsets), columns = self._whitened(), materialized(x.T.astype(working_dtype()))
        squares = jax.lax.map(
            lambda own: whitened_squares(columns, own[0], own[1], lower=True),
            (self.centers, whitening),
        )
        known = ~jnp.isnan(columns).any(axis=0, keepdims=True) & ~has_nan(self)
        # A remote row overflows, even to NaN.
        return materialized(jnp.where(known & jnp.isnan(squares), np.inf, squares)), offsets

    def _costs(self, x: Float[Array, "m p"]) -> Float[Array, "k m"]:
        return costs_from(*self._squares(x))

    def _along(self, origin: Array, steps: Array) -> Parabolas:
        whitening, offsets = self._whitened()
        start, moves = (
            inner(whitening, (origin[None] - self.centers)[:, None]),
            inner(whitening, steps[None]),
        )
        a, b = (moves**2).sum(axis=1), 2 * (start * moves).sum(axis=1)
        return Parabolas(a, b, jnp.broadcast_to((start**2).sum(axis=1) + offsets[:, None], a.shape))

    def _quadrics(self, origin: Array) -> Array:
        whitening, offsets = self._whitened()
        start = inner(whitening, (origin[None] - self.centers)[:, None])
        rows = jnp.concatenate([start, whitening], axis=2).mT
        # A cluster of no weight must still have finite costs.
        offsets = jnp.where(offsets == np.inf, np.finfo(offsets.dtype).max ** 0.1, offsets)
        return inner(rows, rows).at[:, 0, 0].add(offsets)

    @property
    def _frame(self) -> tuple[Array, Array]:
        j = jnp.argmax(self.weights)
        return jnp.asarray(self.centers)[j], jnp.sqrt(self.covariances)[j, 0]


def costs_from(squares: Float[Array, "k m"], offsets: Float[Array, " k"]) -> Float[Array, "k m"]:
    """−2 log w_j φ_j, which is finite unless the weight is 0."""
    return jnp.minimum(squares, np.finfo(squares.dtype).max / 2) + offsets[:, None]
