"""Gauss–Legendre panels whose ends move with an integrand's jumps and kinks."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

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


def panels(
    knots: Float[Array, " k"], breaks: Float[Array, " b"], cusps: Float[Array, " c"], mesh: Mesh
) -> tuple[Float[Array, " nodes"], Float[Array, " nodes"]]:
    """Nodes and weights for an integral from the first knot to the last.

    Panels end at the knots and at the breaks, and shrink geometrically towards the cusps, which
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
    half = jnp.diff(ends)[:, None] / 2
    return (ends[:-1, None] + half * (1 + _NODES[None])).ravel(), (half * _WEIGHTS[None]).ravel()
