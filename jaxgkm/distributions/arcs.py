"""Integrals of a spherical density over a region of one half-plane, whose boundaries are curved.

The region is a signed sum of fans, each from a pole on the axis out to one arc of its boundary. So
it may have holes, or several parts. Its derivatives are integrals along the arcs, whose ends move.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.changes import PARTS, find_changes, first_true
from jaxgkm._numerics.derivatives import derivative, moving_with
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.quadrature import BLOCK, block_count, crowded_at_ends, gauss_block, stretched
from jaxgkm.distributions.fans import sine_power
from jaxgkm.distributions.quadrics import Region, along
from jaxgkm.distributions.radial import Radial

# From the costs at some points and the region's own index, the factors of the integrand.
Weight = Callable[[Float[Array, "k *nodes"], Int[Array, ""]], Float[Array, "factors *nodes"]]

_EVEN, _STARTS, _NEWTON = 48, 6, 6
# The first and the last rungs of the rules across the rays and along them.
_FIRST, _TOPS = (1, 1), (10, 7)
# Corners beyond so many units hold no mass, and would move too fast for their digits.
_REMOTE = 1e4


def powers(degree: int) -> list[tuple[int, int]]:
    """Of the coordinates along the axis and across it, in each term."""
    return [(total - b, b) for total in range(degree + 1) for b in range(total + 1)]


class Outline(NamedTuple):
    """A region's boundary as seen from the pole. In a panel, the same arcs cross every ray."""

    ends: Float[Array, " ends"]  # the panels' angles
    radii: Float[Array, " ends"]  # of the corner or the tangent at each; NaN if it does not move
    pairs: Int[Array, "ends 2"]  # the boundaries that meet there
    arcs: Int[Array, "arcs 2"]  # each one's panel and slot
    n_arcs: Int[Array, ""]
    levels: Int[Array, " 2"]
    junction: Bool[Array, ""]  # more than two boundaries meet in a corner


def _directions(angles: Float[Array, " m"]) -> Float[Array, "2 m"]:
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def _near_misses(edges: Float[Array, "e 3 3"]) -> Float[Array, " angles"]:
    """Where two corners or two tangents may be about to meet, and so could slip through a grid.

    Those are roots of resultants and discriminants, and at infinity of the leading terms. All are
    waves of two terms in twice the angle.
    """
    a, b, c = along(edges, _directions(np.pi / 5 * jnp.arange(5)))
    i, j = np.triu_indices(len(edges), 1)
    minors = [x[i] * y[j] - x[j] * y[i] for x, y in ((a, c), (a, b), (b, c))]
    samples = jnp.concatenate([a, b**2 - 4 * a * c, minors[0] ** 2 - minors[1] * minors[2]])

    def wave(t: Array) -> Array:
        gaps = t[..., None] - 2 * np.pi / 5 * jnp.arange(5)[None, None]
        return (samples[:, None] * (jnp.cos(gaps) + jnp.cos(2 * gaps))).sum(axis=2)

    def newton(_: int, t: Array) -> Array:
        slope, bend = jax.jvp(derivative(wave), (t,), (jnp.ones_like(t),))
        return t - jnp.clip(jnp.nan_to_num(slope / bend), -0.5, 0.5)

    starts = jnp.tile(2 * np.pi / _STARTS * (jnp.arange(_STARTS) + 0.3), (len(samples), 1))
    return lax.fori_loop(0, _NEWTON, newton, starts).ravel() / 2 % np.pi


