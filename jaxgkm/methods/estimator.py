"""Methods that are defined by a loss or an estimating equation, and by its boundaries."""

from abc import abstractmethod
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import concrete
from jaxgkm.distributions import Cells, Distribution, Sample
from jaxgkm.methods.base import Fit
from jaxgkm.methods.criterion import Criterion, Theta
from jaxgkm.methods.equations import Optimum
from jaxgkm.methods.optimum import find_optimum, optimum_of, population_objective
from jaxgkm.methods.options import as_alpha, as_limits
from jaxgkm.methods.population import Solvable
from jaxgkm.penalties import Penalty


class MEstimator(Solvable):
    """The parameters θ that minimise E loss(θ, X), or solve E score(θ, X) = 0.

    A subclass defines `boundaries`, and `loss`, `score` or both; it then works with `fit`,
    `influence` and `check_influence` on distributions. θ is a dict with "centers", of shape (k, p),
    and whatever `initial` adds. A point x has shape (p,), on the line too.

    Args:
        k: The number of centres.
        alpha: The share of the mass to trim: that farthest from its centre. The loss must then be
            one increasing function of that distance.
        n_starts: The most starts that the search refines; by default 16.
        max_iter: The most Newton steps from each start; by default 200.
        tol: The step, in scales of the narrowest component, at which a start has converged.
            The default is 4e-10 in float64.
    """

    k: int = eqx.field(static=True)
    alpha: Float[ArrayLike, ""]
    trims: bool = eqx.field(static=True, repr=False)
    n_starts: int | None = eqx.field(static=True)
    max_iter: int | None = eqx.field(static=True)
    tol: Float[ArrayLike, ""] | None

    def __init__(
        self,
        k: int,
        *,
        alpha: Float[ArrayLike, ""] = 0.0,
        n_starts: int | None = None,
        max_iter: int | None = None,
        tol: Float[ArrayLike, ""] | None = None,
    ) -> None:
        self.k, self.alpha = checks.as_count("k", k, 1), as_alpha(alpha)
        self.trims = bool(concrete(self.alpha) != 0)
        self.n_starts, self.max_iter, self.tol = as_limits(n_starts, max_iter, tol)

    @abstractmethod
    def boundaries(self, theta: Theta) -> Cells:
        """Where the loss or the score jumps or kinks in x."""

    def loss(self, theta: Theta, x: Float[Array, " p"]) -> Float[Array, ""]:
        """What x costs. It must be continuous in x."""
        raise NotImplementedError(f"{type(self).__name__} defines no loss")

    def score(self, theta: Theta, x: Float[Array, " p"]) -> Theta:
        """How x pulls each parameter, in the form of θ; by default minus the loss's gradient."""
        return jax.tree.map(jnp.negative, jax.grad(self.loss)(theta, x))

    def initial(self, centers: Float[Array, "k p"], scale: Float[Array, ""]) -> Theta:
        """A start, from trial centres and the typical distance to the nearest of them."""
        return {"centers": centers}

    @property
    def has_loss(self) -> bool:
        return type(self).loss is not MEstimator.loss

    @property
    def _refined(self) -> int:
        return self.n_starts or 16

    @property
    def _newton_steps(self) -> int:
        return 200 if self.max_iter is None else self.max_iter

    @property
    def _penalty(self) -> Penalty | None:
        """Ω, if the loss is Ω(distance to the nearest centre), which opens faster layouts."""
        return None

    def _scramble(self, F: Distribution) -> ArrayLike | None:
        return F._scramble(reducible=self._penalty is not None and self.k <= 2)

    def _equations(self, F: Distribution, frame: Any, scramble: Any) -> Criterion:
        return Criterion(self, F, scramble)

    def _optimum(self, F: Distribution, key: PRNGKeyArray, init: Any, scramble: Any) -> Optimum:
        return find_optimum(self, F, key, init, scramble)

    def _optimum_of(self, F: Sample, fit: Fit) -> Optimum:
        return optimum_of(Criterion(self, F, None), fit)

    def _for(self, F: Distribution) -> "MEstimator":
        return self

    def _objective(self, centers: Float[Array, "k p"], F: Distribution) -> Float[Array, ""]:
        if not self.has_loss or set(self.initial(centers, jnp.ones(()))) != {"centers"}:
            return super()._objective(centers, F)
        return population_objective(self._for(F), centers, F)
