"""Fisher's linear discriminant rule, classical and robust."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxgkm._numerics import checks
from jaxgkm._numerics.batching import chunk_size
from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.matrices import inner, is_flat, rounding_variance, whitening_of
from jaxgkm._numerics.precision import compiled, concrete, prepared
from jaxgkm._numerics.status import Status, failed, first_status, report
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.distributions.groups import given_group
from jaxgkm.methods.base import Fit, Solver
from jaxgkm.methods.batch import Batch
from jaxgkm.methods.classical import Classical
from jaxgkm.methods.discriminant import (
    DiscriminantFit,
    Supervised,
    any_too_far,
    discriminant_fit,
    input_status,
    memberships,
)
from jaxgkm.methods.equations import in_shares
from jaxgkm.methods.gaussian.fit import in_data_units
from jaxgkm.methods.gaussian.sheets import Units
from jaxgkm.methods.limit import Limit, Scatter
from jaxgkm.methods.mass import Mass
from jaxgkm.methods.mcd import MCD, MCDSolver, moments
from jaxgkm.rules import Discriminant


class FisherLDA(Supervised):
    """The Bayes rule for normal groups with one covariance, which is pooled from the groups' own.

    Args:
        priors: One for each group, with a sum of 1; by default the groups' shares of the rows.
        estimator: An `MCD`, which is fitted to each group for the robust rule (Croux, Filzmoser and
            Joossens, 2008). By default, the means and the pooled covariance with divisor n − k.

    >>> from jaxgkm import Sample, fit
    >>> fit(FisherLDA(), Sample([0, 2, 4, 6], groups=[0, 0, 1, 1])).predict([2.9, 3.1])
    array([0, 1], dtype=int32)
    """

    priors: Float[ArrayLike, " k"] | None
    estimator: MCD | None

    def __init__(self, priors: Any = None, estimator: MCD | None = None) -> None:
        if priors is not None:
            priors = checks.finite("priors", checks.as_real("priors", priors))
            priors = checks.require("priors", priors, lambda prior: prior > 0, "positive")
            checks.require("the sum of the priors", priors.sum(), lambda s: abs(s - 1) < 1e-6, "1")
        if not isinstance(estimator, MCD | None):
            raise ValueError(f"estimator must be None or an MCD, such as MCD(), not {estimator!r}")
        self.priors, self.estimator = priors, estimator

    def _require_groups(self, n_groups: int) -> None:
        super()._require_groups(n_groups)
        if self.priors is not None and np.shape(self.priors) != (n_groups,):
            raise ValueError(
                f"priors must have one entry for each of the {n_groups} groups, but has shape"
                f" {np.shape(self.priors)}"
            )

    def _groups(self, F: Distribution) -> tuple[tuple[Array, ...], tuple[Distribution, ...]]:
        self._require_model(F)
        self._require_groups(F.n_groups)
        shares, laws = zip(*(given_group(F, group) for group in range(F.n_groups)), strict=True)
        if any(concrete(share) == 0 for share in shares):
            report(np.int32(Status.BAD_GROUPS), "fit")
        return shares, laws

    def _fit_distribution(self, F: Distribution, key: PRNGKeyArray | None, init: Any) -> Fit:
        (shares, laws), estimator = self._groups(F), self.estimator or Classical()
        fits = [estimator._fit_distribution(law, key, None) for law in laws]
        if F._is_perturbed:
            known = self._groups(F._unperturbed)[0]
            shares = tuple(F._valued(*pair) for pair in zip(shares, known, strict=True))
        fit = _of_groups(self.priors, shares, fits)
        # A doubt about a group's own fit has been reported already.
        report(fit.status * failed(fit.status), "fit")
        return fit

    def _limit(self, F: Distribution, key: PRNGKeyArray | None) -> Limit:
        (shares, laws), estimator = self._groups(F), self.estimator or Classical()
        limits = [estimator._limit(law, key) for law in laws]
        return _limit_of_groups(
            self.priors, shares, limits, F.groups if isinstance(F, Sample) else None
        )

    def _solver(self, n: int, p: int, weights: Any = None, n_groups: int = 1) -> "FisherSolver":
        self._require_groups(n_groups)
        fewest = n_groups * (p + 1) if self.estimator else n_groups + p
        if n < fewest:
            raise ValueError(
                f"too few rows for the dimension: {n_groups} groups with p = {p} need at least"
                f" {fewest}, but n is {n}"
            )
        robust = self.estimator._solver(n, p, weights) if self.estimator else None
        return prepared(FisherSolver(self.priors, robust, n_groups))


def _rule(
    centers: Array, covariance: Float[Array, "1 p p"], priors: Array
) -> tuple[Discriminant, dict]:
    """And the other fields of its fit."""
    whitening, log_det = whitening_of(covariance)
    coefficients = inner(inner(centers - centers[:1], whitening[0]), whitening[0].T)
    middles = centers / 2 + centers[:1] / 2
    intercepts = jnp.log(priors / priors[0]) - (coefficients * middles).sum(axis=1)
    fields = {
        "centers": centers,
        "objective": log_det[0],
        "weights": priors,
        "covariances": covariance.repeat(len(centers), axis=0),
    }
    return Discriminant._unchecked(*materialized((coefficients, intercepts))), fields


def _pooled(sizes: Float[Array, " k"], covariances: Array) -> Float[Array, "1 p p"]:
    return ((sizes / sizes.sum())[:, None, None] * covariances).sum(axis=0, keepdims=True)


@compiled
def _of_groups(priors: Array | None, shares: Any, fits: list) -> DiscriminantFit:
    shares, centers = jnp.stack(shares), jnp.concatenate([fit.centers for fit in fits])
    covariance = _pooled(shares, jnp.concatenate([fit.covariances for fit in fits]))
    rule, fields = _rule(centers, covariance, shares if priors is None else priors)
    own = jnp.stack([fit.status for fit in fits]).max()
    status = first_status(
        (failed(own), own), (is_flat(covariance)[0], Status.HYPERPLANE), (True, own)
    )
    return discriminant_fit(None, rule, status, **fields)


@compiled
def _limit_of_groups(priors: Array | None, shares: Any, limits: list[Limit], groups: Any) -> Limit:
    """The terms are the groups' indicators; then each group's own, over its share, within it."""
    shares, k = jnp.stack(shares), len(limits)
    own: list[Any] = [limit.scatter for limit in limits]
    rows = None
    blocks = [scatter.covariance / share for scatter, share in zip(own, shares, strict=True)]
    if groups is not None:
        members = jax.nn.one_hot(groups, k)
        parts = [in_shares(members[:, g] / shares[g], own[g].rows) for g in range(k)]
        rows = jnp.column_stack([members - shares[None], *parts])
    covariance = block_diag(jnp.diag(shares) - jnp.outer(shares, shares), *blocks)
    infinite = jnp.concatenate([jnp.zeros(k, bool), *(scatter.infinite for scatter in own)])

    def shifted(shift: Array) -> Fit:
        shifts = zip(limits, jnp.split(shift[k:], k), strict=True)
        return _of_groups(priors, shares + shift[:k], [limit.at(own) for limit, own in shifts])

    status = jnp.stack([limit.status for limit in limits]).max()
    return Limit.of(shifted, Scatter(covariance, infinite, rows), status)


class FisherSolver(Solver):
    priors: Float[ArrayLike, " k"] | None
    robust: MCDSolver | None
    k: int = eqx.field(static=True)

    def chunk_size(self, n: int, p: int) -> int:
        return self.robust.chunk_size(n, p) if self.robust else chunk_size(n * p, 2**15)

    def fit_batch(self, batch: Batch, key: PRNGKeyArray, init: Any = None) -> Fit:
        def of_group(group: Array) -> tuple[Array, Array, Array]:
            assert self.robust is not None
            fit = self.robust.fit_batch(batch, key, members=batch.groups == group)
            return fit.centers[:, 0], fit.covariances[:, 0], fit.status

        robust = self.robust and lax.map(of_group, jnp.arange(self.k, dtype=np.int32))
        one = jax.vmap(partial(self._fit, batch.x.dtype), (0, 0, 0, 1))
        return one(batch.rows, batch.weights, batch.groups, robust)

    def _fit(
        self, dtype: np.dtype, x: Array, weights: Any, groups: Any, robust: Any
    ) -> DiscriminantFit:
        mass = Mass.of(weights, len(x))
        masses = materialized(memberships(groups, mass.weights, self.k))
        sizes = masses.sum(axis=1)
        if robust is None:
            units = Units.of(*lax.stop_gradient((x, mass.weights)), by_column=True)
            columns = materialized(units.applied(x).T)
            means, scatters = lax.map(lambda own: moments(columns, own, units.middle), masses)
            pooled = (sizes[:, None, None] * scatters).sum(axis=0, keepdims=True)
            pooled /= mass.total - self.k * mass.lightest
            centers, covariance, in_range = in_data_units(units, means, pooled, dtype)
            flat = is_flat(
                pooled, inner(sizes[None] / mass.total, rounding_variance(means, dtype).T)
            )
            status = first_status(
                (any_too_far(units, columns, mass.weights), Status.OUT_OF_RANGE),
                ((masses > 0).sum() < self.k + x.shape[1], Status.TOO_FEW_ROWS),
                (flat[0], Status.HYPERPLANE),
                (~in_range, Status.OUT_OF_RANGE),
            )
        else:
            centers, covariances, statuses = robust
            covariance, status = _pooled(sizes, covariances), statuses.max()

        priors = sizes / mass.total if self.priors is None else jnp.asarray(self.priors)
        rule, fields = _rule(centers, covariance, priors)
        given = input_status(x, weights, groups, self.k)
        status = first_status(
            (failed(given), given), (jnp.isnan(priors).any(), Status.NOT_FINITE), (True, status)
        )
        return discriminant_fit(x, rule, status, **fields)
