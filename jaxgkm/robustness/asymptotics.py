"""What a method does in large samples: its covariance, its loss in error rate, its efficiency."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from jaxgkm._numerics.precision import (
    compiled,
    compiled_quadrature,
    concrete,
    detached,
    machine_epsilon,
    precise,
)
from jaxgkm._numerics.quasi_random import current_scramble, is_quasi_random, with_error
from jaxgkm._numerics.status import Status, nan_where
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.base import require_distribution
from jaxgkm.distributions.cloud import cloud
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.regions import Groups
from jaxgkm.error_rates import best_groups, error_of_cells, needs_scramble, require_groups
from jaxgkm.methods import Fit, Method
from jaxgkm.methods.base import require_method
from jaxgkm.methods.limit import Limit
from jaxgkm.rules import Rule

Statistic = Callable[[Fit], Any]


def centers_of(fit: Fit) -> Array:
    return fit.centers


def refuse(condition: Any, message: str, result: Any) -> Any:
    """Raise if the condition is known to hold; under tracing the result is NaN there."""
    if concrete(condition):
        raise ValueError(message)
    return nan_where(condition, result)


def _checked(limit: Limit, infinite: Array, result: Array) -> Array:
    known = concrete(limit.status)
    if known:
        raise ValueError(f"there is no asymptotic covariance: {Status(int(known)).message}")
    message = (
        "the influence function has infinite variance: the tails of F are too heavy for this"
        " method; trim, or use a penalty that grows more slowly"
    )
    return refuse(infinite, message, nan_where(limit.status != 0, result))


def slopes_of(limit: Limit, statistic: Statistic) -> Float[Array, "*shape terms"]:
    def at(shift: Array) -> Array:
        value = statistic(limit.at(shift))
        if value is None or not hasattr(value, "shape"):
            raise ValueError(
                "statistic must return an array from a fit's parameters, such as fit.centers or"
                f" fit.weights, but gives {value!r}"
            )
        return value

    if statistic is centers_of:
        return limit.slopes.centers
    return jax.jacfwd(at)(jnp.zeros(len(limit.scatter.infinite)))


@compiled
def _sandwich(slopes: Array, covariance: Array, infinite: Array) -> tuple[Array, Bool[Array, ""]]:
    slopes = slopes.reshape(-1, len(infinite))
    product, sizes = dot(dot(slopes, covariance), slopes.T), jnp.abs(slopes)
    matters = sizes > machine_epsilon() ** 0.5 * sizes.max(axis=1, keepdims=True)
    return (product + product.T) / 2, (matters & infinite[None]).any()


def covariance_of(limit: Limit, slopes: Array) -> Float[Array, "m m"]:
    covariance, infinite = _sandwich(slopes, limit.scatter.covariance, limit.scatter.infinite)
    return _checked(limit, infinite, covariance)


def require_model(method: Method, F: Distribution) -> None:
    require_method("method", method)
    require_distribution("F", F)
    if F.is_discrete:
        raise ValueError("F must be a model with a density; for data, use standard_errors")


@precise
def asymptotic_covariance(
    method: Method,
    F: Distribution,
    statistic: Statistic = centers_of,
    *,
    return_error: bool = False,
) -> Float[Array, "kp kp"]:
    """E[IF IF′], which is the limit of n times the covariance of the stacked centres.

    Args:
        statistic: Any other array that depends on a fit's parameters; it is flattened.
        return_error: As for `influence`.

    >>> from jaxgkm import GeneralizedKMeans, Mixture, Normal
    >>> asymptotic_covariance(GeneralizedKMeans(2), Mixture([Normal(-1), Normal(1)])).round(3)
    array([[4.009, 2.731],
           [2.731, 4.009]])
    """
    require_model(method, F)

    def compute() -> Array:
        limit = method._limit(F, None)
        return covariance_of(limit, slopes_of(limit, statistic))

    return with_error(compute, return_error)


@precise
def asymptotic_loss(
    method: Method, F: Distribution, *, return_error: bool = False
) -> Float[Array, ""]:
    """A-Loss = E[IF2(TER)] / 2: the limit of n times the mean excess of the test error over the
    Bayes error. It exists only where the method's rule is optimal for F, and raises elsewhere.

    >>> from jaxgkm import GeneralizedKMeans, Mixture, Normal
    >>> asymptotic_loss(GeneralizedKMeans(2), Mixture([Normal(-1), Normal(1)])).round(4)
    np.float64(0.4078)
    """
    return with_error(lambda: _loss(method, F), return_error)


@precise
def arce(
    method: Method, reference: Method, F: Distribution, *, return_error: bool = False
) -> Float[Array, ""]:
    """The asymptotic relative classification efficiency: the reference's loss over the method's."""
    require_method("reference", reference)
    return with_error(lambda: _loss(reference, F) / _loss(method, F), return_error)


def _loss(method: Method, F: Distribution) -> Float[Array, ""]:
    require_model(method, F)
    require_groups("F", F)
    F._require_density("the asymptotic loss")
    if F.n_groups < 2:
        raise ValueError("the asymptotic loss needs two groups or more, such as a Mixture's")
    limit = method._limit(F, None)
    rule = limit.fit.rule
    scramble = current_scramble() if needs_scramble(rule, F) else None
    loss, first_order, heavy = _expansion(limit, F, scramble)
    excess = _excess_error(*detached((rule, F)))
    tolerance = 1e-2 if is_quasi_random() else machine_epsilon() ** 0.3
    wrong = (excess > tolerance**1.5) | (first_order > tolerance**2 * jnp.abs(loss))
    if concrete(wrong) and not concrete(limit.status):
        raise ValueError(
            f"there is no asymptotic loss, since the rule of {type(method).__name__} is not optimal"
            " for F: its test error stays above the Bayes error, so n times the excess has no"
            " limit. Compare error_rate(fit(method, F), F) with bayes_error(F) instead"
        )
    return nan_where(wrong, _checked(limit, heavy > tolerance**2 * jnp.abs(loss), loss))


@compiled_quadrature
def _expansion(limit: Limit, F: Distribution, scramble: Any) -> tuple[Array, Array, Array]:
    """Half of tr(HΣ), with H the Hessian of the test error in the rule's parameters, and Σ their
    covariance; the variance of IF(TER); and the weight in H of the terms of infinite variance."""
    covariance, infinite, _ = limit.scatter
    theta, unravel = ravel_pytree(limit.fit.rule)
    slopes = jax.jacfwd(lambda s: ravel_pytree(limit.at(s).rule)[0])(jnp.zeros(len(infinite)))
    tables = jnp.stack([dot(slopes, covariance), slopes * infinite[None]])
    tables = dot(tables, slopes.T)

    def error(theta: Array) -> Array:
        return error_of_cells(unravel(theta), F, "best", lambda: scramble)

    def bend(axis: Array, row: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda t: jax.jvp(error, (t,), (axis,))[1], (theta,), (row,))

    each = jax.vmap(jax.vmap(bend, (None, 0)), (0, 1))
    gradient, bends = each(jnp.eye(len(theta)), tables)
    first_order = dot(dot(gradient[:, 0], tables[0]), gradient[:, 0])
    return bends[:, 0].sum() / 2, first_order, bends[:, 1].sum()


@compiled
def _excess_error(rule: Rule, F: Distribution) -> Float[Array, ""]:
    """Over the Bayes error, on a cloud. That is rough, but 0 for the Bayes rule itself."""
    x, weights = cloud(F._measure(), detail=4)
    groups = Groups.of([F._measure(group) for group in range(F.n_groups)])
    joint = groups.posteriors(x[:, 0] if F.dimension == 1 else x) * weights[None]
    k = len(jax.tree.leaves(rule)[0])
    masses = dot(jnp.nan_to_num(joint), jax.nn.one_hot(rule.predict(x), k))
    labels = jnp.arange(k) if rule.names_groups else best_groups(masses)
    right = jnp.where(labels[None] == jnp.arange(F.n_groups)[:, None], masses, 0.0).sum()
    return jnp.nan_to_num(joint).max(axis=0).sum() - right
