"""What a computation was made from, as text that another process can compare with its own."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from jaxgkm._numerics.devices import from_each_host, host_count
from jaxgkm._numerics.staging import ScalarFunction, Staged

# From the path to each setting, such as "methods['a'].penalty.delta", to its value.
type Recipe = dict[str, str]

_MOST_NUMBERS, _MOST_LINES = 9, 8


def recipe_of(settings: dict[str, Any]) -> Recipe:
    return dict(entry for path, value in settings.items() for entry in _entries(path, value))


def _entries(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, ScalarFunction):
        yield from _entries(path, value.staged())
    elif isinstance(value, Staged):
        yield path, f"function {digest(_steps(value.structure.jaxpr, value.constants))}"
    elif dataclasses.is_dataclass(value):
        yield path, type(value).__name__
        for field in dataclasses.fields(value):
            yield from _entries(f"{path}.{field.name.lstrip('_')}", getattr(value, field.name))
        yield from _entries(f"{path}.code", getattr(value, "_users_code", None))
    elif isinstance(value, tuple | list):
        for i, item in enumerate(value):
            yield from _entries(f"{path}[{i}]", item)
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        yield path, _array_text(value)
    # Left out, so that an option added later, with the default None, changes no recipe.
    elif value is not None:
        yield path, _without_addresses(value)


def _array_text(value: Any) -> str:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return f"{jax.random.key_impl(value)} {_array_text(jax.random.key_data(value))}"
    array = np.asarray(value)
    if array.size <= _MOST_NUMBERS:
        return repr(array.tolist())
    return f"array {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def _without_addresses(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))


def _steps(jaxpr: Jaxpr, constants: Iterable[Any] = ()) -> Iterator[str]:
    """A program's operations and numbers, without the names of its functions."""
    index = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(atom: Any) -> str:
        return _array_text(atom.val) if isinstance(atom, Literal) else f"#{index[atom]}"

    yield from map(_array_text, constants)
    for eqn in jaxpr.eqns:
        yield " ".join([eqn.primitive.name, *map(name, eqn.invars)])
        for key, value in sorted(eqn.params.items()):
            bodies = list(jaxprs_in_params({key: value}))
            for body, closed in zip(bodies, jax.tree.leaves(value), strict=False):
                yield from _steps(body, getattr(closed, "consts", ()))
            # The rest of a call's parameters are bookkeeping, which varies with JAX's version.
            if not bodies and value is not None and not _is_call(eqn.primitive.name):
                yield _without_addresses(value)
        index.update({var: len(index) + i for i, var in enumerate(eqn.outvars)})
    yield from map(name, jaxpr.outvars)


def _is_call(primitive: str) -> bool:
    return primitive == "jit" or primitive.endswith("_call")


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]


def differences(old: Recipe, new: Recipe) -> list[str]:
    """A line for each setting that differs, but none for the parts of one that does."""
    paths = [path for path in old | new if old.get(path) != new.get(path)]
    changed = set(paths)
    lines = [
        f"{path} was {old.get(path)}, and is now {new.get(path)}"
        for path in paths
        if changed.isdisjoint(path[: part.start()] for part in re.finditer(r"[.\[]", path))
    ]
    rest = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + [f"and {rest} more"] * (rest > 0)


def require_same_on_each_host(verb: str, settings: dict[str, Any]) -> None:
    """Hosts that were given different jobs would otherwise pool their results."""
    if host_count() == 1:
        return
    texts = (map(str, recipe_of({name: value}).items()) for name, value in settings.items())
    codes = from_each_host(np.array([int(digest(text), 16) for text in texts], np.uint64))
    if unequal := [name for name, own in zip(settings, codes.T, strict=True) if np.ptp(own)]:
        raise ValueError(
            f"the processes share one call of {verb}, but differ in {', '.join(unequal)}; give all"
            " the same, or let each work alone under jax.default_device(jax.local_devices()[0])"
        )
