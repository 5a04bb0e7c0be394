"""Finite mixtures, whose components are the groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import is_traced
from jaxgkm.distributions.base import Distribution, require_distribution
from jaxgkm.distributions.labels import NO_GROUP
from jaxgkm.distributions.measure import Measure


class Mixture(Distribution):
    """Σ weights[i] · components[i]. Component i is group i, even if it is itself a mixture.

    The weights must sum to 1, and are equal by default.
    """

    components: tuple[Distribution, ...]
    weights: Float[Array, " groups"]

    def __init__(self, components: Sequence[Distribution], weights: Any = None) -> None:
        self.components = tuple(components)
        count = len(self.components)
        if count == 0:
            raise ValueError("components is empty; a mixture needs at least one")
        for i, component in enumerate(self.components):
            require_distribution(f"components[{i}]", component)
        columns = self.columns
        self.components = tuple(F._in_terms_of("a component", columns) for F in self.components)
        checks.require_same_dimension(
            **{f"components[{i}]": F.dimension for i, F in enumerate(self.components)}
        )
        weights = np.full(count, 1 / count) if weights is None else weights
        weights = checks.as_weights(weights, count, "components")
        # The tolerance lets float32 weights through.
        total = checks.require(
            "the sum of weights", weights.sum(), lambda s: abs(s - 1) < 1e-6, "1"
        )
        self.weights = weights / total if is_traced(total) else weights.copy()

    @property
    def n_groups(self) -> int:
        return len(self.components)

    @property
    def _children(self) -> tuple[Distribution, ...]:
        return self.components

    @property
    def _unperturbed(self) -> Distribution:
        if not self._is_perturbed:
            return self
        return Mixture([F._unperturbed for F in self.components], self.weights)

    def _measure(self, group: int | None = None) -> Measure:
        if group == NO_GROUP:
            return Measure()
        shares = self.weights / self.weights.sum()
        members = range(self.n_groups) if group is None else [group]
        return Measure.mix((shares[i], self.components[i]._measure()) for i in members)
