"""The gross-error model (1 − ε)F + εH."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float

from jaxgkm._numerics import checks, frames
from jaxgkm.distributions.base import Distribution, require_distribution
from jaxgkm.distributions.labels import NO_GROUP
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.sample import Sample


class Contaminated(Distribution):
    """What `contaminate` returns."""

    clean: Distribution
    outliers: Distribution
    eps: Float[ArrayLike, ""]
    group: int = eqx.field(static=True)

    @property
    def n_groups(self) -> int:
        return self.clean.n_groups

    @property
    def group_names(self) -> frames.Names | None:
        return self.clean.group_names

    @property
    def _children(self) -> tuple[Distribution, ...]:
        return self.clean, self.outliers

    @property
    def _unperturbed(self) -> Distribution:
        if not self._is_perturbed:
            return self
        clean, outliers = self.clean._unperturbed, self.outliers._unperturbed
        return Contaminated(clean, outliers, self.eps, self.group)

    @property
    def _uncontaminated(self) -> Distribution:
        return self.clean._uncontaminated

    def _measure(self, group: int | None = None) -> Measure:
        terms = [(1 - self.eps, self.clean._measure(group))]
        if group in (None, self.group):
            terms.append((self.eps, self.outliers._measure()))
        return Measure.mix(terms)


class Perturbed(Contaminated):
    """A point of mass ε = 0, in which `influence` differentiates. No optimum depends on it."""

    outliers: Sample
    transformed: bool = eqx.field(static=True)
    order: int = eqx.field(static=True)

    @property
    def _order(self) -> int:
        return self.order + self.clean._order

    @property
    def _is_transformed(self) -> bool:
        return self.transformed

    @property
    def _unperturbed(self) -> Distribution:
        return self.clean._unperturbed

    def _anchored(self, root: Array) -> Array:
        # A root that stays outside the batch over x saves m quadratures. But JAX cannot then
        # differentiate that batch again, since the root's tangent would be inside it.
        root = self.clean._anchored(root)
        return root + 0 * self.outliers.x.ravel()[0] if self.transformed else root


def as_group(F: Distribution, group: Any) -> int:
    """From its number or its name."""
    names = F.group_names or ()
    if group is None:
        return NO_GROUP
    if group in names:
        return names.index(group)
    if not hasattr(group, "__index__") or not 0 <= group < F.n_groups:
        raise ValueError(
            f"group {group!r} does not exist: the distribution has {F.n_groups}, counted from 0"
            + (f" or named {list(names)}" if names else "")
        )
    return int(group)


def as_outliers(name: str, x: Any, F: Distribution) -> Distribution:
    """A distribution as it is, and a point as the distribution with all its mass there."""
    p = F.dimension
    if isinstance(x, Distribution):
        x = x._in_terms_of(name, F.columns)
        checks.require_same_dimension(F=p, **{name: x.dimension})
        return x
    point = checks.finite(name, checks.as_real(name, frames.by_name(name, x, F.columns)))
    if point.size != p or point.shape[-1:] not in ((), (p,)):
        raise ValueError(
            f"{name} must be a distribution or one point in the dimension of F, p = {p}, but has"
            f" shape {point.shape}; wrap several points in Sample"
        )
    return Sample(point.reshape(1, p))


def as_eps(eps: Any) -> Any:
    return checks.probabilities("eps", checks.as_number("eps", eps))


def contaminate(F: Distribution, x: Any, eps: Any, group: int | None = None) -> Contaminated:
    """(1 − ε)F + εH, the paper's (12) and (13).

    Args:
        F: The clean distribution.
        x: The contamination H: a point or a distribution.
        eps: Its mass ε, in [0, 1].
        group: The group that it joins. With None it is in no group, and has no error rate.
    """
    require_distribution("F", F)
    return Contaminated(F, as_outliers("x", x, F), as_eps(eps), as_group(F, group))
