"""Telling XLA where one kernel for the CPU should end and the next begin."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params
from jaxtyping import PyTree

T = TypeVar("T")

# Primitives that call a library, which one kernel cannot: by name, and all of linear algebra.
_CALLS = re.compile("callback|conv_|debug|dot_general|ffi|fft|scatter|sort|top_k")
_ALGEBRA = {value for value in vars(lax.linalg).values() if isinstance(value, Primitive)}


@jax.jit
def _identity(tree: PyTree) -> PyTree:
    return tree


def materialized(tree: PyTree) -> PyTree:
    """Stop XLA from fusing a computation into each of its users, which would repeat it.

    `lax.optimization_barrier` does not do this on the CPU; a call that cannot be inlined does.
    """
    with set_xla_metadata(inlineable="false"):
        return _identity(tree)


def _is_self_contained(jaxpr: Jaxpr) -> bool:
    return not any(
        _CALLS.search(eqn.primitive.name)
        or eqn.primitive in _ALGEBRA
        or not all(map(_is_self_contained, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def in_one_kernel(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, compiled whole if it can be: a small kernel costs less than its call."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)

    inputs = [*traced.consts, *jax.tree.leaves(args)]

    def run(inputs: list) -> T:
        count = len(traced.consts)
        results = jax.core.eval_jaxpr(traced.jaxpr, inputs[:count], *inputs[count:])
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    @jax.jit
    def whole(inputs: list) -> T:
        # XLA aborts on a kernel with an argument that nothing in it reads, so an inner call takes
        # them all. The marks must go no deeper, where they would stop fusion.
        with set_xla_metadata(xla_cpu_small_call=None):
            return unmarked(inputs)

    @jax.jit
    def unmarked(inputs: list) -> T:
        with set_xla_metadata(inlineable=None):
            return run(inputs)

    if not _is_self_contained(traced.jaxpr):
        return run(inputs)
    with set_xla_metadata(inlineable="false", xla_cpu_small_call="true"):
        return whole(inputs)
