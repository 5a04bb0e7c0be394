"""Methods that solve `Equations`: their fit to a distribution, its derivatives and its limit."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxgkm._numerics.derivatives import (
    derivatives_up_to,
    implicit_root,
    root_by_chord,
    taylor_polynomial,
    value_and_jacobian,
)
from jaxgkm._numerics.precision import (
    compiled_quadrature,
    concrete,
    detached,
    is_traced,
    prepared,
)
from jaxgkm._numerics.quasi_random import peek_scramble
from jaxgkm._numerics.staging import is_float
from jaxgkm._numerics.status import Status, failed, nan_where, report
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.distributions.contamination import Contaminated
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.labels import NO_GROUP
from jaxgkm.distributions.tuning import full_accuracy
from jaxgkm.methods.base import Fit, Method, key_or_default
from jaxgkm.methods.equations import Equations, Optimum
from jaxgkm.methods.limit import Limit, Scatter, infinite_or_failed
from jaxgkm.methods.sandwich import linear_limit, sandwich

# A table of the integrals' second derivatives grows as the cube of the number of parameters.
_MOST_TABULATED = 24


class Solvable(Method):
    """Its first three methods are called from compiled code."""

    @abstractmethod
    def _optimum(self, F: Distribution, key: PRNGKeyArray, init: Any, scramble: Any) -> Optimum:
        """The global one, without derivatives."""

    @abstractmethod
    def _optimum_of(self, F: Sample, fit: Fit) -> Optimum:
        """From a fit to data."""

    @abstractmethod
    def _equations(self, F: Distribution, frame: Any, scramble: Any) -> Equations: ...

    def _for(self, F: Distribution) -> "Solvable":
        """The method as it applies to F."""
        return self

    def _scramble(self, F: Distribution) -> ArrayLike | None:
        return F._scramble()

    def _most_noise(self, F: Distribution) -> float:
        """In its integrals, for a second derivative."""
        return np.inf

    def _fit_distribution(self, F: Distribution, key: PRNGKeyArray | None, init: Any) -> Fit:
        method, optimum, scramble = _searched(self, F, key, init, strict=F._is_perturbed)
        if F._order > 1 and concrete(optimum.junction):
            raise ValueError(
                "there is no second-order influence function: four cells meet at one corner, which"
                " contamination splits one way or the other"
            )
        noise = concrete(optimum.noise)
        if F._order > 1 and noise is not None and noise > method._most_noise(F):
            raise ValueError(
                "the cells have too many corners for their integrals to have an accurate second"
                " derivative; use order=1, or finite contamination"
            )
        if F._is_perturbed or is_traced((method, prepared(F))):
            table = _tabulated(method, F, optimum, scramble, F._order)
            # Each scramble is a constant of the traced functional, and would compile it again.
            return _differentiable(method, F, optimum, scramble if table is None else None, table)
        return optimum.fit

    def _sample_limit(self, F: Sample, fit: Fit, key: PRNGKeyArray | None) -> Limit:
        return sandwich(self._for(F), F, fit)

    def _limit(self, F: Distribution, key: PRNGKeyArray | None) -> Limit:
        if isinstance(F, Sample):
            return self._sample_limit(F, self._fit_sample(F, key), key)
        method, optimum, scramble = _searched(self, F, key, None, strict=True)
        # The products may need quasi-random directions, even if the fit does not.
        method._scramble(F)
        table = _tabulated(method, F, optimum, scramble, 1)
        return _limit(method, F, optimum, scramble, table, moving=is_traced((method, prepared(F))))


def require_regular(status: Any, strict: bool) -> None:
    """Report a search's status. If it is `strict`, a doubt is an error too."""
    known = concrete(status)
    if strict and known and not failed(known):
        raise ValueError(f"there is no influence function: {Status(int(known)).message}")
    report(status, "fit")


def _searched(
    method: Solvable, F: Distribution, key: PRNGKeyArray | None, init: Any, strict: bool
) -> tuple[Solvable, Optimum, Any]:
    method, scramble = prepared(method._for(F)), peek_scramble() if F.dimension > 3 else None
    G = F._unperturbed
    if isinstance(G, Contaminated) and not method.supervised:
        # The outliers' group is static, so each would compile the same search again.
        G = replace(G, group=NO_GROUP)
    optimum = _find_optimum(*detached((method, G, key_or_default(key), init, scramble)))
    noise = concrete(optimum.noise)
    if noise is None or noise > 100 * full_accuracy():
        # The directions may have been quasi-random, so the result must be replicated.
        method._scramble(F)
    require_regular(optimum.fit.status, strict)
    return method, optimum, scramble


