"""float64 by default, without touching JAX's global configuration."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

from jaxgkm._numerics.frames import float_type
from jaxgkm._numerics.fusion import outermost_jit
from jaxgkm._numerics.staging import ScalarFunction, is_float

# For loops of small kernels, and code that runs in our own threads: AVX-512 where there is any, and
# no threads of XLA's. Only an outermost `jit` takes compiler options.
ONE_CORE_EACH = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_experimental_ynn_fusion_type": "",
}
# For passes over rows. A sum that XLA does not split into a tree is fused with its terms.
FOR_ROWS = ONE_CORE_EACH | {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}

with jax.core.eval_context():
    _NO_TRANSFORMATION = get_opaque_trace_state()


def working_dtype() -> np.dtype:
    """float64, except under a caller's transformation with x64 off."""
    return jnp.result_type(float)


def machine_epsilon() -> float:
    return float(np.finfo(working_dtype()).eps)


def transforming() -> bool:
    """Whether this code runs under `jit`, `vmap`, `grad` or the like."""
    return get_opaque_trace_state() != _NO_TRANSFORMATION


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def concrete(value: Any) -> np.ndarray | None:
    """The value if it is known now, as it is under a plain `grad`, and otherwise None."""
    if isinstance(value, jax.core.Tracer):
        value = value.to_concrete_value()
    return None if value is None else np.asarray(value)


def detached[T](tree: T) -> T:
    """Like `stop_gradient`, but what is known now stays concrete."""

    def detach(leaf: Any) -> Any:
        known = concrete(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
        return jax.lax.stop_gradient(leaf) if known is None else known

    return jax.tree.map(detach, tree) if transforming() and is_traced(tree) else tree


@contextmanager
def eager_float64() -> Iterator[None]:
    """Evaluate at once and in float64. Both settings belong to the current thread."""
    with jax.core.eval_context(), jax.enable_x64(True):
        yield


def _is_function(node: Any) -> bool:
    return type(node) is ScalarFunction


def _may_be_traced(arguments: tuple[Any, ...]) -> bool:
    # A function may hide tracers in its closure.
    nodes = [*arguments, *jax.tree.leaves(arguments, is_leaf=_is_function)]
    return any(isinstance(node, jax.core.Tracer) or callable(node) for node in nodes)


def _is_float32(arguments: tuple[Any, ...]) -> bool:
    """Whether the arrays and frames passed directly, or else all the arrays, are float32."""

    def sizes(values: Any) -> set[int]:
        arrays = (a for a in values if isinstance(a, np.ndarray | np.generic | jax.Array))
        return {a.dtype.itemsize for a in arrays if is_float(a) and not getattr(a, "weak_type", 0)}

    direct = sizes(arguments) | {np.dtype(t).itemsize for t in map(float_type, arguments) if t}
    return max(direct or sizes(jax.tree.leaves(arguments)), default=8) <= 4


def precise[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Mark a public function: it computes in float64 and returns NumPy arrays.

    With traced arguments the caller's precision applies, since x64 is only safe as the outermost
    scope. float32 input gives float32 results.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        arguments = (*args, *kwargs.values())
        narrow = _is_float32(arguments)

        def finish(leaf: Any) -> Any:
            return leaf.astype(np.float32) if narrow and leaf.dtype == np.float64 else leaf

        if transforming() and _may_be_traced(arguments):
            return jax.tree.map(finish, function(*args, **kwargs))
        with eager_float64():
            return jax.tree.map(lambda a: finish(np.asarray(a)), function(*args, **kwargs))

    return wrapper


def as_numpy(tree: PyTree) -> PyTree:
    return jax.tree.map(np.asarray, tree)


def prepared[T](tree: T) -> T:
    """Stage users' functions, and give all floats one type so that none compiles anew."""
    leaves, form = _prepared_leaves(tree)
    return jax.tree.unflatten(form, leaves)


def _prepared_leaves(tree: PyTree) -> tuple[list, Any]:
    leaves, form = jax.tree.flatten(tree, is_leaf=_is_function)
    if any(map(_is_function, leaves)):
        staged = [leaf.staged() if _is_function(leaf) else leaf for leaf in leaves]
        leaves, form = jax.tree.flatten(jax.tree.unflatten(form, staged))
    dtype = working_dtype()

    def cast(leaf: Any) -> Any:
        if not is_float(leaf):
            return leaf
        if isinstance(leaf, jax.Array):
            return leaf if leaf.dtype == dtype and not leaf.weak_type else leaf.astype(dtype)
        # A new view: JAX remembers an array object in the first precision that it met it in.
        return np.asarray(leaf, dtype).view()

    return list(map(cast, leaves)), form


def run_now[T](jitted: Callable[..., T], *args: Any, **static: Any) -> T:
    """Call a jitted function, at once if its arguments are concrete even while a caller is traced.

    That keeps the search for an optimum out of the batch over contamination points, and lets a
    failure raise.
    """
    with nullcontext() if is_traced(args) else jax.core.eval_context():
        return jitted(*args, **static)


def compiled[T](function: Callable[..., T], options: dict | None = None) -> Callable[..., T]:
    """`jit` with `prepared` arguments, and `run_now`. Keyword arguments are static."""

    # Modules are slow to flatten, so that is done once.
    def flat(leaves: list, *, form: Any, static: tuple) -> T:
        return function(*jax.tree.unflatten(form, leaves), **dict(static))

    flat.__name__ = function.__name__
    nested = jax.jit(flat, static_argnames=("form", "static"))
    outermost = outermost_jit(flat, options or {}, static_argnames=("form", "static"))

    @wraps(function)
    def wrapper(*args: Any, **static: Any) -> T:
        leaves, form = _prepared_leaves(args)
        jitted = nested if is_traced(leaves) else outermost
        return run_now(jitted, leaves, form=form, static=tuple(static.items()))

    return wrapper


def compiled_quadrature[T](function: Callable[..., T]) -> Callable[..., T]:
    """`compiled`, for a function whose time goes on small blocks of nodes."""
    return compiled(function, ONE_CORE_EACH)
