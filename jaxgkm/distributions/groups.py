"""The law of one group."""

from typing import Any

from jaxtyping import Array, Float

from jaxgkm._numerics.precision import compiled
from jaxgkm.distributions.base import Distribution
from jaxgkm.distributions.contamination import Contaminated
from jaxgkm.distributions.labels import NO_GROUP
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.sample import Sample


class _Flat(Distribution):
    """Groups of one family have the same form here, and so share their compiled code."""

    measure: Measure
    # If `influence` has perturbed the whole law: that law, and this group's without it.
    whole: Distribution | None = None
    clean: "_Flat | None" = None

    @property
    def n_groups(self) -> int:
        return 1

    @property
    def dimension(self) -> int:
        return self.measure.dimension

    @property
    def has_density(self) -> bool:
        return not self.measure.atoms.size

    @property
    def is_discrete(self) -> bool:
        return not self.measure.stacks

    @property
    def _is_spherical(self) -> bool:
        return False

    @property
    def _children(self) -> tuple[Distribution, ...]:
        return () if self.whole is None else (self.whole,)

    @property
    def _unperturbed(self) -> Distribution:
        return self.clean or self

    def _measure(self, group: int | None = None) -> Measure:
        return self.measure if group in (None, 0) else Measure()


@compiled
def _normalised(F: Distribution, *, group: int) -> tuple[Array, Measure]:
    measure = F._measure(group)
    return measure.total, measure.scaled(1 / measure.total)


def given_group(F: Distribution, group: int) -> tuple[Float[Array, ""], Distribution]:
    """The group's prior, and its law. That of a sample keeps the other rows, with no weight."""
    prior, measure = _normalised(F, group=group)
    if isinstance(F, Sample):
        groups: Any = F.groups
        return prior, Sample(F.x, (groups == group) * (1.0 if F.weights is None else F.weights))
    if not F._is_perturbed:
        return prior, _Flat(measure)
    return prior, _Flat(measure, F, _Flat(_normalised(F._unperturbed, group=group)[1]))


def has_stray_mass(F: Distribution) -> bool:
    """Whether some contamination is in no group."""
    return isinstance(F, Contaminated) and (F.group == NO_GROUP or has_stray_mass(F.clean))
