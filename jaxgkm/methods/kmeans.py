"""Generalized k-means: the centres that minimise the mean penalty."""

import math
from collections.abc import Callable
from fractions import Fraction

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import concrete
from jaxgkm.distributions import Cells, Distribution, Sample
from jaxgkm.methods.base import Fit
from jaxgkm.methods.batch import Batch
from jaxgkm.methods.criterion import Theta
from jaxgkm.methods.estimator import MEstimator
from jaxgkm.methods.exact import fit_exactly, has_exact_solver
from jaxgkm.penalties import Custom, Penalty, Squared

_SQUARED = Squared()


class GeneralizedKMeans(MEstimator):
    """The k centres that minimise E Ω(min_j |X − t_j|), the paper's (1).

    Args:
        k: The number of clusters.
        penalty: Ω, from `jaxgkm.penalties` or any non-decreasing JAX function of r.
        alpha: The share of the mass to trim. The mean is then over the rest.
        n_trimmed: For data, the number of rows to trim instead.
        n_starts, max_iter, tol: As for `MEstimator`.
    """

    penalty: Penalty
    n_trimmed: int | None = eqx.field(static=True)

    def __init__(
        self,
        k: int,
        penalty: Penalty | Callable[[Array], Array] = _SQUARED,
        alpha: Float[ArrayLike, ""] = 0.0,
        n_trimmed: int | None = None,
        n_starts: int = 16,
        max_iter: int = 200,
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

    def _for(self, F: Distribution) -> MEstimator:
        """With α as the share of whole rows, on a sample without weights."""
        alpha = concrete(self.alpha)
        if not isinstance(F, Sample) or F.weights is not None or alpha is None:
            if self.n_trimmed:
                raise ValueError(
                    "n_trimmed counts the rows of a sample without weights; give alpha"
                )
            return self
        n = len(F.x)
        # α is the decimal that was typed, so 0.07 of 500 rows is 35.
        count = self.n_trimmed or math.floor(Fraction(str(alpha)) * n)
        if count >= n:
            raise ValueError(f"n_trimmed must be less than the {n} rows, but is {count}")
        return GeneralizedKMeans(self.k, self.penalty, count / n)

    def _require_fits_data(self) -> None:
        if self.trims or self.n_trimmed:
            raise NotImplementedError("trimming (alpha, n_trimmed) is not supported on data")
        if self.k != 2:
            raise NotImplementedError(f"k is {self.k}, and only k = 2 can be fitted to data")
        if not has_exact_solver(self.penalty):
            raise NotImplementedError(
                "data can only be fitted with penalties.Squared() or penalties.Absolute();"
                " other penalties need a distribution with a density"
            )

    def _fit_batch(self, batch: Batch) -> Fit:
        self._require_fits_data()
        return fit_exactly(self.penalty, batch)