class Slice:
    """The `region` is measured from the pole, which is `offset` along the axis from the mean."""

    def __init__(
        self, region: Region, radial: Radial, offset: Array, weight: Weight | None, degree: int
    ) -> None:
        reach = lax.stop_gradient(radial.reach)
        fence = jnp.eye(3).at[0, 0].set(offset**2 - reach**2).at[(0, 1), (1, 0)].set(offset)
        self.region = region.with_costs(region.costs, fence)
        self.still = lax.stop_gradient(self.region)
        self.radial, self.offset, self.weight, self.degree = radial, offset, weight, degree

    def _crossings(self, angles: Float[Array, " m"]) -> tuple[Array, Bool[Array, "slots m"]]:
        roots, active = self.still.crossings(_directions(angles))
        return roots, active & (roots > 0)

    def changes(self, resolution: Any) -> tuple[Float[Array, " most"], Int[Array, ""]]:
        """The angles of the corners and the tangents, as `find_changes` gives them."""
        curves = self.still.costs if self.still.mixture else self.still.edges[:-1]
        extra = _near_misses(curves)
        even = jnp.linspace(0, np.pi, _EVEN + 1 + -len(extra) % PARTS)
        codes = np.random.default_rng(0).integers(2**31, size=(len(self.still.boundaries), 1))

        def signature(angles: Array) -> Array:
            return (self._crossings(angles)[1] * codes.astype(np.int32)).sum(axis=0)

        grid = jnp.sort(jnp.append(even, jnp.nan_to_num(extra)))
        return find_changes(signature, grid, resolution, machine_epsilon() ** 0.6)

    def outline(self) -> Outline:
        """Its `n_arcs` is negative if there are more corners or arcs than it has room for."""
        angles, corners = self.changes(8 * machine_epsilon())
        most, boundaries = len(angles), jnp.asarray(self.still.boundaries, np.int32)
        ends = jnp.pad(angles, 1, constant_values=(0, np.pi))
        margin = 2 * machine_epsilon() ** 0.6
        looks = jnp.concatenate([angles - margin, angles + margin, (ends[1:] + ends[:-1]) / 2])
        roots, active = self._crossings(looks)

        def meeting(roots: Float[Array, "2 slots"], active: Array) -> tuple[Array, Array, Array]:
            """Of the two closest roots, on either side of an end."""
            gaps = jnp.abs(roots[:, None] / roots[..., None] - 1)
            possible = active[..., None] & ~np.eye(len(boundaries), dtype=bool)[None]
            gaps = jnp.where(possible & ~jnp.isnan(gaps), gaps, np.inf)
            side, first, second = jnp.unravel_index(jnp.argmin(gaps), gaps.shape)
            crowd = (gaps[side, first] < 100 * margin).sum() > 1
            radius = (roots[side, first] + roots[side, second]) / 2
            # A root may also change its slot with no other near it.
            radius = jnp.where(gaps.min() < 30 * margin**0.5, radius, np.inf)
            return radius, boundaries[jnp.stack([first, second])], crowd

        sides = (a[:, : 2 * most].reshape(-1, 2, most).T for a in (roots, active))
        radii, pairs, crowded = jax.vmap(meeting)(*sides)
        moves = (jnp.arange(most) < corners) & (radii < _REMOTE * self.radial.unit)
        present = (active[:, 2 * most :] & (jnp.arange(most + 1) <= corners)[None]).T
        arcs = jnp.stack(jnp.divmod(first_true(present.ravel(), 3 * most), len(boundaries)), 1)
        count = present.sum(dtype=np.int32)
        return Outline(
            ends,
            jnp.pad(jnp.where(moves, radii, np.nan), 1, constant_values=np.nan),
            jnp.pad(pairs, [(1, 1), (0, 0)]),
            arcs,
            jnp.where((corners > most) | (count > 3 * most), -1, count),
            jnp.array(_FIRST, np.int32),
            (crowded & moves & (radii < 0.9 * self.radial.reach)).any(),
        )

    def _terms(self, u: Float[Array, "2 m"], r: Float[Array, "n m"], w: Array) -> Array:
        """The sum over some nodes of each factor times each power."""
        s, t = r * u[:1] + self.offset, r * u[1:]
        w = w * self.radial.density(r, s**2 + t**2) * sine_power(u[1:], self.radial.p - 2)
        w = w[None]
        if self.weight is not None:
            w = w * self.weight(along(self.region.costs, u).at(r), self.region.own)
        monomials = jnp.stack([s**a * t**b for a, b in powers(self.degree)])
        return (w[:, None] * monomials[None]).sum(axis=(2, 3))

    def _halfway(self, angles: Float[Array, " m"], r: Float[Array, " m"]) -> Float[Array, "b m"]:
        """The boundaries, with half of their motion. The mass that crosses those in the whole
        motion is then right to second order."""
        u = _directions(angles)
        return (self.region.gaps(u, r[None]) + self.still.gaps(u, r[None]))[:, 0] / 2

    def _moving_ends(self, outline: Outline) -> Float[Array, " ends"]:
        moves, (first, second) = ~jnp.isnan(outline.radii), outline.pairs.T
        places, radii = jnp.arange(len(moves)), jnp.where(moves, outline.radii, 1.0)

        def equations(angles: Array, r: Array) -> Float[Array, "2 ends"]:
            gaps, slopes = jax.jvp(lambda r: self._halfway(angles, r), (r,), (jnp.ones_like(r),))
            other = jnp.where(first == second, slopes[first, places], gaps[second, places])
            return jnp.stack([gaps[first, places], other])

        turn = lax.stop_gradient(derivative(lambda a: equations(a, radii))(outline.ends))
        rise = lax.stop_gradient(derivative(lambda r: equations(outline.ends, r))(radii))
        rates = jnp.stack([rise[1], -rise[0]]) / (rise[0] * turn[1] - rise[1] * turn[0])[None]
        change = equations(outline.ends, radii)
        rates = jnp.where(moves[None] & jnp.isfinite(rates), rates, 0.0)
        return outline.ends + (rates * (change - lax.stop_gradient(change))).sum(axis=0)

    def sums(self, outline: Outline, moving: bool = True) -> Float[Array, "factors powers"]:
        """Unless it is `moving`, the result must not be differentiated."""
        across, lengthwise = block_count(outline.levels[0]), block_count(outline.levels[1])
        ends = self._moving_ends(outline) if moving else outline.ends
        boundaries, unit = jnp.asarray(self.still.boundaries), lax.stop_gradient(self.radial.unit)

        def add_rays(tile: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            arc, block = jnp.divmod(tile, across)
            panel, slot = outline.arcs[arc]
            x, w = crowded_at_ends(*gauss_block(outline.levels[0], BLOCK * block))
            width = ends[panel + 1] - ends[panel]
            angles, turns = ends[panel] + width * x, width * w
            fixed = lax.stop_gradient(angles)
            u = _directions(fixed)
            reach = self.still.roots(u)[slot]

            def slope(gaps: Callable[[Array], Array], r: Array) -> Array:
                return derivative(gaps)(r)[boundaries[slot]]

            rise = slope(lambda r: self.still.gaps(u, r[None])[:, 0], reach)
            # In a sliver of a panel, rounding may lose the arc.
            real = (reach > 0) & (jnp.abs(rise) > 0)
            reach, rise = jnp.where(real, reach, unit), jnp.where(real, rise, 1.0)
            turns = jnp.where(real, jnp.sign(rise) * turns, 0.0)

            def add_nodes(block: Array, total: Array) -> Array:
                x, w = (a[:, None] for a in gauss_block(outline.levels[1], BLOCK * block))
                if self.radial.is_normal:
                    r, w = x * reach[None], w * reach[None]
                else:
                    zero = jnp.zeros_like(reach[None])
                    r, w = stretched(zero, reach[None], zero, unit * self.radial.p**0.5, x, w, True)
                return total + self._terms(u, r, w * lax.stop_gradient(turns)[None])

            inside = lax.fori_loop(0, lengthwise, add_nodes, sums[0])
            if not moving:
                return inside, sums[1]
            gap = self._halfway(angles, reach)[boundaries[slot]]
            r, u = reach - (gap - lax.stop_gradient(gap)) / rise, _directions(angles)
            push = (self.still.gaps(u, r[None]) - self.region.gaps(u, r[None]))[boundaries[slot]]
            rise = jnp.where(real, slope(lambda r: self._halfway(angles, r), r), 1.0)
            return inside, sums[1] + self._terms(u, r[None], push * (turns / rise)[None])

        one = jnp.ones((1, 1))
        zero = jnp.zeros_like(jax.eval_shape(self._terms, jnp.ones((2, 1)), one, one))
        start = zero, moving_with(self.region.costs, zero) if moving else zero
        inside, crossing = lax.fori_loop(0, outline.n_arcs * across, add_rays, start)
        # Its value is 0, but for rounding.
        return inside + (crossing - lax.stop_gradient(crossing))

    def tuned(self, accuracy: Array) -> tuple[Outline, Array, Float[Array, ""]]:
        """The outline, with rules that coarser ones agree with; its sums; and their error."""
        outline, tops = self.outline(), jnp.array(_TOPS)

        at = jax.jit(lambda levels: self.sums(outline._replace(levels=levels), moving=False))

        def climb(state: tuple) -> tuple:
            levels, axis, before, gaps = state
            this = jnp.arange(2) == axis
            levels = levels + this
            sums = at(levels)
            gap = self.difference(sums, before)
            done = (axis < 0) | ~(gap > accuracy) | (this & (levels >= tops)).any()
            return levels, axis + done, sums, jnp.where(this, gap, gaps)

        blank = jnp.zeros_like(jax.eval_shape(at, outline.levels))
        start = outline.levels, np.int32(-1), blank, jnp.zeros(2)
        levels, _, sums, gaps = lax.while_loop(lambda state: state[1] < 2, climb, start)
        error = jnp.where(outline.n_arcs < 0, np.inf, gaps.max())
        return outline._replace(levels=levels), sums, error

    def difference(self, sums: Array, others: Array) -> Float[Array, ""]:
        """As a share of what the whole component would give."""
        typical = (self.radial.unit * self.radial.p**0.5) ** np.sum(powers(self.degree), axis=1)
        return (jnp.abs(sums - others) / jnp.maximum(typical[None], jnp.abs(sums))).max()
