"""The mass of curved cells, exact along lines through the mean. It has no derivative."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxgkm._numerics.parabolas import Parabolas
from jaxgkm._numerics.quasi_random import sobol, to_sphere
from jaxgkm.distributions.elliptical import Elliptical

_BLOCK = 2048


def _directions(p: int, lines: int, scramble: ArrayLike | None) -> Float[Array, "lines p"]:
    if p > 2:
        return to_sphere(sobol(lines, p, scramble))
    angles = np.pi * (jnp.arange(lines) + sobol(1, 1, scramble)[0]) / lines
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)


def masses_of_lowest(
    law: Elliptical,
    along: Callable[[Array, Array], Parabolas],
    lines: int,
    scramble: ArrayLike | None,
) -> Float[Array, " k"]:
    """The probability that each of k costs is the least; `along` gives them on lines."""

    def block(directions: Array) -> Array:
        costs = along(law.loc, law.colored(directions * law.radial.unit))
        cutoffs, labels = costs.lowest()
        below = jnp.sign(cutoffs) * law.radial.cdf(jnp.abs(cutoffs) * law.radial.unit) / 2
        masses = jnp.diff(jnp.pad(below, [(1, 1), (0, 0)], constant_values=(-0.5, 0.5)), axis=0)
        owned = labels[None] == jnp.arange(len(costs.a))[:, None, None]
        return jnp.where(owned, masses[None], 0).sum(axis=(1, 2))

    directions = _directions(law.radial.p, lines, scramble)
    blocks = directions.reshape(-1, min(lines, _BLOCK), law.radial.p)
    return lax.map(block, blocks).sum(axis=0) / lines
