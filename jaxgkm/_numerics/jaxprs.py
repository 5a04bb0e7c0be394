"""Running a traced program equation by equation, and splitting off what a loop need not repeat."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

Apply = Callable[[JaxprEqn, list], list]

# Primitives that only call a body, with the name of the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class _Part(NamedTuple):
    """Some of a jaxpr's equations."""

    invars: Sequence[Any]
    eqns: Sequence[JaxprEqn]
    outvars: Sequence[Any]
    constvars: Sequence[Any] = ()


def bind(eqn: JaxprEqn, operands: list) -> list:
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def evaluate(jaxpr: Jaxpr | _Part, inputs: Sequence[Any], apply: Apply = bind) -> list:
    """Run a jaxpr on its constants and then its arguments, with `apply` for each equation."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def inlining(apply: Apply) -> Apply:
    """Use `apply` inside calls too. Their custom derivatives are lost."""

    def inside(eqn: JaxprEqn, operands: list) -> list:
        if eqn.primitive.name not in _CALLS:
            return apply(eqn, operands)
        body = eqn.params[_CALLS[eqn.primitive.name]]
        return evaluate(body.jaxpr, [*body.consts, *operands], inside)

    return inside


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """XLA would drop it too, but only after it had been differentiated."""
    needed, kept = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return jaxpr.replace(eqns=kept[::-1])


def _without_repeats() -> Apply:
    seen: dict[Hashable, tuple[list, list]] = {}

    def name(value: Any) -> Hashable:
        if isinstance(value, jax.core.Tracer) or np.size(value) > 1:
            return id(value)
        return jax.typeof(value), np.asarray(value).tobytes()

    def apply(eqn: JaxprEqn, operands: list) -> list:
        key = eqn.primitive, tuple(eqn.params.items()), *map(name, operands)
        if eqn.effects or key not in seen:
            # The operands are held so that their ids are not reused.
            seen[key] = operands, bind(eqn, operands)
        return seen[key][1]

    return apply


def hoisted(function: Callable[[Array], PyTree], like: jax.ShapeDtypeStruct) -> Partial:
    """Do now, and once each, the steps of `function` that do not depend on its argument.

    The result does the rest. It is a pytree, so a `jit` can return it, but has no derivative.
    """
    nested, shapes = jax.make_jaxpr(function, return_shape=True)(like)
    flat = jax.make_jaxpr(
        lambda x: evaluate(nested.jaxpr, [*nested.consts, x], inlining(_without_repeats()))
    )(like)
    jaxpr, outputs = without_dead_code(flat.jaxpr), jax.tree.structure(shapes)
    varying, now, later = set(map(id, jaxpr.invars)), [], []
    for eqn in jaxpr.eqns:
        if varying.isdisjoint(map(id, eqn.invars)):
            now.append(eqn)
        else:
            later.append(eqn)
            varying.update(map(id, eqn.outvars))
    used = [*(atom for eqn in later for atom in eqn.invars), *jaxpr.outvars]
    kept = [*dict.fromkeys(a for a in used if not isinstance(a, Literal) and id(a) not in varying)]
    remainder = _Part([*kept, *jaxpr.invars], later, jaxpr.outvars)

    def rest(known: list, x: Array) -> PyTree:
        return jax.tree.unflatten(outputs, evaluate(remainder, [*known, x]))

    return Partial(rest, evaluate(_Part(jaxpr.constvars, now, kept), flat.consts))
