"""Derivatives of roots, and of expensive functions of a few numbers."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxgkm._numerics.staging import Staged

_dot = partial(jnp.dot, precision="highest")


def derivative(function: Callable[[Array], PyTree]) -> Callable[[Array], PyTree]:
    """In forward mode, where a branch that `where` drops may overflow without harm."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def value_and_jacobian(function: Callable[[Array], PyTree]) -> Callable[[Array], tuple]:
    """In forward mode, from one trace."""
    return lambda x: jax.jacfwd(lambda x: (function(x),) * 2, has_aux=True)(x)[::-1]


def derivatives_up_to(order: int, function: Callable[[Array], Array], x: Array) -> list[Array]:
    """The value, the Jacobian and so on, from one trace."""
    if order == 0:
        return [function(x)]
    lower, higher = value_and_jacobian(partial(derivatives_up_to, order - 1, function))(x)
    return [*lower, higher[-1]]


def taylor_polynomial(derivatives: list[Array], base: Array) -> Callable[[Array], Array]:
    """From `derivatives_up_to` at `base`, by Horner's rule."""

    def polynomial(x: Array) -> Array:
        total = derivatives[-1]
        for order in reversed(range(1, len(derivatives))):
            total = derivatives[order - 1] + _dot(total, x - base) / order
        return total

    return polynomial


def moving_with(x: Array, zeros: Array) -> Array:
    """`zeros`, which JAX takes to have derivatives of every order wherever x has.

    As the start of a sum, that spares JAX tracing the loop again to find out that its total moves.
    """
    return jnp.where(False, jnp.exp(x.sum()), zeros)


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


def root_by_chord(
    equation: Callable[[Array], Array], root: Float[Array, " k"], inverse: Array, order: int
) -> Float[Array, " k"]:
    """As `implicit_root` up to that order, given the `inverse` of the equation's Jacobian.

    A batch of equations with one Jacobian then needs no matrix for each.
    """
    return _root(partial(_solve_by_chord, order), Staged(equation, root), root, inverse)


def implicit_roots(
    equations: Callable[[Array], Array], roots: Float[Array, "m *p"]
) -> Float[Array, "m *p"]:
    """As `implicit_root`, where equation i involves root i alone."""
    return _root(_solve_separate, Staged(equations, roots), roots, None)


def _solve_coupled(equation: Staged, root: Array, change: Array, factor: Array) -> Array:
    # One inverse serves a whole batch of changes.
    return factor * _dot(jnp.linalg.inv(jax.jacfwd(equation)(root)), change)


def _solve_by_chord(
    order: int, equation: Staged, root: Array, change: Array, inverse: Array
) -> Array:
    step = _dot(inverse, change)
    # Each round leaves the value as it is, and makes one more of its derivatives right.
    for _ in range(order - 1):
        step += _dot(inverse, change - jax.jvp(equation, (root,), (step,))[1])
    return step


def _solve_separate(equations: Staged, roots: Array, change: Array, _: None) -> Array:
    if roots.ndim == 1:
        return change / derivative(equations)(roots)
    blocks = jax.jacfwd(lambda shift: equations(roots + shift[None]))(jnp.zeros_like(roots[0]))
    return (jnp.linalg.inv(blocks) * change[:, None]).sum(axis=2)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _root(solve: Callable, equation: Staged, root: Array, given: Array | None) -> Array:
    return root


@partial(_root.defjvp, symbolic_zeros=True)
def _(solve: Callable, primals: Any, tangents: Any) -> tuple[Array, Array]:
    equation, _, given = primals
    root = _root(solve, *primals)
    at, leaves, moving = _moving(equation, tangents[0])
    if not moving:
        return root, jnp.zeros_like(root)
    _, change = jax.jvp(lambda moved: at(moved, root), (leaves,), (moving,))
    return root, -solve(equation, root, change, given)


def by_jacobian(
    function: Callable[..., Array],
    offsets: Float[Array, "rows z"] | None = None,
    value: Array | None = None,
    sequential: bool = False,
) -> Array:
    """`function()`, differentiated by forming its Jacobian in what it closes over.

    If k numbers move, a batch of m directions then costs k evaluations, not m, at every order.
    The function is only ever differentiated in forward mode, so it may hold any loop.

    Args:
        function: Of no argument, or of one row of the offsets.
        offsets: Rows that are 0 in value but not in their derivatives. The result has one entry
            for each, and they too share one Jacobian.
        value: The function's value, if it is known already.
        sequential: Under `vmap`, evaluate one case at a time.
    """
    zero = [] if offsets is None else [jnp.zeros(offsets.shape[1], offsets.dtype)]
    leaves, form = jax.tree.flatten((Staged(function, *zero), zero))

    def flat(leaves: list) -> Array:
        staged, zero = jax.tree.unflatten(form, leaves)
        return staged(*zero)

    return _call(_Tensor(flat, sequential), leaves, offsets, value)


