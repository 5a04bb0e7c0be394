"""Users' functions as pytrees, so that compiled code can take them as arguments.

As a static argument of `jit`, a fresh lambda compiles anew, and a function whose closure has
changed silently gives the old answer. So a function is traced on every call, and split into its
structure, which keys the compiled code, and its numbers, which are ordinary leaves.
"""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import Array, PyTree

from jaxgkm._numerics.jaxprs import Apply, bind, evaluate, without_dead_code
from jaxgkm._numerics.modules import Module


def is_float(value: Any) -> bool:
    """Whether this is a Python float, or an array or a type of floats."""
    if hasattr(value, "dtype"):
        return jnp.issubdtype(value.dtype, jnp.floating)
    return isinstance(value, float)


def _is_number(atom: Any, eqn: JaxprEqn) -> bool:
    # An exponent stays a constant: the derivative in it is NaN for a negative base.
    return isinstance(atom, Literal) and is_float(atom.aval) and eqn.primitive.name != "pow"


class _Structure:
    """A jaxpr that equals any other which differs from it only in its numbers."""

    def __init__(self, jaxpr: Jaxpr, owner: Callable) -> None:
        self.jaxpr = jaxpr
        self.owner = owner  # Held so that its id is not reused.

    @cached_property
    def key(self) -> Hashable:
        jaxpr = self.jaxpr
        index = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        key: list[Hashable] = [tuple(var.aval for var in index)]

        def name(atom: Any) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, np.asarray(atom.val).tobytes()
            return index[atom]

        for eqn in jaxpr.eqns:
            inputs = (a.aval if _is_number(a, eqn) else name(a) for a in eqn.invars)
            key.append((eqn.primitive, self._parameters(eqn), *inputs))
            index.update({var: len(index) + i for i, var in enumerate(eqn.outvars)})
        return (*key, *map(name, jaxpr.outvars))

    def _parameters(self, eqn: JaxprEqn) -> Hashable:
        # JAX reuses the body of a `jit`, but builds those of loops and custom rules afresh.
        if eqn.primitive.name != "jit" and any(True for _ in jaxprs_in_params(eqn.params)):
            return id(self.owner), str(eqn)
        return tuple(eqn.params.items())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Structure) and self.key == other.key)


def _number(literal: Any) -> np.ndarray:
    return np.asarray(literal.val, literal.aval.dtype)


def _as_type_of(atom: Any, value: Any) -> Any:
    return value if value.dtype == atom.aval.dtype else value.astype(atom.aval.dtype)


class Staged(Module):
    """A traced function: callable on arguments shaped like those that it was traced on."""

    constants: list[Any]
    numbers: list[Any]
    structure: _Structure = eqx.field(static=True)
    outputs: Any = eqx.field(static=True)

    def __init__(self, function: Callable, *like: PyTree, owner: Callable | None = None) -> None:
        """Trace `function`; `owner` is the user's function, if `function` only wraps it."""
        # The lambda is new each time, which bypasses JAX's cache of traces.
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*like)
        jaxpr = without_dead_code(closed.jaxpr)
        self.constants = list(closed.consts)
        self.numbers = [
            _number(atom) for eqn in jaxpr.eqns for atom in eqn.invars if _is_number(atom, eqn)
        ]
        self.structure = _Structure(jaxpr, owner or function)
        self.outputs = jax.tree.structure(shapes)

    def __call__(self, *args: PyTree, apply: Apply = bind) -> PyTree:
        jaxpr, numbers = self.structure.jaxpr, iter(self.numbers)

        def with_numbers(eqn: JaxprEqn, operands: list) -> list:
            pairs = zip(eqn.invars, operands, strict=True)
            return apply(
                eqn, [_as_type_of(a, next(numbers)) if _is_number(a, eqn) else v for a, v in pairs]
            )

        variables = [*jaxpr.constvars, *jaxpr.invars]
        inputs = map(_as_type_of, variables, [*self.constants, *jax.tree.leaves(args)], strict=True)
        results = evaluate(jaxpr, list(inputs), with_numbers)
        return self.outputs.unflatten([jnp.asarray(result) for result in results])


class ScalarFunction(Module):
    """A user's function of one number, which is staged when a computation starts."""

    function: Callable[[Array], PyTree] = eqx.field(static=True)

    def __init__(self, function: Callable[[Array], PyTree]) -> None:
        # `partial` makes any callable hashable, even one that holds arrays.
        self.function = partial(function)

    def __call__(self, x: Array) -> PyTree:
        return self.function(x)

    def staged(self) -> Staged:
        return Staged(self.function, number_like(), owner=self.function.func)  # type: ignore[attr-defined]


def number_like(*shape: int) -> jax.ShapeDtypeStruct:
    """The type of one number, or of an array of them, in the working precision."""
    return jax.ShapeDtypeStruct(shape, jnp.result_type(float))
