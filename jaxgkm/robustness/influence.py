"""Influence functions: JAX's derivatives in ε of a functional at (1 − ε)F + εΔx."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial, PyTreeDef
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxgkm._numerics import checks
from jaxgkm._numerics.batching import map_chunks
from jaxgkm._numerics.code_space import make_room_to_compile
from jaxgkm._numerics.derivatives import derivative
from jaxgkm._numerics.jaxprs import hoisted
from jaxgkm._numerics.precision import ONE_CORE_EACH, concrete, precise, prepared, transforming
from jaxgkm._numerics.quasi_random import with_error
from jaxgkm._numerics.staging import Staged, is_float, number_like
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.distributions.base import require_distribution
from jaxgkm.distributions.contamination import Perturbed, as_group

Functional = Callable[[Distribution], PyTree]

# Points per compiled call. Short curves all share one program, and long ones bound their memory.
_POINTS = 256


@precise
def influence(
    functional: Functional,
    F: Distribution,
    x: Float[ArrayLike, "m *p"],
    order: int = 1,
    group: int | None = None,
    *,
    local: bool = False,
    return_error: bool = False,
) -> PyTree:
    """The derivative in ε, at 0, of functional((1 − ε)F + εΔx), for each point x.

    An influence function jumps at the cells' boundaries, at a trimming edge, and for Ω(r) = r at
    the centres. It is not defined exactly there, and the result is that of one side or between.

    Args:
        functional: A JAX function from a distribution to an array or a pytree, written with
            `fit`, `error_rate`, `expect` and the like.
        F: The model.
        x: One point, or m points of shape (m, p) or on the line (m,). Results then lead with m.
        order: 1 or 2. The second derivative carries no factor 1/2.
        group: The group that x belongs to. A training error needs one.
        local: Allow a `Sample`, whose derivative holds the partition fixed.
        return_error: Return a pair, whose second part bounds the error of quasi-Monte Carlo. That
            is 0 unless an integral has more than three dimensions.

    Returns:
        The functional's structure, with None for what is not a real number, such as a status.

    >>> from jaxgkm import GeneralizedKMeans, Mixture, Normal, fit
    >>> F = Mixture([Normal(-1, 1), Normal(1, 1)])
    >>> influence(lambda G: fit(GeneralizedKMeans(2), G).centers[:, 0], F, [2.5]).round(4)
    array([[1.7289, 4.3956]])
    """
    require_distribution("F", F)
    order = checks.as_order(order)
    if F.is_discrete and not local:
        raise ValueError(
            "on a Sample the derivative in ε holds the partition fixed, which is unfit for"
            " inference. Use smooth(sample), sensitivity_curve or bootstrap; or pass"
            " local=True to get it anyway"
        )
    x, point = F._locations("x", x), checks.point_shape(F.dimension)
    points = prepared(x.reshape(-1, *point))

    def compute() -> PyTree:
        result = influence_curve(functional, F, order, group)(points)
        _require_finite(result, points, functional, F)
        return result if x.shape != point else jax.tree.map(lambda leaf: leaf[0], result)

    return with_error(compute, return_error)


def influence_curve(
    functional: Functional, F: Distribution, order: int, group: int | None
) -> Callable[[Float[Array, "m *p"]], PyTree]:
    """Do the work that all points share, and return a function of some."""
    F, label, transformed = prepared(F), as_group(F, group), transforming()
    point = checks.point_shape(F.dimension)

    def contaminated(eps: Array, point: Sample) -> PyTree:
        return real_parts(functional(Perturbed(F, point, eps, label, transformed, order)))

    # Tracing runs the search for each optimum, once; what depends on ε and x is left over.
    like = Sample(prepared(np.zeros((1, *point))))
    staged = Staged(contaminated, number_like(), like, owner=functional)
    if transformed:
        return partial(map_chunks, _KERNELS[order], staged, size=_POINTS)
    leaves, form = jax.tree.flatten(staged)
    return partial(map_chunks, _apply, _at_model(leaves, form, order, point), size=_POINTS)


def real_parts(value: PyTree) -> PyTree:
    """What can be differentiated in a functional's value."""
    real = jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, value)
    if not jax.tree.leaves(real):
        raise ValueError("the functional must return real numbers, to be differentiated")
    return real


def _first_order(functional: Callable, x: Array) -> PyTree:
    def at(x: Array) -> PyTree:
        return derivative(lambda eps: functional(eps, Sample(x[None])))(jnp.zeros(()))

    return jax.vmap(at)(x)


def _second_order(functional: Staged, x: Array) -> PyTree:
    return _first_order(lambda eps, point: derivative(lambda e: functional(e, point))(eps), x)


_KERNELS: dict[int, Callable[..., PyTree]] = {1: _first_order, 2: _second_order}


@partial(jax.jit, static_argnums=(1, 2, 3), compiler_options=ONE_CORE_EACH)
def _at_model(leaves: list, form: PyTreeDef, order: int, point: tuple[int, ...]) -> Partial:
    """Take the integrals, which do not depend on x, and return what is left to do for a chunk."""
    make_room_to_compile()
    kernel = partial(_KERNELS[order], jax.tree.unflatten(form, leaves))
    return hoisted(kernel, number_like(_POINTS, *point))


def _apply(function: Partial, x: Array) -> PyTree:
    return function(x)


def _require_finite(result: PyTree, x: Array, functional: Functional, F: Distribution) -> None:
    points = concrete(x)
    for values in map(concrete, jax.tree.leaves(result)):
        if values is None or points is None:
            return
        # An integral stands in the largest float for an infinite value at x.
        infinite = ~(abs(values) < np.finfo(values.dtype).max ** 0.9)
        if infinite.any():
            # Run eagerly, the functional raises with the cause if the model is at fault.
            functional(F)
            where = points[np.argwhere(infinite)[0, 0]]
            raise ValueError(f"the functional has no finite derivative in ε at x = {where}")
