"""What a study draws its samples from, and how it shares the rows among the groups."""

from typing import Any, Literal

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxgkm._numerics.precision import concrete
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.base import require_distribution
from jaxgkm.distributions.contamination import as_eps, as_group, as_outliers
from jaxgkm.error_rates import require_groups


class Scenario(eqx.Module):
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
        self.eps = as_eps(eps)
        if outlier is None and concrete(self.eps):
            raise ValueError(f"eps is {eps}, but there is no outlier; give one, or leave eps at 0")
        # A clean scenario has an outlier of no mass, so that it shares the compiled program.
        self.outlier = as_outliers("outlier", 0.0 if outlier is None else outlier)
        if group is None:
            raise ValueError("group is None, but outliers need a group to have a training error")
        self.group = as_group(F, group)
        if design not in ("iid", "fixed"):
            raise ValueError(f'design must be "iid" or "fixed", but is {design!r}')
        self.design = design

    def _strata(self, priors: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The share of each group and of the outliers, and each row's slice of those shares.

        A row is drawn from within its slice, given as a start and a width: all of (0, 1) in the
        i.i.d. design, and one stratum's share in the fixed one.
        """
        eps = float(np.asarray(self.eps))
        if self.design == "iid":
            return np.append((1 - eps) * priors, eps), np.zeros(n), np.ones(n)
        counts = np.diff(np.floor(np.cumsum(priors) * n + 0.5 + 1e-9).astype(int), prepend=0)
        outliers = int(eps * n + 0.5 + 1e-9)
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
        counts = np.append(counts, outliers)
        starts = np.cumsum(counts) - counts
        return counts / n, np.repeat(starts / n, counts), np.repeat(counts / n, counts)
