"""Telling XLA where one kernel should end and the next begin."""

import re
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params
from jaxtyping import PyTree

from jaxgkm._numerics.code_space import make_room_to_compile
from jaxgkm._numerics.devices import on_cpu

# Primitives that call a library, which one kernel cannot: by name, and all of linear algebra.
_CALLS = re.compile("callback|conv_|debug|dot_general|ffi|fft|scatter|sort|top_k")
_ALGEBRA = {value for value in vars(lax.linalg).values() if isinstance(value, Primitive)}
# Whether the program being traced will be compiled with XLA's own kernels for its sums.
_OWN_KERNELS = jax.make_user_context(False)


@jax.jit
def _identity(tree: PyTree) -> PyTree:
    return tree


def materialized(tree: PyTree) -> PyTree:
    """Stop XLA from fusing a computation into each of its users, which would repeat it.

    That is slow, and the copies may round differently, so that a key is not equal to itself. The
    barrier does not do this on the CPU; a call that cannot be inlined does.
    """
    # The call is valid anywhere, and quicker to trace than a choice.
    if on_cpu():
        return _through_a_call(tree)
    return lax.platform_dependent(tree, cpu=_through_a_call, default=lax.optimization_barrier)


def _through_a_call(tree: PyTree) -> PyTree:
    with set_xla_metadata(inlineable="false"):
        return _identity(tree)


def _is_self_contained(jaxpr: Jaxpr) -> bool:
    return not any(
        _CALLS.search(eqn.primitive.name)
        or eqn.primitive in _ALGEBRA
        or not all(map(_is_self_contained, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def outermost_jit[T](function: Callable[..., T], options: dict, **static: Any) -> Callable[..., T]:
    """`jit` with compiler options, which only a call on concrete arguments may have."""

    @wraps(function)
    def traced(*args: Any, **kwargs: Any) -> T:
        make_room_to_compile()
        with _OWN_KERNELS("xla_cpu_experimental_ynn_fusion_type" in options):
            return function(*args, **kwargs)

    return jax.jit(traced, compiler_options=options, **static)


def in_one_kernel[T](function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, compiled whole if it can be: a small kernel costs less than its call.

    It cannot be under a caller's `jit`, where XLA may hand any sum to a library.
    """
    if not (_OWN_KERNELS.value and on_cpu()):
        return function(*args)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    run = partial(jax.core.eval_jaxpr, traced.jaxpr)
    run = partial(as_one_kernel, run) if _is_self_contained(traced.jaxpr) else run
    results = run(traced.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def as_one_kernel[T](function: Callable[..., T], *args: Any) -> T:
    """The same for a function that is known to call no library, and closes over nothing."""

    @jax.jit
    def whole(args: tuple) -> T:
        # XLA aborts on a kernel with an argument that nothing in it reads, so an inner call takes
        # them all. The marks must go no deeper, where they would stop fusion.
        with set_xla_metadata(xla_cpu_small_call=None):
            return unmarked(args)

    @jax.jit
    def unmarked(args: tuple) -> T:
        with set_xla_metadata(inlineable=None):
            return function(*args)

    with set_xla_metadata(inlineable="false", xla_cpu_small_call="true"):
        return whole(args)
