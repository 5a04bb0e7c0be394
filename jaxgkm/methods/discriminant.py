"""What the rules that learn from groups share."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxgkm._numerics.precision import precise
from jaxgkm._numerics.status import Status, failed, first_status, nan_where
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.groups import has_stray_mass
from jaxgkm.methods.base import Fit, Method
from jaxgkm.methods.gaussian.sheets import Units
from jaxgkm.rules import Discriminant


class DiscriminantFit(Fit):
    """A fit by `FisherLDA` or `Logistic`. Its centres are the groups' own, in their order, and its
    labels are the groups that the rule gives the rows to.

    Attributes:
        weights: The priors.
        coefficients: With `intercepts`, the log of the odds of each group against group 0.
        posteriors: Of each group, for each row.
        covariances: For `FisherLDA`, the pooled one, once for each group.
    """

    _: KW_ONLY
    weights: Float[Array, "*replicates k"]
    coefficients: Float[Array, "*replicates k p"]
    intercepts: Float[Array, "*replicates k"]
    posteriors: Float[Array, "*replicates n k"]
    covariances: Float[Array, "*replicates k p p"] | None = None

    @property
    def rule(self) -> Discriminant:
        return Discriminant._unchecked(self.coefficients, self.intercepts)

    @precise
    def predict_proba(self, x: Float[ArrayLike, "m *p"]) -> Float[Array, "*replicates m k"]:
        """The posteriors at each point."""
        return self._for_each_center(Discriminant._posteriors, self.rule, x)

    def _shifted(self, by: Float[Array, " p"]) -> Self:
        intercepts = self.intercepts - (self.coefficients * by[None]).sum(axis=1)
        return replace(super()._shifted(by), intercepts=intercepts)

    def _remarks(self) -> Iterator[str]:
        if self.labels is not None:
            yield "Rows are counted in the group that the rule gives them to."


class Supervised(Method):
    """A method for a `Mixture`, or a `Sample` with groups."""

    supervised: ClassVar[bool] = True
    k: int = eqx.field(static=True, default=0, init=False, repr=False)

    def _require_groups(self, n_groups: int) -> None:
        if n_groups < 2:
            raise ValueError(
                f"{type(self).__name__} needs rows from two groups or more, counted from 0; give"
                " them as Sample(x, groups=...), or to fit_batch as groups="
            )

    def _require_model(self, F: Distribution) -> None:
        name = type(self).__name__
        if F.n_groups < 2:
            raise ValueError(f"{name} needs two groups or more, such as a Mixture's components")
        if has_stray_mass(F):
            raise ValueError(
                f"{name} learns from groups, but the contamination has none; pass `group=`"
            )


def memberships(groups: Int[Array, " n"], weights: Any, k: int) -> Float[Array, "k n"]:
    """Each row's weight in its own group."""
    members = groups[None] == jnp.arange(k, dtype=groups.dtype)[:, None]
    return jnp.where(members, 1.0 if weights is None else weights[None], 0)


def input_status(x: Array, weights: Any, groups: Array, k: int) -> Int[Array, ""]:
    masses = memberships(groups, weights, k)
    stray = (masses.sum(axis=0) == 0) & (True if weights is None else weights > 0)
    return first_status(
        (~jnp.isfinite(x).all() | ~jnp.isfinite(masses).all(), Status.NOT_FINITE),
        (stray.any() | (masses.sum(axis=1) == 0).any(), Status.BAD_GROUPS),
    )


def any_too_far(units: Units, columns: Float[Array, "p n"], weights: Any) -> Bool[Array, ""]:
    return (units.too_far(columns.T) & (True if weights is None else weights > 0)).any()


def discriminant_fit(
    x: Float[Array, "n p"] | None,
    rule: Discriminant,
    status: Array,
    n_iter: Any = 0,
    **numbers: Any,
) -> DiscriminantFit:
    bad = failed(status)
    numbers |= vars(rule) | {"posteriors": None if x is None else rule._posteriors(x)}
    rows: Any = {"labels": None}
    if x is not None:
        rows = {
            "labels": jnp.where(bad, -1, rule._labels(x)),
            "n_iter": jnp.asarray(n_iter, np.int32),
        }
    return DiscriminantFit(status=status, **rows, **nan_where(bad, numbers))
