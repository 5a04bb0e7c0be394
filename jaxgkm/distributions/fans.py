"""Rules for the half-planes, about one axis, that space is sliced into.

A half-plane is named by a unit vector at right angles to the first axis, and weights sum to 1.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from scipy.special import beta

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.quadrature import BLOCK, block_count, crowded_at_ends, gauss_block, stretched
from jaxgkm._numerics.quasi_random import balanced, sobol, to_sphere

_SLICES = 8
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
        """
        share, table = 1 / (p - 2), None
        third = jnp.array([0.0] * span + [share**0.5, (1 - share) ** 0.5])
        if span > 2:
            v = to_sphere(sobol(_QUASI_RANDOM_SLICES // 8, p - 1, scramble))
            left = jnp.linalg.norm(v[:, span - 1 :], axis=1, keepdims=True)
            share = 1 / max(p - span, 1)
            rest = [left * share**0.5, left * (1 - share) ** 0.5]
            v = jnp.concatenate([0 * left, v[:, : span - 1], *rest], axis=1)
            # Mirrored, so that the rule has the symmetries of the integrand.
            flips = np.indices((2, 2, 2)).reshape(3, 8).T
            signs = 1.0 - 2 * flips[:, [0, 0, *[1] * (span - 2), 2, 2]]
            table = (v[:, None] * signs[None]).reshape(-1, span + 2)
        return Fan(third, table, planar, (jnp.arange(span + 2) < 2).astype(third.dtype))

    @property
    def top_level(self) -> Int[Array, ""]:
        """Of the ladder of rules. A table has three: a few slices, one half, and the whole."""
        flat = self.third is None and self.table is None
        return jnp.where(self.exact, 0 if flat else 6, 2)

    def block_count(self, level: Array, panels: Array) -> Int[Array, ""]:
        count = 1 if self.third is None else panels * block_count(level) * (BLOCK // _SLICES)
        if self.table is None:
            return jnp.asarray(count)
        return jnp.where(self.exact, count, jnp.maximum(level * len(self.table) // 2 // _SLICES, 2))

    def block(
        self, index: Array, level: Array, ends: Array, p: int, rough: bool
    ) -> tuple[Float[Array, "slices d"], Float[Array, " slices"]]:
        """Some half-planes and their weights. `ends` are those of the azimuth's panels."""
        if p == 2:
            return jnp.array([[0.0, 1.0], [0.0, -1.0]]), jnp.full(2, 0.5)
        if self.table is not None:
            rows = lax.dynamic_slice_in_dim(self.table, index * _SLICES, _SLICES)
            equal = jnp.full(_SLICES, 1 / _SLICES) / self.block_count(level, jnp.array(1))
        if self.third is None:
            return rows, equal
        panel, start = jnp.divmod(index * _SLICES, BLOCK * block_count(level))
        x, w = gauss_block(level, start, _SLICES)
        low, high = ends[panel], ends[panel + 1]
        # In many dimensions nearly every direction is at right angles to the span.
        peak, width = jnp.sign(low + high) * np.pi / 2, jnp.array(4 / max(p - 3, 0.1) ** 0.5)
        azimuth, w = stretched(
            low, high, peak, width, *(crowded_at_ends(x, w) if rough else (x, w)), heavy=False
        )
        second = jnp.eye(len(self.third))[1]
        v = jnp.outer(jnp.cos(azimuth), second) + jnp.outer(jnp.sin(azimuth), self.third)
        w = w * sine_power(jnp.sin(azimuth), p - 3) / 2
        if self.table is None:
            return v, w
        return jnp.where(self.exact, v, rows), jnp.where(self.exact, w, equal)


def azimuth_ends(turns: Float[Array, " n"]) -> tuple[Float[Array, " ends"], Int[Array, ""]]:
    """Panel ends from −π to π that include 0 and those `turns` that are not NaN; and the count."""
    ends = jnp.sort(jnp.append(turns, jnp.array([-np.pi, 0.0, np.pi])))
    new = jnp.diff(ends, prepend=-np.inf) > 1e3 * machine_epsilon()
    return jnp.sort(jnp.where(new, ends, np.nan)), new.sum() - 1
