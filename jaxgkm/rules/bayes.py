"""The Bayes rule of a distribution with groups."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgkm._numerics.precision import (
    compiled,
    concrete,
    is_traced,
    precise,
    working_dtype,
)
from jaxgkm.distributions import Mixture, Normal, StudentT
from jaxgkm.distributions.base import Distribution, require_distribution
from jaxgkm.distributions.crossings import leading_groups
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.regions import Groups
from jaxgkm.rules.base import Rule
from jaxgkm.rules.boundaries import Cutoffs, Linear


class Bayes(Rule):
    """Gives x to the group of F with the largest π_g f_g(x). `bayes_rule` builds one."""

    F: Distribution

    @property
    def dimension(self) -> int:
        return self.F.dimension

    @property
    def names_groups(self) -> bool:
        return True

    @property
    def _groups(self) -> Groups:
        return Groups.of([self.F._measure(group) for group in range(self.F.n_groups)])

    def _intervals(self) -> tuple[Float[Array, " c"], Int[Array, " c+1"]]:
        return _bayes_intervals(self.F)

    def _labels(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        return self._groups.likeliest(x.astype(working_dtype()))


@precise
def bayes_rule(F: Distribution) -> Cutoffs | Linear | Bayes:
    """The rule that gives x to the group with the largest π_g f_g(x).

    On the line it has a cut-off wherever that group changes, within a million scales of the
    components. Under `jit` or `vmap` their number must be fixed, so spare ones are +∞ or change no
    label. In space it is `Linear` for two groups that are known to have a plane between them.

    >>> from jaxgkm import Mixture, Normal
    >>> bayes_rule(Mixture([Normal(0, 1), Normal(0, 2)])).cutoffs.round(4)
    array([-1.3596,  1.3596])
    """
    require_distribution("F", F)
    F._require_density("the Bayes rule")
    if F.dimension > 1:
        return _linear_bayes_rule(F) if _has_linear_bayes_rule(F) else Bayes(F)
    cutoffs, labels = _bayes_intervals(F)
    known, winners = concrete(cutoffs), concrete(labels)
    if known is None or winners is None:
        return Cutoffs(cutoffs, labels)
    if np.isnan(known).any():
        raise ValueError("the groups' densities cross too often to find the Bayes rule")
    used = np.flatnonzero(np.isfinite(known) & (winners[1:] != winners[:-1]))
    return Cutoffs(
        (cutoffs if is_traced(cutoffs) else known)[used], winners[np.append(0, used + 1)]
    )


@compiled
def _bayes_intervals(F: Distribution) -> tuple[Array, Array]:
    return leading_groups([F._measure(group) for group in range(F.n_groups)])


def _has_linear_bayes_rule(F: Distribution) -> bool:
    """Whether F is two normals, or two t's in equal parts, that differ by a shift alone."""
    if not isinstance(F, Mixture) or is_traced(F):
        return False
    kinds = list(map(type, F.components))
    if kinds != [Normal] * 2 and (kinds != [StudentT] * 2 or F.weights[0] != F.weights[1]):
        return False
    first, second = map(vars, F.components)
    differences = [name for name in first if not np.array_equal(first[name], second[name])]
    return differences == ["loc"] and bool(F.weights.all())


@compiled
def _linear_bayes_rule(F: Distribution) -> Linear:
    ((weights, laws),) = F._measure().stacks
    law = jax.tree.map(lambda leaf: leaf[0], laws)
    whitening = law.whitened(jnp.eye(F.dimension))
    normal = dot(whitening, law.whitened(laws.loc[1] - laws.loc[0]))
    return Linear(normal, jnp.log(weights[1] / weights[0]) - dot(normal, laws.loc.mean(axis=0)))
