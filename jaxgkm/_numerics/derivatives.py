"""Derivatives of roots, and of expensive functions of a few numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxgkm._numerics.staging import Staged


def derivative(function: Callable[[Array], PyTree]) -> Callable[[Array], PyTree]:
    """In forward mode, where a branch that `where` drops may overflow without harm."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def _drift(function: Staged, tangent: Staged) -> Callable[[Array], PyTree] | None:
    """x ↦ the tangent of function(x) that comes from what it closes over; None if nothing moves."""
    leaves, form = jax.tree.flatten(function)
    tangents = dict(enumerate(form.flatten_up_to(tangent)))
    moving = {i: t for i, t in tangents.items() if not isinstance(t, SymbolicZero)}

    def drift(x: Array) -> PyTree:
        def at(moved: dict[int, Array]) -> PyTree:
            return form.unflatten([moved.get(i, leaf) for i, leaf in enumerate(leaves)])(x)

        return jax.jvp(at, ({i: leaves[i] for i in moving},), (moving,))[1]

    return drift if moving else None


def implicit_root(
    equation: Callable[[Array], Array], root: Float[Array, " k"], exists: ArrayLike = True
) -> Float[Array, " k"]:
    """Give `root` the derivatives, of every order, that keep `equation(root)` at zero.

    They are NaN unless `exists`. This is `lax.custom_root`, but that it differentiates only what
    moves, and that a root stays outside a `vmap` over its equation's parameters.
    """
    return _root(_solve_coupled, Staged(equation, root), root, jnp.where(exists, 1.0, jnp.nan))


def implicit_roots(
    equations: Callable[[Array], Array], roots: Float[Array, " m"]
) -> Float[Array, " m"]:
    """As `implicit_root`, where equation i involves root i alone."""
    return _root(_solve_separate, Staged(equations, roots), roots, jnp.ones(()))


def _solve_coupled(equation: Staged, root: Array, change: Array) -> Array:
    # One inverse serves a whole batch of changes.
    return (jnp.linalg.inv(jax.jacfwd(equation)(root)) * change[None]).sum(axis=1)


def _solve_separate(equations: Staged, roots: Array, change: Array) -> Array:
    return change / derivative(equations)(roots)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _root(solve: Callable, equation: Staged, root: Array, factor: Array) -> Array:
    return root


@partial(_root.defjvp, symbolic_zeros=True)
def _(solve: Callable, primals: Any, tangents: Any) -> tuple[Array, Array]:
    equation, _, factor = primals
    root, drift = _root(solve, *primals), _drift(equation, tangents[0])
    if drift is None:
        return root, jnp.zeros_like(root)
    return root, -factor * solve(equation, root, drift(root))


def by_jacobian(function: Callable[[Array], PyTree], x: Float[Array, " k"]) -> PyTree:
    """`function(x)`, differentiated by forming its Jacobian once and multiplying by that.

    A batch of m directions then costs k evaluations, not m, at every order.
    """
    return _call(Staged(function, x), x)


@jax.custom_jvp
def _call(function: Staged, x: Array) -> PyTree:
    return function(x)


@partial(_call.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    (function, x), (function_dot, x_dot) = primals, tangents
    terms = []
    if drift := _drift(function, function_dot):
        terms.append(by_jacobian(drift, x))
    if not isinstance(x_dot, SymbolicZero):
        jacobian = by_jacobian(jax.jacfwd(function), x)
        terms.append(
            jax.tree.map(lambda j: jnp.tensordot(j, x_dot, 1, precision="highest"), jacobian)
        )
    return _call(function, x), jax.tree.map(lambda *parts: sum(parts), *terms)
