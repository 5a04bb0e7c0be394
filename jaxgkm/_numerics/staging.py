"""Users' functions as pytrees, so that compiled code can take them as arguments.

As a static argument of `jit`, a fresh lambda compiles anew, and a function whose closure has
changed silently gives the old answer. So a function is traced on every call, and split into its
structure, which keys the compiled code, and its numbers, which are ordinary leaves.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import Array, PyTree

# Where the operands of one of these are equal, a function may jump or kink.
_SWITCHES = frozenset({"lt", "le", "gt", "ge", "min", "max", "abs", "sign"})
# Primitives that only call a body, with the name of the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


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


def _without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """XLA would drop it too, but only after it had been differentiated."""
    needed, kept = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return jaxpr.replace(eqns=kept[::-1])


def _evaluate(
    jaxpr: Jaxpr,
    inputs: Sequence[Any],
    numbers: Iterator[Any] | None = None,
    gaps: list[Array] | None = None,
) -> list[Any]:
    """Run a jaxpr with `numbers` for its literals, adding each switch's gap to `gaps`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        operands = [
            _as_type_of(a, next(numbers)) if numbers and _is_number(a, eqn) else read(a)
            for a in eqn.invars
        ]
        if gaps is not None and name in _SWITCHES and is_float(operands[0]):
            gaps.append(jnp.ravel(operands[0] - sum(operands[1:])))
        if gaps is not None and name in _CALLS:
            body = eqn.params[_CALLS[name]]
            results = _evaluate(body.jaxpr, [*body.consts, *operands], gaps=gaps)
        else:
            result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            results = result if eqn.primitive.multiple_results else [result]
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _number(literal: Any) -> np.ndarray:
    return np.asarray(literal.val, literal.aval.dtype)


def _as_type_of(atom: Any, value: Any) -> Any:
    return value if value.dtype == atom.aval.dtype else value.astype(atom.aval.dtype)


class Staged(eqx.Module):
    """A traced function: callable on arguments shaped like those that it was traced on."""

    constants: list[Any]
    numbers: list[Any]
    structure: _Structure = eqx.field(static=True)
    outputs: Any = eqx.field(static=True)

    def __init__(self, function: Callable, *like: PyTree, owner: Callable | None = None) -> None:
        """Trace `function`; `owner` is the user's function, if `function` only wraps it."""
        # The lambda is new each time, which bypasses JAX's cache of traces.
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*like)
        jaxpr = _without_dead_code(closed.jaxpr)
        self.constants = list(closed.consts)
        self.numbers = [
            _number(atom) for eqn in jaxpr.eqns for atom in eqn.invars if _is_number(atom, eqn)
        ]
        self.structure = _Structure(jaxpr, owner or function)
        self.outputs = jax.tree.structure(shapes)

    def __call__(self, *args: PyTree, gaps: list[Array] | None = None) -> PyTree:
        jaxpr = self.structure.jaxpr
        variables = [*jaxpr.constvars, *jaxpr.invars]
        inputs = map(_as_type_of, variables, [*self.constants, *jax.tree.leaves(args)])
        results = _evaluate(jaxpr, list(inputs), iter(self.numbers), gaps)
        return self.outputs.unflatten([jnp.asarray(result) for result in results])


class ScalarFunction(eqx.Module):
    """A user's function of one number, which is staged when a computation starts."""

    function: Callable[[Array], PyTree] = eqx.field(static=True)

    def __init__(self, function: Callable[[Array], PyTree]) -> None:
        # `partial` makes any callable hashable, even one that holds arrays.
        self.function = partial(function)

    def __call__(self, x: Array) -> PyTree:
        return self.function(x)

    def staged(self) -> Staged:
        return Staged(self.function, number_like(), owner=self.function.func)  # type: ignore[attr-defined]


def number_like() -> jax.ShapeDtypeStruct:
    """The type of one number in the working precision."""
    return jax.ShapeDtypeStruct((), jnp.result_type(float))


def switch_gaps(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Return x ↦ the differences that `function` compares with zero; it may kink at their roots."""
    staged = Staged(function, number_like())

    def gaps_at(x: Array) -> Array:
        gaps = [jnp.zeros(0, x.dtype)]
        staged(x, gaps=gaps)
        return jnp.concatenate(gaps)

    return gaps_at
