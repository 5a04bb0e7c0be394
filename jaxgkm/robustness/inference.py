"""Standard errors of a fit to data, with the boundary terms."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgkm._numerics.precision import compiled, concrete, precise
from jaxgkm._numerics.status import Status, failed, nan_where, report
from jaxgkm.distributions import Sample
from jaxgkm.methods import Fit, Method
from jaxgkm.methods.fitting import as_rows, fitted
from jaxgkm.methods.limit import Limit
from jaxgkm.robustness.asymptotics import Statistic, centers_of, covariance_of, slopes_of


def fewest_rows(p: int) -> int:
    """That each cluster needs."""
    return max(10, p + 2)


@compiled
def cluster_sizes(labels: Array, weights: Any, centers: Array) -> Float[Array, " k"]:
    members = jax.nn.one_hot(labels, len(centers))
    return (members if weights is None else members * weights[:, None]).sum(axis=0)


def limit_on_rows(method: Method, sample: Sample, fit: Fit, key: Any) -> Limit:
    limit = method._sample_limit(sample, fit, key)
    known = concrete(limit.status)
    if known == Status.SINGULAR:
        raise ValueError(
            "the estimate of M is singular, or not that of a minimum: so many rows are near a"
            " boundary that the centres are barely determined. Use more rows, a smaller k, or"
            " bootstrap"
        )
    if known and not failed(known):
        raise ValueError(f"cannot estimate the influence function: {Status(int(known)).message}")
    report(limit.status, "estimate the influence function")
    return limit


@precise
def standard_errors(
    method: Method, data: Any, key: PRNGKeyArray | None = None, statistic: Statistic = centers_of
) -> Float[Array, "k p"]:
    """Of the centres of `fit(method, data, key)`, from the sandwich M⁻¹ S M⁻¹ / n.

    M counts the rows that cross a boundary or a trimming edge as the fit moves, which the textbook
    formula leaves out. Weights are frequencies, so n is their total.

    Args:
        statistic: Any other array that depends on the fit's parameters, such as `fit.weights`.
    """
    sample = as_rows(data)
    fit, fewest = fitted(method, sample, key), fewest_rows(sample.dimension)
    labels = sample.groups if method.supervised else fit.labels
    sizes = cluster_sizes(labels, sample.weights, fit.centers)
    known = concrete(sizes)
    if known is not None and known.min() < fewest:
        raise ValueError(
            f"too few rows for a standard error: {'group' if method.supervised else 'cluster'}"
            f" {known.argmin()} has {known.min():g}, but each needs {fewest}"
            + ("" if sample.weights is None else "; weights count as numbers of rows")
        )
    limit = limit_on_rows(method, sample, fit, key)
    slopes = slopes_of(limit, statistic)
    n = len(sample.x) if sample.weights is None else sample.weights.sum()
    return _root_of_diagonal(covariance_of(limit, slopes), n * 1.0, sizes.min() < fewest).reshape(
        slopes.shape[:-1]
    )


@compiled
def _root_of_diagonal(covariance: Array, n: Array, invalid: Array) -> Array:
    return nan_where(invalid, jnp.sqrt(jnp.maximum(jnp.diag(covariance), 0) / n))
