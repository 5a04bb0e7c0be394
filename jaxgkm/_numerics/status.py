"""How a computation ended, as a code that can pass through `jit` and `vmap`."""

import sys
import warnings
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PyTree

from jaxgkm._numerics.precision import concrete


class Status(IntEnum):
    """The values of `Fit.status`. From `NOT_FINITE` on there is no result, and numbers are NaN."""

    SUCCESS = 0
    NOT_CONVERGED = 1
    TIED = 2
    SINGULAR = 3
    EMPTY_CLUSTER = 4
    FLAT_CLUSTER = 5
    NOT_FINITE = 6
    TOO_FEW_VALUES = 7
    INVALID_PENALTY = 8
    INFINITE_MEAN = 9
    INACCURATE = 10
    OUT_OF_RANGE = 11
    CONCENTRATED = 12
    HYPERPLANE = 13
    TOO_FEW_ROWS = 14
    BAD_GROUPS = 15
    SEPARATED = 16

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.SUCCESS: "success",
    Status.NOT_CONVERGED: "the search did not converge; raise max_iter or tol",
    Status.TIED: "two distinct optima tie, so the optimum is not unique",
    Status.SINGULAR: "the objective is flat at its optimum (M is singular), so the centres are"
    " not determined",
    Status.EMPTY_CLUSTER: "a cluster is empty, so the fit has fewer than k; that cluster's centre"
    " and covariance mean nothing",
    Status.FLAT_CLUSTER: "a cluster's rows lie on a hyperplane, so its covariance is singular but"
    " for rounding; bound its shape with shape_factor or restr_factor, or lower k",
    Status.NOT_FINITE: "the input, or a function of it, holds NaN or infinity",
    Status.TOO_FEW_VALUES: "the data has fewer distinct values than k, not counting rows that are"
    " trimmed or have weight 0",
    Status.INVALID_PENALTY: "the penalty must be finite at 0, continuous and non-decreasing in r",
    Status.INFINITE_MEAN: "the penalty or integrand has no finite mean under this distribution,"
    " or tails too heavy to integrate; use one that grows more slowly",
    Status.INACCURATE: "the integrand jumps, kinks or oscillates where no break is named, so its"
    " integral would be wrong; name those places in `breaks`, a penalty's `kinks` or a method's"
    " `boundaries`",
    Status.OUT_OF_RANGE: "some distances, or their penalties, are too large or too small for this"
    " type of float; rescale the data, trim its extreme rows, or use float64",
    Status.CONCENTRATED: "the rows that are kept are concentrated on k points or fewer, so the"
    " likelihood is unbounded; lower k or alpha",
    Status.HYPERPLANE: "the covariance is singular, since the rows that it is taken from (for MCD,"
    " h or more) lie on a hyperplane; drop constant or collinear columns, or keep more rows",
    Status.TOO_FEW_ROWS: "there are too few rows for the dimension, or for h, in the sample or in"
    " one of its groups",
    Status.BAD_GROUPS: "a group has no rows, or a row has no group",
    Status.SEPARATED: "a hyperplane separates the groups perfectly, or but for rows that lie on it,"
    " so the logistic likelihood has no maximum; use FisherLDA",
}


def first_status(*cases: tuple[ArrayLike, ArrayLike]) -> Int[Array, "..."]:
    """The status of the first (condition, status) pair that holds, or else success."""
    result: Any = jnp.int32(Status.SUCCESS)
    for condition, status in reversed(cases):
        result = jnp.where(condition, jnp.asarray(status, jnp.int32), result)
    return result


def failed(status: Any) -> Any:
    return status >= int(Status.NOT_FINITE)


def nan_where(condition: ArrayLike, tree: PyTree) -> PyTree:
    # A product, unlike `where`, makes the derivatives NaN too.
    return jax.tree.map(lambda a: a * jnp.where(condition, jnp.nan, 1.0).astype(a.dtype), tree)


def report(status: ArrayLike, action: str) -> None:
    """Raise for a failure and warn of a doubt, if the status is known now."""
    known = concrete(status)
    if known is None or known == Status.SUCCESS:
        return
    message = Status(int(known)).message
    if failed(known):
        raise ValueError(f"cannot {action}: {message}")
    warn(message)


def warn(message: str) -> None:
    """Warn at the line that called the library."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals["__name__"].startswith(("jaxgkm", "equinox")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def report_batch(status: ArrayLike) -> None:
    """Warn once, with counts, of the replicates that did not succeed."""
    known = concrete(status)
    if known is not None and known.any():
        codes, counts = np.unique(known[known != 0], return_counts=True)
        causes = "; ".join(
            f"in {n}, {Status(c).message}" for c, n in zip(codes, counts, strict=True)
        )
        warn(f"{counts.sum()} of {known.size} replicates failed: {causes}")
