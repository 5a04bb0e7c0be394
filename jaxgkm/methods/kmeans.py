"""Generalized k-means: the centres that minimise the mean penalty."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import concrete, prepared, transforming
from jaxgkm._numerics.status import report
from jaxgkm.distributions import Cells, Distribution, Sample
from jaxgkm.methods.criterion import Theta
from jaxgkm.methods.estimator import MEstimator
from jaxgkm.methods.options import most_steps, trimmed_share, trimming
from jaxgkm.methods.sample_fit import fit_at
from jaxgkm.methods.solver import KMeansSolver, default_effort
from jaxgkm.penalties import Custom, Penalty, Squared

_SQUARED = Squared()


class GeneralizedKMeans(MEstimator):
    """The k centres that minimise E Ω(min_j |X − t_j|), the paper's (1).

    Args:
        k: The number of clusters.
        penalty: Ω, from `jaxgkm.penalties` or any non-decreasing JAX function of r.
        alpha: The share of the mass to trim. The mean is then over the rest.
        n_trimmed: For data, the number of rows to trim instead, or with weights their weight.
        n_starts: On data, the search's random starts, which also set the rest of its effort. By
            default there are 16 for each centre: more for a tiny problem, fewer for a large one.
        max_iter: On data, the most steps of a run; by default 1,000.
        tol: On data, the step, in spreads of its cluster, below which a run stops once its labels
            repeat; by default 4e-10 in float64 and 7e-5 in float32.

    On a distribution, the last three are as for `MEstimator`.
    """

    penalty: Penalty
    n_trimmed: int | None = eqx.field(static=True)

    def __init__(
        self,
        k: int,
        penalty: Penalty | Callable[[Array], Array] = _SQUARED,
        alpha: Float[ArrayLike, ""] = 0.0,
        n_trimmed: int | None = None,
        n_starts: int | None = None,
        max_iter: int | None = None,
        tol: Float[ArrayLike, ""] | None = None,
    ) -> None:
        super().__init__(k, alpha=alpha, n_starts=n_starts, max_iter=max_iter, tol=tol)
        self.n_trimmed = None if n_trimmed is None else checks.as_count("n_trimmed", n_trimmed, 0)
        if self.trims and n_trimmed is not None:
            raise ValueError(f"give alpha ({alpha}) or n_trimmed ({n_trimmed}), not both")
        self.penalty = penalty if isinstance(penalty, Penalty) else Custom(penalty)

    def boundaries(self, theta: Theta) -> Cells:
        smooth = self.penalty.piecewise_polynomial
        return Cells(theta["centers"], rings=self.penalty.kinks, smooth=smooth)

    def loss(self, theta: Theta, x: Float[Array, " p"]) -> Float[Array, ""]:
        return self.penalty.vector_loss(Cells(theta["centers"]).residual(x))

    def score(self, theta: Theta, x: Float[Array, " p"]) -> Theta:
        """ω(x − t_j) for the nearest centre, and 0 for the others."""
        cells = Cells(theta["centers"])
        pull = self.penalty.vector_score(cells.residual(x))
        return {
            "centers": jnp.where((jnp.arange(self.k) == cells.index(x))[:, None], pull[None], 0.0)
        }

    @property
    def _penalty(self) -> Penalty:
        return self.penalty

    def _objective(self, centers: Float[Array, "k p"], F: Distribution) -> Float[Array, ""]:
        if not isinstance(F, Sample) or transforming():
            return super()._objective(centers, F)
        # With no derivatives to take, a fit's own pass over the rows needs far less memory.
        solver = self._solver(len(F.x), F.dimension, F.weights, fewest=1)
        found = fit_at(solver, F.x, F.weights, np.asarray(centers, float))
        report(found.status, "compute the objective")
        return found.objective

    def _for(self, F: Distribution) -> MEstimator:
        """On a sample, with α as the share that is really trimmed."""
        if not isinstance(F, Sample):
            if self.n_trimmed:
                raise ValueError("n_trimmed counts the rows of a sample; give alpha")
            return self
        if not (self.trims or self.n_trimmed):
            return self
        n = len(F.x)
        alpha = trimmed_share(self.alpha, self.n_trimmed, n, F.weights)
        if F.weights is None and (self.n_trimmed or 0) >= n:
            raise ValueError(f"n_trimmed must be less than the {n} rows, but is {self.n_trimmed}")
        return GeneralizedKMeans(self.k, self.penalty, alpha)

    def _counting(self, n: int, p: int) -> "GeneralizedKMeans":
        count = int(trimming(self.alpha, self.n_trimmed, n, None)[1])
        options = self.n_starts, self.max_iter, self.tol
        return GeneralizedKMeans(self.k, self.penalty, 0.0, count, *options)

    def _solver(
        self, n: int, p: int, weights: Any = None, n_groups: int = 1, fewest: int | None = None
    ) -> KMeansSolver:
        """`fewest` rows must be kept; by default k."""
        fewest = fewest or self.k
        alpha, count = trimming(self.alpha, self.n_trimmed, n, weights)
        known = concrete(count) if weights is None else None
        if n < fewest:
            raise ValueError(
                f"a sample of n = {n} rows has fewer distinct values than k = {self.k}"
            )
        if known is not None and n - known < fewest:
            raise ValueError(
                f"trimming {int(known)} of {n} rows leaves fewer than k = {self.k};"
                f" lower {'n_trimmed' if self.n_trimmed else 'alpha'}"
            )
        trims = self.trims or bool(self.n_trimmed)
        effort = default_effort(n, p, self.k, self.n_starts)
        checks.require_memory(
            f"a search with k = {self.k:,} and {effort.starts:,} starts",
            32 * self.k * (effort.runs + self.k * effort.kept),
            "lower k or n_starts",
        )
        steps = most_steps(self.max_iter)
        return prepared(
            KMeansSolver(self.k, self.penalty, alpha, count, trims, effort, steps, self.tol)
        )
