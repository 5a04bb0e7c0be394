"""Floats that are not negative, as integers in the same order.

XLA's `argmin` and `sort` are slow on the CPU. But an index can ride in a key's last bits, which
costs the value as many bits, and a quantile can be found by counting.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxgkm._numerics.precision import machine_epsilon, working_dtype
from jaxgkm._numerics.spans import over_span

# Guesses that the search for a cut makes before every other one is a bisection.
_FREE_GUESSES = 6


def as_keys(values: Float[Array, "..."]) -> Int[Array, "..."]:
    return lax.bitcast_convert_type(values, np.dtype(f"i{values.dtype.itemsize}"))


def as_values(keys: Int[Array, "..."]) -> Float[Array, "..."]:
    return lax.bitcast_convert_type(keys, np.dtype(f"f{keys.dtype.itemsize}"))


def _mask(count: int) -> int:
    return (1 << (count - 1).bit_length()) - 1


def tagged(values: Float[Array, "..."], index: Any, count: int) -> Int[Array, "..."]:
    """Keys that carry an index below `count`."""
    return (as_keys(values) & ~_mask(count)) | index


def value_of(keys: Int[Array, "..."], count: int) -> Float[Array, "..."]:
    return as_values(keys & ~_mask(count))


def index_of(keys: Int[Array, "..."], count: int) -> Int[Array, "..."]:
    return keys & _mask(count)


def power_of_two(value: Float[Array, "..."]) -> Float[Array, "..."]:
    """The value rounded down to one, within the range where its reciprocal is normal too."""
    info = np.finfo(value.dtype)
    value = jnp.clip(value, 4 * info.tiny, info.max / 8)
    return as_values(as_keys(value) >> info.nmant << info.nmant)


def mass(chosen: Array, weights: Float[Array, " n"] | None) -> Float[Array, ""]:
    if weights is None:
        # As wide as the keys were, so that the vector lanes match.
        return chosen.sum(dtype=np.int32).astype(working_dtype())
    return jnp.where(chosen, weights, 0).sum(dtype=working_dtype())


class Cut(NamedTuple):
    edge: Int[Array, ""]  # the largest key that is kept, at least in part
    spare: Float[Array, ""]  # the mass to take from the rows that have that key


class _Bracket(NamedTuple):
    low: Int[Array, ""]
    high: Int[Array, ""]
    excess_at_high: Float[Array, ""]
    trial: Int[Array, ""]
    previous: Int[Array, ""]
    excess: Float[Array, ""]  # at `previous`
    slope: Float[Array, ""]  # keys for each unit of mass
    passes: Int[Array, ""]


def upper_cut(
    keys: Int[Array, "*tiles n"],
    weights: Float[Array, "*tiles n"] | None,
    budget: Array,
    guess: Array,
    span: Any = None,
) -> Cut:
    """Where to cut off the largest keys so as to drop the mass `budget`, by the secant method.

    Without weights each row has mass 1. A row of weight 0 must have the key 0. With a `span`, only
    those tiles count.
    """
    real, unsigned = working_dtype(), np.dtype(f"u{keys.dtype.itemsize}")
    top = np.iinfo(keys.dtype).max
    # Where the budget is just some rows' weight, rounding must not keep a speck of them.
    hair = 0.5 if weights is None else cut_slack(weights) * budget

    def narrow(bracket: _Bracket) -> _Bracket:
        trial = bracket.trial
        beyond = over_span(lambda a, w: mass(a > trial, w), (keys, weights), span, jnp.add, 0.0)
        excess = beyond - budget
        too_low = excess > hair

        def least_gap(keys: Array) -> Array:
            # Keys on the wrong side wrap round to huge gaps.
            gaps = jnp.where(too_low, keys - trial - 1, trial - keys)
            return lax.bitcast_convert_type(gaps, unsigned).min()

        gap = over_span(least_gap, (keys,), span, jnp.minimum, ~unsigned.type(0)).astype(keys.dtype)
        high = jnp.where(too_low, bracket.high, trial - gap)
        low = jnp.where(too_low, trial + 1 + gap, jnp.where(excess >= -hair, high, bracket.low))

        secant = (trial - bracket.previous).astype(real) / (bracket.excess - excess)
        slope = jnp.where(excess == bracket.excess, 3 * bracket.slope, secant)
        slope = jnp.where(bracket.passes == 0, bracket.slope, slope)
        aim = trial.astype(real) + excess * slope
        trusted = (aim >= low.astype(real) - slope) & (aim <= high.astype(real) + slope)
        trusted &= (bracket.passes < _FREE_GUESSES) | (bracket.passes % 2 == 0)
        following = jnp.where(trusted, aim.astype(keys.dtype), low + ((high - low) >> 1))
        following = jnp.clip(following, low, high - 1)
        at_high = jnp.where(too_low, bracket.excess_at_high, excess)
        return _Bracket(low, high, at_high, following, trial, excess, slope, bracket.passes + 1)

    # Doubling a squared distance passes about twice the mass beyond it.
    octave = 2.0 ** np.finfo(f"f{keys.dtype.itemsize}").nmant
    zero, guess = jnp.zeros((), keys.dtype), jnp.clip(guess, 0, top - 1)
    slope = octave / jnp.maximum(2 * budget, machine_epsilon())
    start = _Bracket(zero, zero + top, -budget, guess, guess, budget, slope, jnp.int32(0))
    most = _FREE_GUESSES + 16 * keys.dtype.itemsize + 2
    end = lax.while_loop(lambda b: (b.low < b.high) & (b.passes < most), narrow, start)
    return Cut(end.high, jnp.where(end.excess_at_high < -hair, -end.excess_at_high, 0.0))


def cut_slack(weights: Float[Array, " n"]) -> float:
    """The relative error of a sum of weights that were scaled or rounded."""
    return 2 * float(np.finfo(weights.dtype).eps) + (8 + weights.size**0.5) * machine_epsilon()
