"""Integrals of one component over one convex cell, along rays from a pole inside the cell.

Space is sliced into half-planes about an axis, each half-plane into rays, and each ray into
segments. Panels end at the cell's corners and faces and move with them, so that two orders of
derivative count the mass that crosses. Coordinates are whitened and the axis aims at the mean, so
a narrow, distant or elongated component is found as well as any other.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxgkm._numerics.derivatives import moving_with
from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.quadrature import BLOCK, block_count, crowded_at_ends, gauss_block, stretched
from jaxgkm.distributions.corners import View, pinch, pinched_slices, slice_corners, turning_points
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.fans import Fan, azimuth_ends, sine_power
from jaxgkm.distributions.radial import Window

# The radii, along steps from the pole and within a window, at which an integrand jumps.
Crossings = Callable[[Float[Array, "rays d"], Window], Float[Array, "c rays"]]


class Cell(NamedTuple):
    """The points x with face·(x − pole) ≤ 1 for each face, and within any `radius` of the pole."""

    pole: Float[Array, " d"]
    faces: Float[Array, "f d"]
    rings: Float[Array, " r"]
    radius: Float[Array, ""] | None = None
    smooth: bool = True
    crossings: Crossings | None = None
    aim: Float[Array, " d"] | None = None  # whitened, an axis that the integrand is round about


class Rays(NamedTuple):
    """Nodes at pole + distance · direction."""

    pole: Float[Array, " d"]
    directions: Float[Array, "rays d"]
    distances: Float[Array, "nodes rays"]
    weights: Float[Array, "nodes rays"]
    # Weights for the integrand's size, which errors are judged against.
    gauges: Float[Array, "nodes rays"]
    # Where each ray leaves by a face, and weights for ∫ δ(face·(x − pole) − 1) f(x) dx there.
    exits: Float[Array, " rays"]
    exit_weights: Float[Array, "f rays"]


# The sums over the nodes of some terms, and of their sizes.
Integrand = Callable[[Rays], tuple[Float[Array, " terms"], Float[Array, " terms"]]]


class _Slices(NamedTuple):
    """Half-planes with coordinates along the axis and across it, stacked in each field."""

    view: View
    basis: Float[Array, "slices 2 d"]  # before whitening
    off_plane: Float[Array, " slices"]  # the squared distance of the mean
    weights: Float[Array, " slices"]


def _unit(v: Array) -> Array:
    return v / jnp.linalg.norm(v)


class Quadrature:
    """Its `levels` are the rungs of the ladder of rules along rays, across them, and around."""

    def __init__(self, law: Elliptical, cell: Cell, fan: Fan) -> None:
        self.law, self.cell, self.fan = law, cell, fan
        self.mean, self.faces = law.whitened(law.loc - cell.pole), law.whitened_normal(cell.faces)
        self.remoteness = jnp.linalg.norm(lax.stop_gradient(self.mean))
        # Nodes follow a far or a cusped density. Otherwise that would only lose digits.
        self.cusped = jnp.asarray(law.radial.has_cusp)
        self.far = self.remoteness > 2 * law.radial.unit
        self.axis = self._axis()
        # Where a corner is born, or a heavy tail or a cusp ends a panel, there is a singularity.
        self.rough = not law.radial.is_normal
        self.turns_rough = self.rough or cell.radius is not None or cell.rings.size > 0

    def _axis(self) -> Float[Array, " d"]:
        radial, free, faces = self.law.radial, self.fan.free, lax.stop_gradient(self.faces)
        # On a symmetric model the line to the mean meets an edge, which slices must not hold.
        tilt = 0.37 * radial.unit * _unit(free * jnp.cos(0.9 + 2.4 * jnp.arange(len(free))))
        tilted = (len(faces) > 1) | (self.remoteness < 1e-6 * radial.unit)
        aim = self.mean + jnp.where(tilted, lax.stop_gradient(tilt), 0.0)
        on_cusp = self.cusped & ~tilted & (self.remoteness > radial.unit / 10)
        still = lax.stop_gradient(aim)
        normals = faces if self.cell.aim is None else lax.stop_gradient(self.cell.aim)[None]
        if len(normals) == 1:
            still = jnp.where(normals.any() & (~self.cusped | (len(faces) == 0)), normals[0], still)
        return _unit(jnp.where(self.far | on_cusp, aim, still))

    def _placed(self, v: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """Vectors at right angles to the first axis, turned to be so to ours as it moves."""
        still = lax.stop_gradient(self.axis)
        mirror = _unit(still.at[0].add(jnp.where(still[0] < 0, -1.0, 1.0)))
        v = v - 2 * jnp.outer(dot(v, mirror), mirror)
        return v - jnp.outer(dot(v, self.axis) / (1 + dot(still, self.axis)), still + self.axis)

    def _view(self, frame: Float[Array, "n d"]) -> tuple[View, Array, Array]:
        """The cell in an orthonormal frame; that frame before whitening; and the mean's gap²."""
        basis, mean = self.law.colored(frame), (frame * self.mean[None]).sum(axis=1)
        gap = ((self.mean - (frame * mean[:, None]).sum(axis=0)) ** 2).sum()
        faces = (self.faces[:, None] * frame[None]).sum(axis=2)
        metric = (basis[:, None] * basis[None]).sum(axis=2)
        shells = self.law.radial.shells**2 - gap
        return View(faces, metric, self.cell.rings, self.cell.radius, mean, shells), basis, gap

    def _azimuths(self) -> tuple[Array, Array]:
        if self.fan.third is None:
            return jnp.zeros(0), jnp.array(1)
        across = self._placed(jnp.stack([jnp.eye(len(self.axis))[1], self.fan.third]))
        view = lax.stop_gradient(self._view(jnp.concatenate([self.axis[None], across]))[0])
        turns = turning_points(view)
        if not self.law.is_spherical:
            turns = jnp.append(turns, pinched_slices(view.metric))
        if self.rough and len(self.faces) > 1:
            cusp = jnp.arctan2(view.mean[2], view.mean[1])
            turns = jnp.append(turns, jnp.where(self.cusped, cusp, np.nan))
        return azimuth_ends(turns, self.fan.sides)

    def _angles(self, view: View) -> tuple[Float[Array, " ends"], Int[Array, ""]]:
        """One slice's panel ends, and how many panels it has."""
        radial, corners = self.law.radial, slice_corners(view)
        # A normal component lies within a cone.
        far = radial.is_normal & (self.remoteness > radial.reach + 1)
        top = jnp.where(far, jnp.arcsin((radial.reach + 0.5) / self.remoteness), np.pi)
        knots = [] if self.law.is_spherical else [pinch(view.metric)]
        if self.rough and len(self.faces) > 1:
            cusp = jnp.arctan2(view.mean[1], view.mean[0])
            cusp = jnp.where(self.remoteness > radial.unit / 10, cusp, lax.stop_gradient(cusp))
            knots.append(jnp.where(self.cusped, cusp, np.nan))
        for knot in knots:
            # These only help, and must not tie with a corner that moves otherwise.
            spare = (knot < 1e-5) | (jnp.abs(corners - knot) < 1e-5).any()
            corners = jnp.append(corners, jnp.where(spare, np.nan, knot))
        used = corners < top
        return _between(jnp.zeros(()), jnp.where(used, corners, top), top), used.sum() + 1

    def _rays(self, slices: _Slices, low: Array, high: Array, across: tuple, along: tuple) -> Rays:
        """A block of rays between two angles in each slice, with a block of nodes on each."""
        radial, cell, view = self.law.radial, self.cell, slices.view
        sideways = lax.stop_gradient(radial.unit) * (radial.p - 2) ** 0.5
        width = 2.5 * lax.stop_gradient(radial.unit) / (jnp.hypot(self.remoteness, sideways) + 1e-3)
        ahead = dot(*lax.stop_gradient((self.mean, self.axis)))
        peak = jnp.arctan2(sideways, ahead)
        x, w = crowded_at_ends(*across) if self.rough else across
        angle, turn = stretched(low[None], high[None], peak, width, x[:, None], w[:, None], False)
        cos, sin = materialized((jnp.cos(angle), jnp.sin(angle)))
        turn = (turn * sine_power(sin, radial.p - 2) * slices.weights[None]).ravel()

        def along_rays(a: Float[Array, "slices 2 n"]) -> Float[Array, "n rays"]:
            a = jnp.moveaxis(a, 0, -1)[:, :, None]
            return (a[0] * cos[None] + a[1] * sin[None]).reshape(a.shape[1], turn.size)

        steps = along_rays(slices.basis)
        stride = jnp.sqrt((steps**2).sum(axis=0))
        slopes = along_rays(jnp.swapaxes(view.faces, 1, 2))
        nearest = along_rays(view.mean[..., None])[0]
        miss = sin * view.mean[None, :, 0] - cos * view.mean[None, :, 1]
        miss = (miss**2 + slices.off_plane[None]).ravel()
        window = radial.window(nearest, miss)

        nearness = jnp.zeros_like(stride) if cell.radius is None else stride / cell.radius
        for slope in slopes:
            nearness = jnp.where(slope > nearness, slope, nearness)
        stopped = nearness * window.high > 1
        end = jnp.where(stopped, 1 / nearness, window.high)
        start = jnp.where(window.low < end, window.low, end)
        chords = jnp.sqrt(radial.shells[:, None] ** 2 - miss[None])
        breaks = [
            cell.rings[:, None] / stride[None],
            nearest[None] - chords,
            nearest[None] + chords,
        ]
        breaks += [jnp.where(self.far | self.cusped, nearest[None], np.nan)] * self.rough
        breaks += [] if cell.crossings is None else [cell.crossings(steps.T, window)]
        ends = _between(start, jnp.concatenate(breaks), end)[:, None]

        ends, nearest, miss, turn, stride = materialized((ends, nearest, miss, turn, stride))
        x, w = (a[None, :, None] for a in along)
        if not cell.smooth:
            # Nodes crowd towards the pole, where the integrand may be singular.
            x, w = jnp.where(ends[:-1] == 0, x**2, x), jnp.where(ends[:-1] == 0, 2 * x * w, w)
        r, w = stretched(
            ends[:-1], ends[1:], window.peak[None, None], window.width[None, None], x, w, self.rough
        )
        r, w = (a.reshape(-1, turn.size) for a in (jnp.where(r > 0, r, radial.unit), w))
        near = lax.stop_gradient(window.peak[None] + 1)
        density = radial.density(r, (r - nearest[None]) ** 2 + miss[None], near)
        weights = materialized(w * turn[None] * density)

        # A normal tail is cut off, so what lives only there cannot have many digits.
        even = w * (turn / (window.high - window.low))[None]
        gauges = weights + 1e-3 * even if radial.is_normal else weights

        flux = turn * end * radial.density(end, (end - nearest) ** 2 + miss)
        flux = jnp.where(stopped[None] & (slopes == nearness[None]), flux[None], 0.0)
        directions = (steps / stride[None]).T
        return Rays(cell.pole, directions, r * stride[None], weights, gauges, end * stride, flux)

    def sums(self, integrand: Integrand, levels: Int[Array, " 3"], sizes: bool) -> Array:
        """The mass and the integrand's sums, as one row; with `sizes`, those as a second."""
        blocks_along, blocks_across = block_count(levels[0]), block_count(levels[1])
        azimuths, turns = self._azimuths()

        def terms(rays: Rays) -> Array:
            rows = jnp.stack(integrand(rays)[: 1 + sizes])
            return jnp.concatenate([jnp.full((len(rows), 1), rays.weights.sum()), rows], axis=1)

        def add_slices(block: Array, total: Array) -> Array:
            v, weights = self.fan.block(
                block, levels[2], azimuths, turns, self.law.radial.p, self.turns_rough
            )
            frames = jnp.stack([jnp.broadcast_to(self.axis, v.shape), self._placed(v)], axis=1)
            slices = _Slices(*jax.vmap(self._view)(frames), weights)
            ends, panels = jax.vmap(self._angles, out_axes=(1, 0))(slices.view)

            def add_rays(tile: Array, total: Array) -> Array:
                rest, along = jnp.divmod(tile, blocks_along)
                panel, across = jnp.divmod(rest, blocks_across)
                rules = (
                    gauss_block(levels[1], BLOCK * across),
                    gauss_block(levels[0], BLOCK * along),
                )
                rays = self._rays(slices, ends[panel], ends[panel + 1], *rules)
                return total + terms(rays._replace(exit_weights=rays.exit_weights / blocks_along))

            return lax.fori_loop(0, panels.max() * blocks_across * blocks_along, add_rays, total)

        zero = moving_with(self.mean, jnp.zeros_like(jax.eval_shape(terms, self.outermost())))
        return lax.fori_loop(0, self.fan.block_count(levels[2], turns), add_slices, zero)

    def outermost(self) -> Rays:
        """A few nodes at the edge of what is integrated, weighted by the mass of an e-fold."""
        reach, d = self.law.radial.reach, len(self.axis)
        directions = jnp.concatenate([jnp.eye(d), -jnp.eye(d)])
        stride = jnp.linalg.norm(self.law.colored(directions), axis=1)
        distances = stride * (reach + self.remoteness)
        weights = jnp.full((1, 2 * d), reach * self.law.radial.density(reach, reach**2) / (2 * d))
        none = jnp.zeros((len(self.faces), 2 * d))
        return Rays(self.cell.pole, directions, distances[None], weights, weights, distances, none)


def _between(low: Array, inner: Array, high: Array) -> Array:
    """low, then `inner` clipped and sorted along its first axis, then high. NaN goes to low."""
    low, high = low[None], high[None]
    inner = jnp.where(inner > low, jnp.where(inner < high, inner, high), low)
    if len(inner) > 1:
        # Ranks from all comparisons, since XLA is slow to sort short rows.
        earlier = np.tri(len(inner), k=-1, dtype=bool).reshape(
            (len(inner),) * 2 + (1,) * (inner.ndim - 1)
        )
        before = jnp.where(earlier, inner[None] <= inner[:, None], inner[None] < inner[:, None])
        ranks = before.sum(axis=1)
        places = np.arange(len(inner)).reshape(-1, *[1] * inner.ndim)
        inner = jnp.where(ranks[None] == places, inner[None], 0.0).sum(axis=1)
    return jnp.concatenate([low, inner, high])
