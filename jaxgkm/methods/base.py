"""What a method must provide, and what fitting one returns."""

from abc import abstractmethod
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxgkm._numerics.precision import precise
from jaxgkm._numerics.printing import Printable
from jaxgkm._numerics.status import Status
from jaxgkm.distributions import Distribution
from jaxgkm.methods.batch import Batch
from jaxgkm.rules import NearestCenter

# A fit's centres need no checks, which would be slow under tracing and would refuse a failed fit.
_RULE = jax.tree.structure(NearestCenter([0.0]))


class Fit(Printable):
    """A fitted method. From `fit_batch`, every field has a leading axis of replicates.

    Attributes:
        centers: Sorted by first coordinate, unless `init` gave an order. NaN if the fit failed.
        objective: The mean penalty at these centres, over the mass that is kept. None for a method
            that has only an estimating equation.
        labels: Each row's nearest centre for a sample, or −1 if the fit failed; otherwise None.
        status: A `Status` code, 0 for success.
        radius: The distance beyond which points are trimmed; None without trimming.
        parameters: Those of a user's method other than its centres.
        error: A bound on the error of each coordinate of the centres if quasi-Monte Carlo was used,
            and otherwise None.
    """

    centers: Float[Array, "*replicates k p"]
    objective: Float[Array, "*replicates"]
    labels: Int[Array, "*replicates n"] | None
    status: Int[Array, "*replicates"]
    radius: Float[Array, "*replicates"] | None = None
    parameters: dict[str, PyTree] | None = None
    error: Float[Array, "k p"] | None = None

    @property
    def converged(self) -> Bool[Array, "*replicates"]:
        """Whether the centres are an optimum, unique or not."""
        return (self.status != int(Status.NOT_CONVERGED)) & (self.status < int(Status.NOT_FINITE))

    @property
    def rule(self) -> NearestCenter:
        """The nearest-centre rule."""
        return jax.tree.unflatten(_RULE, [self.centers])

    @property
    def is_batch(self) -> bool:
        return self.centers.ndim > 2

    @precise
    def predict(self, x: Float[ArrayLike, "m *p"]) -> Int[Array, "*replicates m"]:
        """The nearest centre to each point."""
        if self.is_batch:
            return jax.vmap(lambda fit: fit.predict(x))(self)
        return self.rule.predict(x)


class Method(eqx.Module):
    """A statistical functional that `fit` can apply to a distribution or to data."""

    k: eqx.AbstractVar[int]

    @abstractmethod
    def _objective(self, centers: Float[Array, "k p"], F: Distribution) -> Float[Array, ""]: ...

    @abstractmethod
    def _fit_distribution(
        self, F: Distribution, key: PRNGKeyArray | None, init: Float[Array, "k p"] | None
    ) -> Fit: ...

    def _require_fits_data(self) -> None:
        """Raise, with the reason, if the method cannot be fitted to data."""
        raise _only_distributions(self)

    def _fit_batch(self, batch: Batch) -> Fit:
        """Fit each sample in the batch. It is called from compiled code."""
        raise _only_distributions(self)


def _only_distributions(method: Method) -> NotImplementedError:
    return NotImplementedError(f"{type(method).__name__} can only be fitted to a distribution")


def require_method(name: str, method: Any) -> None:
    if not isinstance(method, Method):
        raise ValueError(f"{name} must be a method such as GeneralizedKMeans(2), not {method!r}")
