"""The empirical distribution of some rows, and drawing one."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxgkm._numerics import checks, frames
from jaxgkm._numerics.precision import (
    compiled,
    concrete,
    is_traced,
    machine_epsilon,
    working_dtype,
)
from jaxgkm._numerics.sorting import sort
from jaxgkm._numerics.status import nan_where
from jaxgkm.distributions.base import Distribution
from jaxgkm.distributions.drawing import draw, draw_in_space, uniform
from jaxgkm.distributions.labels import NO_GROUP, as_groups, count_groups
from jaxgkm.distributions.measure import Measure


class Sample(Distribution):
    """The empirical distribution of some rows.

    Args:
        x: The values: an array, frame or series of shape (n,) or (n, p).
        weights: Frequencies: an integer weight acts as that many copies of its row.
        groups: Each row's group: a number from 0, or −1 for none; or text, or a category. Either
            this or `weights` may be the name of a column of x.
        n_groups: By default one more than the largest group, or 2 if `groups` is traced.

    >>> Sample([1.0, 2.0, 3.0], groups=["b", "a", "b"]).groups
    array([1, 0, 1], dtype=int32)
    """

    x: Float[Array, "n *p"]
    weights: Float[Array, " n"] | None
    groups: Int[Array, " n"] | None
    _n_groups: int = eqx.field(static=True)
    columns: frames.Names | None = eqx.field(static=True, default=None)
    group_names: frames.Names | None = eqx.field(static=True, default=None)

    def __init__(
        self, x: Any, weights: Any = None, groups: Any = None, *, n_groups: int | None = None
    ) -> None:
        x, weights = frames.split_off(x, "weights", weights)
        x, groups = frames.split_off(x, "groups", groups)
        self.x, self.columns = checks.finite("x", checks.as_points("x", x)), frames.column_names(x)
        self.weights = None if weights is None else _as_frequencies(weights, len(self.x))
        self.groups, self.group_names = (None, None) if groups is None else as_groups(groups)
        if self.groups is not None and self.groups.shape != (len(self.x),):
            raise ValueError(
                f"groups must have shape ({len(self.x)},), one for each row, not {np.shape(groups)}"
            )
        self._n_groups = count_groups(self.groups, n_groups)

    @property
    def n_groups(self) -> int:
        return self._n_groups

    @property
    def dimension(self) -> int:
        return self.x.shape[1] if self.x.ndim > 1 else 1

    @property
    def has_density(self) -> bool:
        return False

    def _with(self, **changes: Any) -> "Sample":
        """Unchecked."""
        sample = object.__new__(Sample)
        vars(sample).update(vars(self) | changes)
        return sample

    def _in_terms_of(
        self, name: str, columns: frames.Names | None, group_names: frames.Names | None = None
    ) -> "Sample":
        sample, own = self, self.group_names
        if self.columns and columns and self.columns != columns and len(self.columns) > 1:
            places = frames.places_of(name, self.columns, columns)
            sample = self._with(x=checks.as_points(name, self.x[:, places]), columns=columns)
        if own and group_names and own != group_names:
            if unknown := [group for group in own if group not in group_names]:
                raise ValueError(f"{name} has the groups {unknown}, but the fit has {group_names}")
            numbers = np.array([group_names.index(group) for group in own], np.int32)
            groups = (jnp if is_traced(self.groups) else np).take(numbers, self.groups)
            sample = sample._with(
                groups=groups, group_names=group_names, _n_groups=len(group_names)
            )
        return sample

    def _quantiles(self, q: Float[Array, " m"]) -> Float[Array, " m"]:
        if self.weights is not None:
            return super()._quantiles(q)
        rows = sort(self.x)
        rank = jnp.ceil(q * len(rows) * (1 - 8 * machine_epsilon())).astype(np.int32)
        return nan_where(jnp.isnan(rows[-1] + q), rows[jnp.maximum(rank - 1, 0)])

    def _measure(self, group: int | None = None) -> Measure:
        weights = jnp.ones(len(self.x), self.x.dtype) if self.weights is None else self.weights
        # Dividing by the largest first keeps the total finite.
        weights = weights / jax.lax.stop_gradient(weights.max())
        masses = weights / weights.sum()
        if group is not None:
            masses = masses * ((0 if self.groups is None else self.groups) == group)
        # A traced NaN is not past any cut-off, so it would otherwise go unnoticed.
        unknown = jnp.isnan(self.x).reshape(len(masses), -1).any(axis=1)
        return Measure((), self.x, nan_where(unknown, masses))


def as_distribution(name: str, data: Any) -> Distribution:
    """`data` itself if it is a distribution, and otherwise the `Sample` of its rows."""
    if isinstance(data, Distribution):
        return data
    x = checks.finite(name, checks.as_points(name, data))
    return Sample(x)._with(columns=frames.column_names(data))


def _as_frequencies(weights: Any, n: int) -> Any:
    weights = checks.as_weights(weights, n, "rows")
    known = concrete(weights)
    if known is not None and not known.any():
        raise ValueError("weights are all 0, so the sample is empty")
    return weights


@compiled
def drawn_from(F: Distribution, key: PRNGKeyArray, *, n: int) -> Sample:
    strata = [F._measure(group) for group in range(NO_GROUP, F.n_groups)]
    labels = jnp.arange(NO_GROUP, F.n_groups, dtype=np.int32)
    if F.dimension > 1:
        pick, key = jax.random.split(key)
        x, groups = draw_in_space(strata, labels, jax.random.uniform(pick, (n,)), key)
        return Sample(x, groups=groups, n_groups=F.n_groups)
    # The leading bits are the same in both precisions, so one key gives one sample.
    coarse, fine, other = jax.random.bits(key, (3, n), np.uint32)
    x, groups = draw(
        strata, labels, uniform(coarse, uniform(fine)), uniform(other), working_dtype()
    )
    return Sample(x, groups=groups, n_groups=F.n_groups)
