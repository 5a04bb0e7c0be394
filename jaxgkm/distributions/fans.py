"""Rules for the half-planes, about one axis, that space is sliced into.

A half-plane is named by a unit vector at right angles to the first axis, and weights sum to 1.
"""

from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int
lazy from scipy.special import beta

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.quadrature import (
    BLOCK,
    BLOCKS,
    block_count,
    crowded_at_ends,
    gauss_block,
    stretched,
)
from jaxgkm._numerics.quasi_random import balanced, sobol, to_sphere

# In a block, on each side of the azimuth.
_SLICES = 4
TOP_LEVEL = 7
_QUASI_RANDOM_SLICES = 2048


def sine_power(sine: Array, power: int) -> Array:
    """|sin|^power as a density on (0, π)."""
    return jnp.abs(sine) ** power / float(beta(0.5, (power + 1) / 2))


class Fan(NamedTuple):
    """An exact rule over the azimuth from the second axis to `third`, or a quasi-random table."""

    third: Float[Array, " d"] | None
    table: Float[Array, "slices d"] | None
    exact: Bool[Array, ""]
    # The coordinates in which the axis may be tilted.
    free: Float[Array, " d"]

    @staticmethod
    def whole(p: int, scramble: ArrayLike | None) -> "Fan":
        if p <= 3:
            return Fan(jnp.eye(p)[2] if p == 3 else None, None, jnp.array(True), jnp.ones(p))
        count = max(_QUASI_RANDOM_SLICES, 16 << (p - 1).bit_length())
        halves = to_sphere(sobol(count // 2, p - 1, scramble)).reshape(2, -1, p - 1)
        table = jnp.concatenate([balanced(half) for half in halves])
        return Fan(None, jnp.pad(table, [(0, 0), (1, 0)]), jnp.array(False), jnp.ones(p))

    @staticmethod
    def reduced(p: int, span: int, planar: Array, scramble: ArrayLike | None) -> "Fan":
        """For coordinates in a span, then along one probe out of it, then for all the rest.

        An integrand that sees only a plane of the span needs the rest of a direction just to
        second order. Two opposite vectors, each as long along the probe as an average one, do.
        The fan holds only the first, so what is odd in the probe must be cancelled afterwards.
        """
        share, table = 1 / (p - 2), None
        third = jnp.array([0.0] * span + [share**0.5, (1 - share) ** 0.5])
        if span > 2:
            v = to_sphere(sobol(_QUASI_RANDOM_SLICES // 4, p - 1, scramble))
            left = jnp.linalg.norm(v[:, span - 1 :], axis=1, keepdims=True)
            share = 1 / max(p - span, 1)
            rest = [left * share**0.5, left * (1 - share) ** 0.5]
            v = jnp.concatenate([0 * left, v[:, : span - 1], *rest], axis=1)
            # Mirrored, so that the rule has the symmetries of the integrand.
            flips = np.indices((2, 2, 1)).reshape(3, 4).T
            signs = 1.0 - 2 * flips[:, [0, 0, *[1] * (span - 2), 2, 2]]
            table = (v[:, None] * signs[None]).reshape(-1, span + 2)
        return Fan(third, table, planar, (jnp.arange(span + 2) < 2).astype(third.dtype))

    @property
    def sides(self) -> int:
        """2 if the azimuth goes all the way round, and 1 if only from 0 to π."""
        return 1 if self.third is not None and len(self.third) > 3 else 2

    @property
    def top_level(self) -> Int[Array, ""]:
        """Of the ladder of rules. A table has three: a few slices, one half, and the whole."""
        return jnp.where(self.exact, TOP_LEVEL, 2)

    def block_count(self, level: Array, panels: Array) -> Int[Array, ""]:
        if self.third is None and self.table is None:
            return jnp.array(1)
        size = _SLICES * self.sides
        count = block_count(level) * jnp.where(panels == 0, 1, panels * (BLOCK // size))
        if self.table is None:
            return count
        return jnp.where(
            self.exact, count, jnp.maximum(level * len(self.table) // 2, BLOCK) // size
        )

    def block(
        self, index: Array, level: Array, ends: Array, panels: Array, p: int, rough: bool
    ) -> tuple[Float[Array, "slices d"], Float[Array, " slices"]]:
        """Some half-planes and their weights. The azimuth has that many `panels`, with `ends`."""
        if p == 2:
            return jnp.array([[0.0, 1.0], [0.0, -1.0]]), jnp.full(2, 0.5)
        size = _SLICES * self.sides
        if self.table is not None:
            rows = lax.dynamic_slice_in_dim(self.table, index * size, size)
            equal = jnp.full(size, 1 / size) / self.block_count(level, panels)
        if self.third is None:
            return rows, equal
        first = size * (jnp.asarray(np.cumsum((0, *BLOCKS)))[level] + index)
        azimuth, w = lax.dynamic_slice_in_dim(
            jnp.asarray(_unbroken_rules(p, self.sides).copy()), first, size, axis=1
        )
        if len(ends):
            broken = _in_panels(index * size, size, level, ends, p, rough)
            azimuth, w = jnp.where(panels == 0, jnp.stack([azimuth, w]), broken)
        second = jnp.eye(len(self.third))[1]
        v = jnp.outer(jnp.cos(azimuth), second) + jnp.outer(jnp.sin(azimuth), self.third)
        if self.table is None:
            return v, w
        return jnp.where(self.exact, v, rows), jnp.where(self.exact, w, equal)


@cache
def _unbroken_rules(p: int, sides: int) -> np.ndarray:
    """The ladder for an azimuth without breaks: Gauss rules in its cosine."""
    rules = []
    for count in BLOCKS[: TOP_LEVEL + 1]:
        # Golub and Welsch's method, for the weight |sin|^(p − 3).
        n = np.arange(2, count * _SLICES)
        squares = n * (n + p - 4) / ((2 * n + p - 3) * (2 * n + p - 5))
        cosines, vectors = np.linalg.eigh(np.diag(np.append(1 / (p - 1), squares) ** 0.5, -1))
        angles, weights = np.arccos(cosines), vectors[0] ** 2 / sides
        rules.append([np.append(angles, -angles)[: sides * len(angles)], np.tile(weights, sides)])
    return np.concatenate(rules, axis=1)


def _in_panels(first: Array, size: int, level: Array, ends: Array, p: int, rough: bool) -> Array:
    panel, start = jnp.divmod(first, BLOCK * block_count(level))
    x, w = gauss_block(level, start, size)
    x, w = crowded_at_ends(x, w) if rough else (x, w)
    low, high = ends[panel], ends[panel + 1]
    # In many dimensions nearly every direction is at right angles to the span.
    peak, width = jnp.sign(low + high) * np.pi / 2, jnp.array(4 / max(p - 3, 0.1) ** 0.5)
    azimuth, w = stretched(low, high, peak, width, x, w, heavy=False)
    return jnp.stack([azimuth, w * sine_power(jnp.sin(azimuth), p - 3) * _SLICES / size])


def azimuth_ends(
    turns: Float[Array, " n"], sides: int
) -> tuple[Float[Array, " ends"], Int[Array, ""]]:
    """Panel ends at 0, at ±π and at those `turns` that are not NaN; and the panels' count.

    That is 0 if there is no turn.
    """
    if not turns.size:
        return turns, jnp.array(0)
    turns = turns if sides == 2 else jnp.abs(turns)
    ends = jnp.sort(jnp.append(turns, jnp.array([np.pi, 0.0, -np.pi][: 1 + sides])))
    new = jnp.diff(ends, prepend=-np.inf) > 1e3 * machine_epsilon()
    count = jnp.where(jnp.isnan(turns).all(), 0, new.sum() - 1)
    return jnp.sort(jnp.where(new, ends, np.nan)), count
