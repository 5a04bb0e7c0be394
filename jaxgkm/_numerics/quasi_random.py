"""Quasi-random points and directions, and the error of a result that rests on them."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array, ArrayLike, Float, PyTree
lazy from scipy.stats import qmc

from jaxgkm._numerics.precision import is_traced, machine_epsilon, working_dtype
from jaxgkm._numerics.staging import is_float
from jaxgkm._numerics.status import warn

_REPLICATES = 4
# Student's t with three degrees of freedom is within this of 0 in 99% of cases.
_COVERAGE = 5.84


@cache
def _sobol_bits(count: int, dimension: int) -> np.ndarray:
    return (qmc.Sobol(dimension, seed=0).random(count) * 2**23).astype(np.uint32)


def sobol(count: int, dimension: int, scramble: ArrayLike | None = None) -> Float[Array, "n d"]:
    """Points spread evenly in the open unit cube. Each `scramble` gives an independent set."""
    bits = jnp.asarray(_sobol_bits(count, dimension).copy())
    if scramble is not None:
        bits ^= jax.random.bits(jax.random.key(scramble), (1, dimension), np.uint32) >> 9
    return (bits.astype(working_dtype()) + 0.5) / 2**23


def to_sphere(cube: Float[Array, "n d"]) -> Float[Array, "n d"]:
    return _normalised(ndtri(cube))


def balanced(directions: Float[Array, "n d"]) -> Float[Array, "2*n d"]:
    """Nearby directions and their opposites, which average every cubic as the sphere does."""

    def whiten(_: int, u: Array) -> Array:
        root = jnp.linalg.cholesky(jnp.matmul(u.T, u, precision="highest"))
        return _normalised(lax.linalg.triangular_solve(root, u, lower=True, transpose_a=True))

    # Tyler's iteration, whose fixed point has a scatter matrix that is a multiple of I.
    u = lax.fori_loop(0, 40, whiten, directions)
    return jnp.concatenate([u, -u])


def _normalised(x: Array) -> Array:
    return x / jnp.linalg.norm(x, axis=1, keepdims=True)


@dataclass
class _Replicate:
    index: int
    used: bool = False


_CURRENT: contextvars.ContextVar[_Replicate | None] = contextvars.ContextVar("run", default=None)


def peek_scramble() -> np.int32:
    return np.int32((_CURRENT.get() or _Replicate(0)).index)


def current_scramble() -> np.int32:
    """The scramble for an integral that may rest on it, which is then replicated."""
    (_CURRENT.get() or _Replicate(0)).used = True
    return peek_scramble()


def is_quasi_random() -> bool:
    """Whether the computation in hand has used a scramble."""
    return (_CURRENT.get() or _Replicate(0)).used


def replicates(compute: Callable[[], PyTree], even_if_traced: bool = False) -> list[PyTree] | None:
    """`compute()` under each scramble, or just once if none matters.

    Inside another such call it returns None, since the outermost one repeats everything.
    """
    if _CURRENT.get() is not None:
        return None
    results: list[PyTree] = []
    for index in range(_REPLICATES):
        token = _CURRENT.set(replicate := _Replicate(index))
        try:
            results.append(compute())
        finally:
            _CURRENT.reset(token)
        if not replicate.used:
            break
        if is_traced(results):
            if not even_if_traced:
                break
        elif index == 1 and _relative(results[0], spread(results)) < machine_epsilon() ** 0.45:
            return results[:1]
    return results


def spread(results: list[PyTree]) -> PyTree:
    """A bound, at about 99%, on the error of any one of the results."""

    def bound(*values: Any) -> Any:
        if not is_float(values[0]):
            return None
        mean = sum(values) / len(values)
        squares = sum((value - mean) ** 2 for value in values)
        return _COVERAGE * (squares / max(len(values) - 1, 1)) ** 0.5

    return jax.tree.map(bound, *results)


def _largest(tree: PyTree) -> float:
    return max(np.abs(leaf).max() for leaf in jax.tree.leaves(tree) if is_float(leaf))


def _relative(value: PyTree, error: PyTree) -> float:
    return _largest(error) / max(_largest(value), np.finfo(float).tiny)


def with_error(compute: Callable[[], PyTree], return_error: bool) -> PyTree:
    """`compute()`, averaged over scrambles. Its error is returned beside it, or else warned of."""
    results = replicates(compute, even_if_traced=return_error) or [compute()]
    count, value = len(results), results[0]
    if count > 1:
        value = jax.tree.map(lambda *values: sum(values) / count, *results)
    elif not return_error:
        return value
    error = jax.tree.map(lambda bound: bound / count**0.5, spread(results))
    if return_error:
        return value, error
    warn(
        "this integral has too many dimensions for a Gauss rule, so it was taken by quasi-Monte"
        f" Carlo, with an error of up to about {_largest(error):.1g}; pass return_error=True to"
        " get that too"
    )
    return value
