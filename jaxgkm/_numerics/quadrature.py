"""Gauss–Legendre panels whose ends move with an integrand's jumps and kinks."""

from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
lazy from scipy.special import roots_legendre

from jaxgkm._numerics.fusion import materialized

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
# Distances from a singular point at which panels end. float32 resolves only the first three.
_GRADING = 0.5 / 6.0 ** np.arange(7)


class Mesh(NamedTuple):
    """How to refine a family's knots: each gap is cut into `pieces`, moved by `offset` of one."""

    pieces: int = 1
    offset: float = 0.0

    def staggered(self, pieces: int) -> "Mesh":
        """A mesh that shares no knot with this one and has no symmetry, to check it against."""
        return Mesh(pieces, self.offset + 0.382)

    def refine(self, knots: Float[Array, " k"]) -> Float[Array, " more"]:
        fractions = (np.arange(self.pieces) + self.offset) / self.pieces
        inner = knots[:-1, None] + jnp.diff(knots)[:, None] * fractions[None]
        return jnp.concatenate([knots[: int(self.offset > 0)], inner.ravel(), knots[-1:]])


def panel_ends(
    knots: Float[Array, " k"], breaks: Float[Array, " b"], cusps: Float[Array, " c"], mesh: Mesh
) -> Float[Array, " ends"]:
    """Panels for an integral from the first knot to the last.

    They end at the knots and at the breaks, and shrink geometrically towards the cusps, which
    are those of the breaks where the integrand may be singular.
    """
    knots = mesh.refine(lax.stop_gradient(knots))
    low, high = knots[0], knots[-1]
    ends = knots
    if breaks.size:
        grading = _GRADING[: 7 if knots.dtype == np.float64 else 3] * (1 - mesh.offset)
        steps = np.concatenate([-grading, grading])
        gaps = jnp.diff(knots)
        optional = jnp.concatenate([knots[1:-1], (cusps[:, None] + steps[None]).ravel()])
        spacing = jnp.concatenate([jnp.minimum(gaps[1:], gaps[:-1]), np.tile(steps, cusps.size)])
        # A knot on a break would leave a panel of no width that grows as the break moves, with
        # its nodes on neither side of the jump. Symmetric models do this, so merge the two.
        nearest = breaks[jnp.argmin(jnp.abs(optional[:, None] - breaks[None]), axis=1)]
        optional = jnp.where(jnp.abs(optional - nearest) < jnp.abs(spacing) / 8, nearest, optional)
        inner = jnp.concatenate([optional, breaks])
        inner = jnp.where(inner <= low, low, jnp.where(inner >= high, high, inner))
        ends = jnp.concatenate([low[None], jnp.sort(inner), high[None]])
    return ends


def panels(low: Float[Array, " n"], high: Float[Array, " n"]) -> tuple[Array, Array]:
    """Nodes and weights, with a row for each panel."""
    half = (high - low)[:, None] / 2
    return low[:, None] + half * (1 + _NODES[None]), half * _WEIGHTS[None]


# The rules that a tuned integral climbs through, in blocks of nodes that compiled loops work on.
BLOCK = 16
BLOCKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)


@cache
def _ladder() -> np.ndarray:
    x, w = np.concatenate([roots_legendre(BLOCK * count) for count in BLOCKS], axis=1)
    return np.stack([(1 + x) / 2, w / 2])


def block_count(level: Int[Array, ""]) -> Int[Array, ""]:
    return jnp.array(BLOCKS)[level]


def gauss_block(level: Array, start: Array, size: int = BLOCK) -> tuple[Array, Array]:
    """`size` nodes and weights, from `start` on, of the ladder's Gauss–Legendre rule on (0, 1)."""
    first = jnp.asarray(BLOCK * np.cumsum((0, *BLOCKS)))[level] + start
    x, w = lax.dynamic_slice_in_dim(jnp.asarray(_ladder().copy()), first, size, axis=1)
    return x, w


def gauss_table(level: Array, nodes: Int[Array, " n"]) -> tuple[Array, Array]:
    """The same for any nodes."""
    first = jnp.asarray(BLOCK * np.cumsum((0, *BLOCKS)))[level]
    x, w = jnp.asarray(_ladder().copy())[:, first + nodes]
    return x, w


def crowded_at_ends(x: Array, w: Array) -> tuple[Array, Array]:
    """A rule on (0, 1) that integrates √x and √(1 − x) as well as it does polynomials."""
    return jnp.sin(np.pi / 2 * x) ** 2, w * jnp.sin(np.pi * x) * (np.pi / 2)


def stretched(
    low: Array, high: Array, peak: Array, width: Array, x: Array, w: Array, heavy: bool
) -> tuple[Array, Array]:
    """Carry a rule on (0, 1) to (low, high), with most nodes within a `width` of the `peak`.

    `heavy` suits an integrand with power tails. The nodes follow the ends as if on elastic, which
    is all that derivatives need. Arrays have equal rank, or none.
    """
    start, end = (lax.stop_gradient((edge - peak) / width) for edge in (low, high))
    share, slope = (_doubly_exponential if heavy else _rational)(start, end, x)
    low, length = materialized((low, high - low))
    return low + share * length, w * slope * length


def _rational(start: Array, end: Array, x: Array) -> tuple[Array, Array]:
    """The share of the way, and its slope in x, if z = 2u / (1 − u²) for evenly spread u."""
    first, last = materialized([z / (1 + jnp.sqrt(1 + z**2)) for z in (start, end)])
    u = first + (last - first) * x
    inverse, factor = 1 / (1 - u**2), materialized((1 - last**2) / (1 + first * last))
    return x * (1 + u * first) * inverse * factor, (1 + u**2) * inverse**2 * (1 - first**2) * factor


def _doubly_exponential(start: Array, end: Array, x: Array) -> tuple[Array, Array]:
    """The same if z = sinh sinh u, in which even a power tail dies fast."""

    def arcsinh(z: Array) -> Array:
        return materialized(jnp.copysign(jnp.log(jnp.abs(z) + jnp.sqrt(1 + z**2)), z))

    first, last = arcsinh(arcsinh(jnp.stack(jnp.broadcast_arrays(start, end))))
    start, unit = materialized((start, 1 / (end - start)))
    inner = jnp.exp(first + (last - first) * x)
    outer = jnp.exp((inner - 1 / inner) / 2)
    z, slope = (outer - 1 / outer) / 2, (outer + 1 / outer) * (inner + 1 / inner) / 4
    # Over a short interval the map is straight, and the quotients would be rounding.
    short = last - first < np.finfo(x.dtype).eps ** 0.33
    share = jnp.where(short, x, jnp.clip((z - start) * unit, 0, 1))
    return materialized((share, jnp.where(short, 1.0, slope * (last - first) * unit)))
