"""Reading users' input, with errors that name the argument, its value and the remedy."""

import math
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgkm._numerics import frames
from jaxgkm._numerics.precision import concrete, is_traced, working_dtype

# One number that a module holds: a Python float, a NumPy or JAX array, or a tracer.
type Parameter = Any

MEMORY = (
    2**62 if sys.platform == "win32" else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
)


def as_real(name: str, value: Any) -> Any:
    """A float32 or float64 array. Concrete values stay in NumPy, where they keep their digits."""
    if (frame := frames.as_frame(value)) is not None:
        return _frame_values(name, frame, frames.float_type(value))
    traced = is_traced(value)
    array: Any = jnp.asarray(value) if traced else np.asarray(value)
    if array.dtype.kind == "O" and not any(isinstance(item, str) for item in array.flat):
        try:
            array = array.astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold numbers, with none missing: {error}") from None
    if not (array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}; convert it first")
    if array.dtype.kind in "biu" or array.dtype.itemsize >= 8:
        array = array.astype(working_dtype()) if traced else np.asarray(array, np.float64)
    elif array.dtype != np.float32:
        array = array.astype(np.float32)
    if np.ma.is_masked(value):
        array = np.where(np.ma.getmaskarray(value), np.nan, array)
    # A new view, for the reason given in `precision._prepared_leaves`.
    return array if traced else array.view()


def _frame_values(name: str, frame: Any, dtype: Any) -> np.ndarray:
    """One copy, in which each column stays contiguous."""
    columns = np.empty((math.prod(frame.shape[1:]), len(frame)), dtype)
    for (label, values), copy in zip(frames.numeric_columns(name, frame), columns, strict=True):
        copy[:] = as_real(label, values)
        # A series may hold cut-offs, which can be infinite.
        bad = ~np.isfinite(copy) if frames.is_table(frame) else np.isnan(copy)
        if bad.any():
            raise ValueError(
                f"{label} is {'missing (NaN)' if np.isnan(copy[bad][0]) else 'infinite'} in row"
                f" {bad.argmax()}, counting from 0, and {bad.sum():,} of its {len(bad):,} cells are"
                " not finite; drop those rows, or fill them in"
            )
    return columns.T.reshape(frame.shape)


def require(name: str, value: Any, holds: Callable[[Any], Any], expected: str) -> Any:
    """Return `value`, or raise if `holds` fails. A traced value becomes NaN where it fails."""
    known = concrete(value)
    if known is None:
        return jnp.where(holds(value), value, jnp.nan)
    bad = ~np.asarray(holds(known))
    if bad.any():
        where = np.argwhere(bad)[0].tolist()
        if bad.ndim == 0:
            raise ValueError(f"{name} must be {expected}, but is {known}")
        raise ValueError(
            f"{name} must be {expected}, but {name}{where} is {known[tuple(where)]}"
            f" ({bad.sum()} of {bad.size} values fail)"
        )
    return value


def finite(name: str, value: Any) -> Any:
    # A large array gets no copy, unless it fails.
    if (
        isinstance(value, np.ndarray)
        and value.size > 2**16
        and np.isfinite([value.min(), value.max()]).all()
    ):
        return value
    return require(name, value, lambda v: abs(v) < np.inf, "finite (no NaN or infinity)")


def as_number(name: str, value: Any) -> Any:
    """One finite number. A Python number stays one, so that it takes its precision from others."""
    array = as_real(name, value)
    if array.ndim:
        raise ValueError(f"{name} must be one number, but has shape {array.shape}")
    return finite(name, array if hasattr(value, "dtype") else float(array))


def as_positive(name: str, value: Any) -> Any:
    return require(name, as_number(name, value), lambda v: v > 0, "positive")


def probabilities(name: str, value: Any) -> Any:
    return require(name, value, lambda v: (v >= 0) & (v <= 1), "in [0, 1]")


def as_weights(value: Any, count: int, owner: str) -> Any:
    weights = finite("weights", as_real("weights", value))
    if weights.shape != (count,):
        raise ValueError(
            f"weights must have one entry for each of the {count} {owner},"
            f" but has shape {weights.shape}"
        )
    return require("weights", weights, lambda w: w >= 0, "non-negative")


def as_count(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, but is {value!r}")
    return operator.index(value)


def one_of(name: str, value: Any, *choices: Any) -> Any:
    if np.ndim(value) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, but is {value!r}")
    return value


def as_points(name: str, value: Any, axes: int = 1) -> Any:
    """Points along `axes` axes, then their coordinates; on the line that last axis is dropped."""
    array = as_real(name, value)
    if array.ndim not in (axes, axes + 1):
        shapes = "(n,) or (n, p)" if axes == 1 else "(R, n) or (R, n, p)"
        raise ValueError(f"{name} must have shape {shapes}, but has shape {array.shape}")
    if array.size == 0:
        raise ValueError(f"{name} is empty: it has shape {array.shape}")
    return array[..., 0] if array.shape[axes:] == (1,) else array


def point_shape(p: int) -> tuple[int, ...]:
    """A point on the line is a number."""
    return () if p == 1 else (p,)


def as_locations(name: str, value: Any, p: int = 1, columns: frames.Names | None = None) -> Any:
    """One finite point in p dimensions, or m of them along a first axis.

    Of a frame, it takes the `columns` if there are any.
    """
    array, shape = as_real(name, frames.by_name(name, value, columns)), point_shape(p)
    if array.shape != shape:
        array = as_points(name, array) if array.ndim else array
        if array.shape[1:] != shape:
            raise ValueError(
                f"{name} has shape {np.shape(value)}, but the dimension is p = {p}; give one point"
                f" of shape {shape}, or m points of shape (m, {p})"
            )
    return finite(name, array)


def require_same_dimension(**dimensions: int) -> None:
    if len(set(dimensions.values())) > 1:
        each = ", ".join(f"{name} has p = {p}" for name, p in dimensions.items())
        raise ValueError(f"the dimensions must be equal, but {each}")


def require_memory(what: str, size: float, remedy: str) -> None:
    """Refuse work that needs more bytes than the machine has."""
    if size > MEMORY:
        raise ValueError(
            f"{what} would need about {size / 1e9:,.0f} GB of memory, but this machine has"
            f" {MEMORY / 1e9:,.0f} GB; {remedy}"
        )


def as_order(order: Any) -> int:
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, but is {order!r}")
    return int(order)


def as_key(key: Any) -> jax.Array:
    """A typed random key, from either of JAX's kinds of key."""
    dtype = getattr(key, "dtype", None)
    if dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key) or key.shape:
        raise ValueError(f"key must be one JAX key, such as jax.random.key(0), but is {key!r}")
    return key
