"""Generalized k-means: the centres that minimise the mean penalty."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxgkm._numerics import checks
from jaxgkm._numerics.derivatives import implicit_root
from jaxgkm._numerics.precision import compiled, concrete, detached, machine_epsilon, prepared
from jaxgkm._numerics.status import Status, failed, first_status, nan_where, report
from jaxgkm.distributions import Distribution
from jaxgkm.methods.base import Fit, Method
from jaxgkm.methods.batch import Batch
from jaxgkm.methods.criterion import Criterion
from jaxgkm.methods.exact import fit_exactly, has_exact_solver
from jaxgkm.methods.search import grid_starts, search
from jaxgkm.penalties import Custom, Penalty, Squared

_SQUARED = Squared()


class GeneralizedKMeans(Method):
    """The k centres that minimise E Ω(min_j |X − t_j|), the paper's (1).

    Args:
        k: The number of clusters. `fit` supports k = 2, and `objective` any k.
        penalty: Ω, from `jaxgkm.penalties` or any non-decreasing JAX function of r.
        alpha: The share to trim. Only 0 can be fitted.
        n_trimmed: The number of rows to trim. Only None or 0 can be fitted.
        n_starts: The most starts that the search on a distribution refines.
        max_iter: The most Newton steps from each start.
        tol: The step, in scales of the narrowest component, at which a start has converged.
            The default is 4e-10 in float64.
    """

    k: int = eqx.field(static=True)
    penalty: Penalty
    alpha: float = eqx.field(static=True)
    n_trimmed: int | None = eqx.field(static=True)
    n_starts: int = eqx.field(static=True)
    max_iter: int = eqx.field(static=True)
    tol: Float[ArrayLike, ""] | None

    def __init__(
        self,
        k: int,
        penalty: Penalty | Callable[[Array], Array] = _SQUARED,
        alpha: float = 0.0,
        n_trimmed: int | None = None,
        n_starts: int = 16,
        max_iter: int = 200,
        tol: Float[ArrayLike, ""] | None = None,
    ) -> None:
        alpha = checks.as_number("alpha", alpha)
        self.alpha = float(checks.require("alpha", alpha, lambda a: 0 <= a < 1, "in [0, 1)"))
        self.n_trimmed = None if n_trimmed is None else checks.as_count("n_trimmed", n_trimmed, 0)
        if self.alpha and n_trimmed is not None:
            raise ValueError(f"give alpha ({alpha}) or n_trimmed ({n_trimmed}), not both")
        if tol is not None:
            tol = checks.require(
                "tol", checks.as_number("tol", tol), lambda t: t >= 0, "at least 0"
            )
        self.k = checks.as_count("k", k, 1)
        self.penalty = penalty if isinstance(penalty, Penalty) else Custom(penalty)
        self.n_starts = checks.as_count("n_starts", n_starts, 1)
        self.max_iter = checks.as_count("max_iter", max_iter, 0)
        self.tol = tol

    def _objective(self, centers: Float[Array, " k"], F: Distribution) -> Float[Array, ""]:
        _require_supported(self, any_k=True)
        penalty = prepared(self.penalty)
        status = _objective_status(*detached((penalty, centers, F._unperturbed)))
        report(status, "compute the objective")
        return _objective(penalty, centers, F, status)

    def _require_fits_data(self) -> None:
        _require_supported(self)
        if not has_exact_solver(self.penalty):
            raise NotImplementedError(
                "data can only be fitted with penalties.Squared() or penalties.Absolute();"
                " other penalties need a distribution with a density"
            )

    def _fit_batch(self, batch: Batch) -> Fit:
        self._require_fits_data()
        return fit_exactly(self.penalty, batch)

    def _fit_distribution(self, F: Distribution, init: Float[Array, " k"] | None) -> Fit:
        _require_supported(self)
        method = prepared(self)
        optimum = _find_optimum(*detached((method, F._unperturbed, init)))
        status = concrete(optimum.status)
        if F._is_perturbed and status in (Status.NOT_CONVERGED, Status.TIED, Status.SINGULAR):
            raise ValueError(f"there is no influence function: {Status(int(status)).message}")
        report(optimum.status, "fit")
        centers = _differentiable_centers(method.penalty, F, optimum, init)
        objective = _objective(method.penalty, centers, F, optimum.status)
        return Fit(centers, objective, None, optimum.status)


def _require_supported(method: GeneralizedKMeans, any_k: bool = False) -> None:
    if method.alpha or method.n_trimmed:
        raise NotImplementedError("trimming (alpha, n_trimmed) is not supported")
    if method.k != 2 and not any_k:
        raise NotImplementedError(f"k is {method.k}, and only k = 2 can be fitted")


class _Optimum(NamedTuple):
    centers: Float[Array, " k"]  # sorted, and measured from the criterion's origin
    stuck: Bool[Array, " k"]
    status: Int[Array, ""]


@compiled
def _objective_status(penalty: Penalty, centers: Array, F: Distribution) -> Array:
    criterion = Criterion(penalty, F)
    return criterion.status(jnp.sort(centers) - criterion.origin)


@compiled
def _objective(penalty: Penalty, centers: Array, F: Distribution, status: Array) -> Array:
    criterion = Criterion(penalty, F)
    value = criterion.mean(criterion.loss, jnp.sort(centers.ravel()) - criterion.origin)
    return nan_where(failed(status) | jnp.isnan(centers).any(), value)


@compiled
def _find_optimum(method: GeneralizedKMeans, F: Distribution, init: Array | None) -> _Optimum:
    """The global optimum, without derivatives."""
    criterion = Criterion(method.penalty, F)
    measure = criterion.measure
    if F.is_discrete:
        exact = method._fit_batch(Batch(measure.atoms[None], measure.masses[None]))
        centers = exact.centers[0, :, 0]
        return _Optimum(centers, jnp.full(centers.shape, method.penalty.is_sharp), exact.status[0])

    if init is None:
        starts, count = grid_starts(criterion, method.n_starts)
    else:
        starts, count = jnp.sort(init)[None] - criterion.origin, jnp.array(1)
    tol = jnp.asarray(machine_epsilon() ** 0.6 if method.tol is None else method.tol)
    best, tied = search(criterion, starts, count, tol, jnp.array(method.max_iter), init is None)

    low, high = measure.support
    integrals = criterion.status(best.centers)
    status = first_status(
        (low == high, Status.TOO_FEW_VALUES),
        (criterion.has_invalid_penalty, Status.INVALID_PENALTY),
        (failed(integrals), integrals),
        (~best.converged, Status.NOT_CONVERGED),
        (best.flat, Status.SINGULAR),
        (tied, Status.TIED),
    )
    return _Optimum(best.centers, best.stuck, status)


@compiled
def _differentiable_centers(
    penalty: Penalty, F: Distribution, optimum: _Optimum, init: Array | None
) -> Float[Array, "k 1"]:
    """Give the optimum the derivatives of its estimating equation, the paper's (2)."""
    criterion = Criterion(penalty, F)
    # A stuck centre is no root of the score: it follows its atom.
    _, pins = F._unperturbed._measure().shifted(-criterion.origin).follow_atoms(optimum.centers)

    def equation(t: Array) -> Array:
        return jnp.where(optimum.stuck, t - pins, criterion.mean(criterion.score, t))

    # At a tie the returned branch has derivatives, but contamination would switch branches.
    harmless_tie = (optimum.status == Status.TIED) & (not F._is_perturbed)
    exists = (optimum.status == Status.SUCCESS) | harmless_tie
    t = implicit_root(equation, F._anchored(optimum.centers), exists)
    t = t if init is None else t[jnp.argsort(jnp.argsort(init))]
    return nan_where(failed(optimum.status), t + criterion.origin)[:, None]
