"""What a study draws its samples from, and how it shares the rows among the groups."""

from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxgkm._numerics import checks
from jaxgkm._numerics.modules import Module
from jaxgkm._numerics.precision import concrete, prepared
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.base import require_distribution
from jaxgkm.distributions.contamination import as_eps, as_group, as_outliers
from jaxgkm.distributions.measure import Measure
from jaxgkm.error_rates import require_groups
from jaxgkm.rules.base import interval_index


class Scenario(Module):
    """A model, its contamination and a sampling design.

    Args:
        F: The clean model, with groups.
        outlier: A point, or a distribution.
        eps: The share of outliers.
        group: The group that the outliers belong to.
        design: "iid" draws each row from (1 − ε)F + εH. "fixed", the design behind the paper's
            tables, gives each group π_g n rows and then replaces εn rows of `group` by outliers;
            both counts are rounded.
        test: The model that the test error is scored on; F by default.
    """

    F: Distribution
    outlier: Distribution
    eps: Float[ArrayLike, ""]
    test: Distribution
    group: int = eqx.field(static=True)
    design: str = eqx.field(static=True)

    def __init__(
        self,
        F: Distribution,
        outlier: Any = None,
        eps: Any = 0.0,
        group: int = 0,
        design: Literal["iid", "fixed"] = "iid",
        test: Distribution | None = None,
    ) -> None:
        self.F, self.test = F, F if test is None else test
        for name, model in ("F", self.F), ("test", self.test):
            require_distribution(name, model)
            require_groups(name, model)
        p = F.dimension
        checks.require_same_dimension(F=p, test=self.test.dimension)
        self.test = self.test._in_terms_of("test", F.columns, F.group_names)
        self.eps = as_eps(eps)
        if outlier is None and concrete(self.eps):
            raise ValueError(f"eps is {eps}, but there is no outlier; give one, or leave eps at 0")
        # A clean scenario has an outlier of no mass, so that it shares the compiled program.
        self.outlier = as_outliers("outlier", np.zeros(p) if outlier is None else outlier, F)
        if group is None:
            raise ValueError("group is None, but outliers need a group to have a training error")
        self.group = as_group(F, group)
        if design not in ("iid", "fixed"):
            raise ValueError(f'design must be "iid" or "fixed", but is {design!r}')
        self.design = design

    def _source(self, n: int) -> tuple["Source", bool]:
        """What samples of n rows are drawn from, and whether float32 holds them accurately."""
        models = prepared((self.F, self.outlier, self.test))
        priors, fits_float32 = _survey(*models[:2])
        priors, eps = np.asarray(priors), float(np.asarray(self.eps))
        fixed = self.design == "fixed"
        shares = self._counts(priors, eps, n) / n if fixed else np.append((1 - eps) * priors, eps)
        return Source(*models, np.int32(self.group), shares, np.bool_(fixed)), bool(fits_float32)

    def _counts(self, priors: np.ndarray, eps: float, n: int) -> np.ndarray:
        """The rows of each group and the outliers, in the fixed design."""
        # Halves round up, even where the product falls just short.
        half = 0.5 + 1e-9
        counts = np.diff((np.cumsum(priors) * n + half).astype(int), prepend=0)
        outliers = int(eps * n + half)
        if eps > 0 and outliers == 0:
            raise ValueError(
                f'eps = {eps} of n = {n} rows rounds to no outlier; raise n or use design="iid"'
            )
        if outliers > counts[self.group]:
            raise ValueError(
                f"eps = {eps} replaces {outliers} rows of group {self.group}, which has only"
                f' {counts[self.group]}; lower eps or use design="iid"'
            )
        counts[self.group] -= outliers
        return np.append(counts, outliers)


class Source(NamedTuple):
    """A scenario with nothing static, so that all scenarios of one form share a program."""

    F: Distribution
    outlier: Distribution
    test: Distribution
    group: Int[ArrayLike, ""]
    shares: Float[np.ndarray, " groups+1"]  # of the strata: each group, and then the outliers
    fixed: Bool[ArrayLike, ""]

    def strata(self) -> tuple[Float[Array, "*p"], list[Measure]]:
        """An origin near the model, and each stratum measured from it, with its share as mass."""
        origin = self.F._measure().origin
        groups = [self.F._measure(group) for group in range(len(self.shares) - 1)]
        return origin, [
            measure.shifted(-origin).scaled(jnp.where(share > 0, share / measure.total, 0.0))
            for share, measure in zip(self.shares, [*groups, self.outlier._measure()], strict=True)
        ]

    def slices(self, n: int) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """The start and width of the part of (0, 1) that each row is drawn from.

        It is the whole in the i.i.d. design, and one stratum's share in the fixed one.
        """
        edges = jnp.cumulative_sum(self.shares, include_initial=True)
        stratum = interval_index(edges[1:-1], (jnp.arange(n) + 0.5) / n)
        start, width = edges[stratum], jnp.diff(edges)[stratum]
        return jnp.where(self.fixed, start, 0.0), jnp.where(self.fixed, width, 1.0)


@jax.jit
def _survey(F: Distribution, outlier: Distribution) -> tuple:
    """The groups' priors, and whether float32 holds every row to a millionth of its spread."""
    priors = jnp.stack([F._measure(group).total for group in range(F.n_groups)])
    if not F.has_density:
        return priors, False
    rows = Measure.mix([(1.0, F._measure()), (1.0, outlier._measure())])
    rows = rows.shifted(-F._measure().origin)
    medians, spreads = rows.each(lambda family: (family._median, family._spread))
    medians = jnp.abs(medians).reshape(len(spreads), -1).max(axis=1)
    draws = rows.each(lambda family: family._farthest_draws) if F.dimension == 1 else medians
    # The search squares distances, in units of the spread and of the data.
    reach = jnp.abs(jnp.append(draws, rows.atoms)).max()
    in_range = (reach < 1e10 * jnp.minimum(spreads.min(), 1)) & (spreads > 1e-10).all()
    return priors, (medians <= 16 * spreads).all() & in_range
