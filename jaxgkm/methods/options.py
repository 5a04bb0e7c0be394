"""The options that methods share: how much to trim, and how long to search."""

import math
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import concrete, machine_epsilon


def as_alpha(alpha: Any) -> Any:
    alpha = checks.as_number("alpha", alpha)
    return checks.require("alpha", alpha, lambda a: (a >= 0) & (a < 1), "in [0, 1)")


def as_limits(n_starts: Any, max_iter: Any, tol: Any) -> tuple[int | None, int | None, Any]:
    """None stands for a default."""
    if tol is not None:
        tol = checks.require("tol", checks.as_number("tol", tol), lambda t: t >= 0, "at least 0")
    return (
        None if n_starts is None else checks.as_count("n_starts", n_starts, 1),
        None if max_iter is None else checks.as_count("max_iter", max_iter, 0),
        tol,
    )


def most_steps(max_iter: int | None) -> np.int32:
    """Of a run on data."""
    return np.int32(1000 if max_iter is None else min(max_iter, 2**31 - 1))


def floor_of_share(share: Any, n: Any) -> Any:
    """The share is the decimal that was typed, so 0.07 of 500 rows is 35."""
    known = concrete(share)
    if known is None or not isinstance(n, int):
        return jnp.floor(n * share * (1 + 2 * machine_epsilon()))
    return float(math.floor(Fraction(str(known)) * n))


def trimming(alpha: Any, n_trimmed: int | None, n: int, weights: Any) -> tuple[Any, Any]:
    """The share of the weight to trim, and the weight; one of them is 0."""
    if weights is None:
        return 0.0, float(n_trimmed) if n_trimmed else floor_of_share(alpha, n)
    known, count = concrete(weights), n_trimmed or 0
    if count and known is not None and (count >= known.sum(axis=-1)).all():
        raise ValueError(f"n_trimmed must be less than the total weight, but is {count}")
    return alpha, float(count)


def trimmed_share(alpha: Any, n_trimmed: int | None, n: int, weights: Any) -> Any:
    """Both of those, as one share."""
    alpha, count = trimming(alpha, n_trimmed, n, weights)
    return alpha + count / (n if weights is None else weights.sum())
