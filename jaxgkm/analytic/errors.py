"""The error rates of a cut-off, and their influence functions.

The left group is the paper's group 1. With π_g and F_g the groups' priors and distributions,
L(c) = π₁(1 − F₁(c)) + π₂F₂(c) is the error of a cut-off, and D(c) = π₂f₂(c) − π₁f₁(c) its slope.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxgkm._numerics import checks
from jaxgkm._numerics.derivatives import derivative
from jaxgkm._numerics.precision import compiled, concrete, precise
from jaxgkm._numerics.status import nan_where
from jaxgkm.analytic.centers import terms
from jaxgkm.analytic.line import Terms
from jaxgkm.analytic.space import axial_error_terms
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.base import require_distribution
from jaxgkm.distributions.contamination import as_eps, as_group
from jaxgkm.error_rates import groups_in_order, require_groups
from jaxgkm.methods import GeneralizedKMeans
from jaxgkm.rules import NearestCenter


@precise
def test_error(cutoff: Float[ArrayLike, "*m"], F: Distribution) -> Float[Array, "*m"]:
    """The paper's (10): TER = L(C), for the cut-off C of any fit and the test model F."""
    return _error(_on_line(F), checks.as_locations("cutoff", cutoff))


@precise
def training_error(
    cutoff: Float[ArrayLike, "*m"], F: Distribution, x: Float[ArrayLike, "*m"], eps: Any, group: int
) -> Float[Array, "*m"]:
    """The paper's (11) to (13): ER = (1 − ε) L(C) + ε 1{x is misclassified}.

    `cutoff` is that of the fit to F contaminated by mass `eps` at x, in `group`.
    """
    F, cutoff, eps = _on_line(F), checks.as_locations("cutoff", cutoff), as_eps(eps)
    wrong = _is_wrong(F, cutoff, checks.as_locations("x", x), own_group(F, group))
    return (1 - eps) * _error(F, cutoff) + eps * wrong


@precise
def test_error_influence(
    method: GeneralizedKMeans, F: Distribution, x: Float[ArrayLike, "..."], order: int = 1
) -> Float[Array, "*m"]:
    """IF(TER) = D(C) IF(C), and IF2(TER) = D′(C) IF(C)² + D(C) IF2(C), with C = (T₁ + T₂)/2.

    At an optimal model D(C) = 0, so the first order vanishes and the second is a square.

    In space the model must be like the slides' (M): spherical, with its means on the centres' line.
    C and D are then taken along that line. (The slides have D(0), which is right only for equal
    priors.) The second order needs D(C) = 0, as under F₀, and gains a term for the boundary's tilt:
    Σ_g π_g f_g(C) |μ_g − C| · |IF(T₂ − T₁)⊥|² / |T₂ − T₁|².
    """
    order = checks.as_order(order)
    centers, _, first, second = _two_centre_terms(method, F, x)
    if second is None:
        return _in_space(F, centers, first, order)[order]
    slope, bend = _error_slopes(F, centers.mean())
    if order == 1:
        return slope * _cutoff(first)
    return bend * _cutoff(first) ** 2 + slope * _cutoff(second)


@precise
def training_error_influence(
    method: GeneralizedKMeans, F: Distribution, x: Float[ArrayLike, "..."], group: int
) -> Float[Array, "*m"]:
    """The paper's (14): IF(ER) = D(C) IF(C) + 1{x is misclassified} − ER(F)."""
    centers, _, first, _ = _two_centre_terms(method, F, x)
    if F.dimension > 1:
        direct, change, _ = _in_space(F, centers, first, 1)
        swapped = NearestCenter(centers).predict(x) != own_group(F, group)
        return change + (swapped == (direct <= 0.5)) - jnp.minimum(direct, 1 - direct)
    cutoff = centers.mean()
    wrong = _is_wrong(F, cutoff, checks.as_locations("x", x), own_group(F, group))
    return _error_slopes(F, cutoff)[0] * _cutoff(first) + wrong - _error(F, cutoff)


def _two_centre_terms(method: GeneralizedKMeans, F: Distribution, x: Any) -> Terms:
    found = terms(method, _with_groups(F), x)
    if (method.k, F.n_groups) != (2, 2):
        raise ValueError(f"this formula needs k = 2 and 2 groups, not {method.k} and {F.n_groups}")
    return found


def _cutoff(centers: Float[Array, "*m 2 1"]) -> Float[Array, "*m"]:
    return centers.mean(axis=(-2, -1))


def _in_space(F: Distribution, centers: Array, first: Array, order: int) -> list[Array]:
    *values, axial, optimal = axial_error_terms(F, centers, first)
    if concrete(~axial):
        raise ValueError("in space, F must be spherical, with its means on the centres' line")
    if order == 2 and concrete(~optimal):
        raise ValueError("in space, the second order needs a rule that is optimal, as under F₀")
    return nan_where(~axial | (order == 2) & ~optimal, values)


def own_group(F: Distribution, group: int) -> int:
    if group is None:
        raise ValueError("group is None, but x needs a group to have a training error")
    return as_group(F, group)


def _with_groups(F: Distribution) -> Distribution:
    require_distribution("F", F)
    require_groups("F", F)
    return F


def _on_line(F: Distribution) -> Distribution:
    _with_groups(F)._require_line("a cut-off")
    return F


@compiled
def _error(F: Distribution, cutoff: Array) -> Array:
    measures = [F._measure(group) for group in range(2)]
    priors = jnp.stack([measure.total for measure in measures])
    below = jnp.stack(
        [sum(measure.cumulative(cutoff.size)(cutoff.ravel())) for measure in measures]
    )
    left, right = groups_in_order(F, 2)
    return (priors[left] - below[left] + below[right]).reshape(cutoff.shape)


@compiled
def _error_slopes(F: Distribution, cutoff: Array) -> tuple[Array, Array]:
    """D(C) and D′(C)."""
    left, right = groups_in_order(F, 2)

    def slope(c: Array) -> Array:
        densities = jnp.concatenate([F._measure(group).density(c[None]) for group in range(2)])
        return densities[right] - densities[left]

    return slope(cutoff), derivative(slope)(cutoff)


@compiled
def _is_wrong(F: Distribution, cutoff: Array, x: Array, group: Array) -> Array:
    return ((x <= cutoff) != (groups_in_order(F, 2)[0] == group)).astype(x.dtype)
