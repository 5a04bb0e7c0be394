"""What fitting normal densities returns, and how its rows are labelled."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.matrices import diagonal
from jaxgkm._numerics.precision import precise
from jaxgkm._numerics.sorting import first_least
from jaxgkm.methods.base import Fit
from jaxgkm.methods.distances import root
from jaxgkm.methods.gaussian.sheets import Units
from jaxgkm.rules import Quadratic
from jaxgkm.rules.scoring import costs_from


class GaussianFit(Fit):
    """A fit by `TClust` or `MCD`. Its distances are Mahalanobis distances, not squared.

    A fit to a distribution has None for what belongs to rows, and for a threshold without trimming.

    Attributes:
        weights: Each cluster's share of the mass that is kept.
        covariances: They meet the restriction.
        posteriors: w_j φ_j(x) over its sum, for every row, trimmed or not.
        mahalanobis: From each row to the cluster that it joins, or would join if it were kept.
        threshold: The log of w_j φ_j(x), or for a mixture of its sum, below which x is trimmed.
        radius: For each cluster, the distance at which its own w_j φ_j falls to that threshold.
        restricted: For `TClust`, whether the restriction is active.
        unrestricted_factor: For `TClust`, the ratio that `restr_factor` bounds, in the clusters'
            own scatters.
        raw: For a reweighted `MCD`, the fit before reweighting.
    """

    _: KW_ONLY
    weights: Float[Array, "*replicates k"]
    covariances: Float[Array, "*replicates k p p"]
    posteriors: Float[Array, "*replicates n k"]
    mahalanobis: Float[Array, "*replicates n"]
    threshold: Float[Array, "*replicates"]
    restricted: Bool[Array, "*replicates"] | None = None
    unrestricted_factor: Float[Array, "*replicates"] | None = None
    raw: "GaussianFit | None" = None
    mixture: bool = eqx.field(static=True, default=False)

    @property
    def rule(self) -> Quadratic:
        return Quadratic._unchecked(self.centers, self.covariances, self.weights)

    @precise
    def distances(self, x: Float[ArrayLike, "m *p"]) -> Float[Array, "*replicates m k"]:
        """From each point to each cluster."""
        return self._for_each_center(_distances, self.rule, x)

    @precise
    def predict_proba(self, x: Float[ArrayLike, "m *p"]) -> Float[Array, "*replicates m k"]:
        """The posteriors at each point."""
        return self._for_each_center(Quadratic._posteriors, self.rule, x)

    @precise
    def log_densities(self, x: Float[ArrayLike, "m *p"]) -> Float[Array, "*replicates m k"]:
        """log w_j φ_j(x), for each point and cluster."""
        return self._for_each_center(_log_densities, self.rule, x)

    @precise
    def is_trimmed(self, x: Float[ArrayLike, "m *p"]) -> Bool[Array, "*replicates m"]:
        """Whether each point is below `threshold`."""
        if self.is_batch:
            return jax.vmap(lambda fit: fit.is_trimmed(x))(self)
        logs = self.log_densities(x)
        if self.threshold is None:
            return jnp.zeros(logs.shape[:-1], bool)
        # The row that set the threshold must not fall below it by rounding.
        slack = np.finfo(self.centers.dtype).eps ** 0.6 * (1 + abs(self.threshold))
        return (jax.nn.logsumexp if self.mixture else jnp.max)(logs, -1) < self.threshold - slack

    def _shifted(self, by: Float[Array, " p"]) -> Self:
        return replace(super()._shifted(by), raw=self.raw and self.raw._shifted(by))

    def _with(self, **changes: Any) -> Self:
        return super()._with(**changes, raw=self.raw and self.raw._with(**changes))

    def _remarks(self) -> Iterator[str]:
        if self.labels is not None:
            yield f"Trimmed: {np.sum(self.labels < 0):,} of the rows"
        if self.restricted is not None:
            state, ratio = "active" if self.restricted else "not active", self.unrestricted_factor
            yield f"Restriction: {state}; the ratio would be {ratio:.4g} without it"


def _distances(rule: Quadratic, x: Float[Array, "m p"]) -> Float[Array, "m k"]:
    return root(rule._squares(x)[0]).T


def _log_densities(rule: Quadratic, x: Float[Array, "m p"]) -> Float[Array, "m k"]:
    return -rule._costs(x).T / 2


class Rows(NamedTuple):
    """What some normal densities make of each row."""

    labels: Int[Array, " n"]
    costs: Float[Array, " n"]  # −2 log of its density
    mahalanobis: Float[Array, " n"]
    posteriors: Float[Array, "n k"]
    offsets: Float[Array, " k"]  # the cost at each centre

    @staticmethod
    def of(rule: Quadratic, x: Float[Array, "n p"], mixture: bool) -> "Rows":
        squares, offsets = rule._squares(x)
        costs = materialized(costs_from(squares, offsets))
        labels, least = materialized((first_least(costs), costs.min(axis=0)))
        odds = materialized(jnp.exp((least[None] - costs) / 2))
        whole = materialized(odds.sum(axis=0))
        own = jnp.where(labels[None] == jnp.arange(rule.k)[:, None], squares, 0).sum(axis=0)
        least = least - 2 * jnp.log(whole) if mixture else least
        return Rows(labels, least, root(own), (odds / whole[None]).T, offsets)


def in_data_units(
    units: Units, means: Float[Array, "k p"], covariances: Float[Array, "k p p"], dtype: np.dtype
) -> tuple[Float[Array, "k p"], Float[Array, "k p p"], Bool[Array, ""]]:
    """And whether that type of float can hold them."""
    # A barrier stops XLA from multiplying the units together first.
    covariances = materialized(covariances / units.unit[None, None]) / units.unit[None, :, None]
    variances, info = diagonal(covariances), np.finfo(dtype)
    in_range = ((variances > info.tiny / info.eps**0.5) & (variances < info.max)).all()
    return means / units.unit[None], covariances, in_range