@compiled_quadrature
def _find_optimum(method: Solvable, F: Distribution, key: Any, init: Any, scramble: Any) -> Optimum:
    return method._optimum(F, key, init, scramble)


def _tabulated(
    method: Solvable, F: Distribution, optimum: Optimum, scramble: Any, order: int
) -> list[Array] | None:
    """The derivatives in z of the densities' integrals, if nothing else that they depend on moves.

    They are most of the code, and this way all functionals of a fit share one program for them.
    """
    G = prepared(F._unperturbed)
    moving = F._is_transformed or is_traced((method, G, optimum))
    if moving or G.is_discrete or optimum.z.size > _MOST_TABULATED:
        return None
    return _derivatives(method, G, optimum, scramble, order=order)


@compiled_quadrature
def _derivatives(
    method: Solvable, F: Distribution, optimum: Optimum, scramble: Any, *, order: int
) -> list[Array]:
    system = method._equations(F, optimum.frame, scramble)
    return derivatives_up_to(order, system.near(optimum, order), optimum.z)


def _near(system: Equations, optimum: Optimum, order: int, table: list[Array] | None) -> Callable:
    return system.near(optimum, order) if table is None else taylor_polynomial(table, optimum.z)


def moving_root(
    equations: Callable[[Array, bool], Array],
    root: Float[Array, " z"],
    F: Distribution,
    exists: Any,
) -> Float[Array, " z"]:
    """Give it the derivatives of `equations(z, clean)`, where `clean` leaves out a perturbation."""
    if F._is_perturbed and not F._is_transformed:
        inverse = nan_where(~exists, jnp.linalg.inv(jax.jacfwd(lambda z: equations(z, True))(root)))
        return root_by_chord(lambda z: equations(z, False), root, inverse, F._order)
    return implicit_root(lambda z: equations(z, False), F._anchored(root), exists)


def valued[AnyFit: Fit](F: Distribution, fit: AnyFit, known: AnyFit) -> AnyFit:
    """The fit under F, whose value is `known` from the unperturbed law."""

    def leaf(moving: Any, value: Any) -> Any:
        if moving is None:
            return None
        return F._valued(moving, value) if is_float(moving) else value

    return jax.tree.map(leaf, fit, known, is_leaf=lambda node: node is None)


def _root(system: Equations, F: Distribution, optimum: Optimum, smooth: Callable) -> Array:
    """The optimum, with the derivatives of its estimating equation, the paper's (2)."""
    status, (stuck, pins) = optimum.fit.status, system.pins(optimum)

    def equations(z: Array, clean: bool) -> Array:
        measure = system.clean if clean else system.measure
        return jnp.where(stuck, z - pins, system.total(smooth(z), z, optimum.pinned, measure)[1])

    # At a tie the returned branch has derivatives, but contamination would switch branches.
    harmless = ((status == Status.TIED) | (status == Status.EMPTY_CLUSTER)) & (not F._is_perturbed)
    exists = ((status == Status.SUCCESS) | harmless) & ~(optimum.junction & (F._order > 1))
    return moving_root(equations, optimum.z, F, exists)


@compiled_quadrature
def _differentiable(
    method: Solvable, F: Distribution, optimum: Optimum, scramble: Any, table: list[Array] | None
) -> Fit:
    system = method._equations(F, optimum.frame, scramble)
    smooth, measure = _near(system, optimum, F._order, table), system.measure
    z = _root(system, F, optimum, smooth)
    sums = system.sums(dot(measure.weights, smooth(z)), z, optimum.pinned, measure)[0]
    return valued(F, system.as_fit(z, sums, optimum.fit.status), optimum.fit)


@compiled_quadrature
def _limit(
    method: Solvable,
    F: Distribution,
    optimum: Optimum,
    scramble: Any,
    table: list[Array] | None,
    *,
    moving: bool,
) -> Limit:
    system = method._equations(F, optimum.frame, scramble)
    smooth, measure = _near(system, optimum, 1 + moving, table), system.measure
    z = _root(system, F, optimum, smooth) if moving else optimum.z
    sums, slopes = value_and_jacobian(lambda z: dot(measure.weights, smooth(z)))(z)
    (products, status), mean = system.products(z), sums.at[1].set(0.0)
    if measure.atoms.size:
        terms = system.terms_at(z, measure.atoms).at[:, 1].set(0.0)
        products += dot(terms.T * measure.masses[None], terms)
        mean += dot(measure.masses, terms)
    infinite, status = infinite_or_failed(status)
    scatter = Scatter.of(products, mean, infinite)
    return linear_limit(system, optimum._replace(z=z), measure, sums, slopes, scatter, status)
