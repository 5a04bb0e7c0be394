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


def _moving(function: Staged, tangent: Staged) -> tuple[Callable[..., PyTree], dict, dict]:
    """`function` with its moving leaves as a first argument; those leaves; and their tangents."""
    leaves, form = jax.tree.flatten(function)
    tangents = enumerate(jax.tree.leaves(tangent))
    moving = {i: t for i, t in tangents if not isinstance(t, SymbolicZero)}

    def at(moved: dict[int, Array], *args: Any) -> PyTree:
        return jax.tree.unflatten(form, [moved.get(i, leaf) for i, leaf in enumerate(leaves)])(
            *args
        )

    return at, {i: leaves[i] for i in moving}, moving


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
    root = _root(solve, *primals)
    at, leaves, moving = _moving(equation, tangents[0])
    if not moving:
        return root, jnp.zeros_like(root)
    _, change = jax.jvp(lambda moved: at(moved, root), (leaves,), (moving,))
    return root, -factor * solve(equation, root, change)


def by_jacobian(function: Callable[[], PyTree]) -> PyTree:
    """`function()`, differentiated by forming its Jacobian in what it closes over.

    If k numbers move, a batch of m directions then costs k evaluations, not m, at every order.
    """
    return _call(Staged(function))


@jax.custom_jvp
def _call(function: Staged) -> PyTree:
    return function()


@partial(_call.defjvp, symbolic_zeros=True)
def _(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    at, leaves, moving = _moving(*primals, *tangents)
    value, jacobians = _call(*primals), by_jacobian(lambda: jax.jacfwd(at)(leaves))

    def tangent(_: Array, jacobian: dict[int, Array]) -> Any:
        return sum(
            jnp.tensordot(jacobian[i], t, t.ndim, precision="highest") for i, t in moving.items()
        )

    return value, jax.tree.map(tangent, value, jacobians)