def without_derivatives(function: Callable[[], PyTree]) -> PyTree:
    """`function()`, which is never differentiated, and under `vmap` takes one case at a time."""
    leaves, form = jax.tree.flatten(Staged(function))
    run = sequential_vmap(jax.jit(lambda leaves: jax.tree.unflatten(form, leaves)()))
    return run(jax.lax.stop_gradient(leaves))


@jax.custom_jvp
def with_value(tree: PyTree, value: PyTree) -> PyTree:
    """`value`, which `tree` equals, with the derivatives of `tree`.

    It keeps what follows out of a batch that only the derivatives depend on.
    """
    return value


with_value.defjvp(lambda primals, tangents: (with_value(*primals), tangents[0]))


def up_to_order(order: int, tree: PyTree, message: str) -> PyTree:
    """`tree` itself, but that a derivative beyond that order raises `NotImplementedError`."""

    @jax.custom_jvp
    def guard(x: Array) -> Array:
        return x

    @guard.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        if order == 0:
            raise NotImplementedError(message)
        return up_to_order(order - 1, primals[0], message), tangents[0]

    return jax.tree.map(guard, tree)


class _Tensor:
    """A function that remembers its Jacobians, so that each is traced once and can be shared."""

    def __init__(self, function: Callable[[list], Array], sequential: bool) -> None:
        self.function, self.sequential = function, sequential
        # Each `vmap` calls the function again, and the inner `jit` spares tracing it again.
        self.call = jax.jit(sequential_vmap(jax.jit(function)) if sequential else function)
        self.expanded = cache(self._expanded)

    def _expanded(self, moving: tuple[int, ...]) -> "_Tensor":
        """Along a new last axis, the value and then the Jacobian in those leaves.

        The Jacobian needs nearly all of the value's code, which is then not compiled twice.
        """

        def expanded(leaves: list) -> Array:
            point, unravel = ravel_pytree({i: leaves[i] for i in moving})

            def at(point: Array) -> Array:
                moved = unravel(point)
                return self.function([moved.get(i, leaf) for i, leaf in enumerate(leaves)])

            value, jacobian = value_and_jacobian(at)(point)
            return jnp.concatenate([value[..., None], jacobian], axis=-1)

        return _Tensor(expanded, self.sequential)


def _fused_dot(table: Float[Array, "... z"], direction: Float[Array, " z"]) -> Array:
    """For a batch of small tables, which XLA would transpose for a true product."""
    return jax.vmap(jnp.multiply, (-1, 0))(table, direction).sum(axis=0)


def _value_in(table: Array) -> Array:
    """`_call` and its rule must both end here, which puts any batch axis first.

    JAX does not check that the two agree on that axis, and would silently transpose a result.
    """
    return jax.lax.squeeze(table[..., :1], [-1])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _call(tensor: _Tensor, leaves: list, offsets: Array | None, value: Array | None) -> Array:
    value = tensor.call(leaves) if value is None else value
    rows = () if offsets is None else (len(offsets),)
    return _value_in(jnp.broadcast_to(value[..., None], (*rows, *value.shape, 1)))


@partial(_call.defjvp, symbolic_zeros=True)
def _(tensor: _Tensor, primals: Any, tangents: Any) -> tuple[Array, Array]:
    leaves, offsets, _ = primals
    moving = {i: t.ravel() for i, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero)}
    if offsets is not None:
        moving = {i: jnp.broadcast_to(t, (len(offsets), t.size)) for i, t in moving.items()}
        if not isinstance(tangents[1], SymbolicZero):
            moving[len(leaves) - 1] = tangents[1]
    if not moving:
        value = _call(tensor, *primals)
        return value, jnp.zeros_like(value)
    table = _call(tensor.expanded(tuple(moving)), leaves, offsets, None)
    direction = jnp.concatenate(list(moving.values()), axis=-1)
    times = _dot if offsets is None else jax.vmap(_fused_dot)
    return _value_in(table), times(table[..., 1:], direction)
