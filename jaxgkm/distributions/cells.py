"""The places where an integrand jumps or kinks, in any dimension."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics import checks
from jaxgkm._numerics.modules import Module


class Cells(Module):
    """The cells of the nearest of some centres, and spheres about each centre within its cell.

    An integrand may jump on these boundaries, and be singular at the centres. Quadrature nodes
    move with them, so that derivatives count the mass that crosses.

    Args:
        centers: Of shape (k, p), or (k,) on the line.
        rings: The spheres' radii: (r,) for every centre, or (k, r).
        offsets: Cell j is where |x − t_j|² − offsets[j] is least. It must hold its centre.
        points: On the line, any further breaks.
        smooth: Whether the integrand is smooth in the distance, up to the centre itself. That
            spares some nodes.
    """

    centers: Float[Array, "k p"]
    rings: Float[Array, "k r"]
    offsets: Float[Array, " k"]
    points: Float[Array, " b"]
    smooth: bool = eqx.field(static=True)

    def __init__(
        self,
        centers: Any,
        rings: Any = (),
        offsets: Any = None,
        points: Any = (),
        smooth: bool = False,
    ) -> None:
        centers, rings = checks.as_points("centers", centers), checks.as_real("rings", rings)
        k = len(centers)
        if rings.ndim > 1 and rings.shape[:-1] != (k,):
            raise ValueError(f"rings must have shape (r,) or ({k}, r), not {rings.shape}")
        self.centers, self.smooth = centers.reshape(k, -1), smooth
        self.rings = rings if rings.ndim > 1 else rings.reshape(1, rings.size).repeat(k, axis=0)
        self.offsets = checks.as_real("offsets", np.zeros(k) if offsets is None else offsets)
        if self.offsets.shape != (k,):
            raise ValueError(f"offsets must have shape ({k},), not {self.offsets.shape}")
        self.points = checks.as_real("points", points).ravel()
        if self.points.size and self.centers.shape[1] > 1:
            raise ValueError("points are breaks on the line; in p dimensions give rings")

    def around(self, centers: Array) -> "Cells":
        return eqx.tree_at(lambda cells: cells.centers, self, centers)

    def index(self, x: Float[Array, " p"]) -> Int[Array, ""]:
        """The cell that holds x: the first one, if x is on a boundary."""
        best, center, offset = jnp.int32(0), self.centers[0], self.offsets[0]
        # Sides of bisectors, unlike distances, keep their digits for a remote x.
        for j, (rival, rivals) in enumerate(zip(self.centers[1:], self.offsets[1:], strict=True)):
            lead = ((x - (center + rival) / 2) * (rival - center)).sum() > (offset - rivals) / 2
            best = jnp.where(lead, j + 1, best)
            center, offset = jnp.where(lead, rival, center), jnp.where(lead, rivals, offset)
        return best

    def residual(self, x: Float[Array, " p"]) -> Float[Array, " p"]:
        """x less the centre of its cell."""
        return x - jnp.asarray(self.centers)[self.index(x)]

    def faces(self) -> Float[Array, "k k-1 p"]:
        """Vectors a such that cell j is where a·(x − t_j) ≤ 1 for each of its own."""
        k = len(self.centers)
        own = np.arange(k)[:, None]
        others = np.arange(k - 1)[None] + (np.arange(k - 1)[None] >= own)
        towards = self.centers[others] - self.centers[own]
        room = ((towards**2).sum(axis=2) + self.offsets[own] - self.offsets[others])[..., None]
        return jnp.where(room == 0, 0.0, 2 * towards / jnp.where(room == 0, 1.0, room))

    @property
    def repeated(self) -> Bool[Array, " k"]:
        """Whether each centre equals an earlier one, which leaves its cell empty."""
        equal = (self.centers[:, None] == self.centers[None]).all(axis=2)
        return jnp.tril(equal, -1).any(axis=1)

    def on_line(self, radius: Array | None = None) -> tuple[Array, Array]:
        """The breaks, with a further ring of that radius; and the cusps among them."""
        order = jnp.argsort(self.centers[:, 0])
        t, offsets, rings = (
            jnp.asarray(a)[order] for a in (self.centers[:, 0], self.offsets, self.rings)
        )
        gaps = jnp.diff(t)
        cutoffs = (t[:-1] + t[1:]) / 2 - jnp.diff(offsets) / jnp.where(gaps > 0, 2 * gaps, 1.0)
        if radius is not None:
            rings = jnp.concatenate([rings, jnp.full((len(t), 1), radius)], axis=1)
        # A ring outside its cell is no break, and must not tie with one that moves otherwise.
        left, right = jnp.append(-np.inf, cutoffs)[:, None], jnp.append(cutoffs, np.inf)[:, None]
        below, above = t[:, None] - rings, t[:, None] + rings
        below, above = jnp.where(below > left, below, left), jnp.where(above < right, above, right)
        breaks = jnp.concatenate([t, cutoffs, below.ravel(), above.ravel(), self.points])
        return breaks, jnp.append(t[:0] if self.smooth else t, self.points)
