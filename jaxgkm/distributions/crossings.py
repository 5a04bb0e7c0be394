"""Where the densities of groups on the line cross."""

from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.derivatives import implicit_roots
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.quadrature import Mesh
from jaxgkm._numerics.roots import bisect
from jaxgkm._numerics.sorting import sort
from jaxgkm._numerics.status import nan_where
from jaxgkm.distributions.integrals import smooth_nodes
from jaxgkm.distributions.measure import Measure


def leading_groups(groups: list[Measure]) -> tuple[Float[Array, " c"], Int[Array, " c+1"]]:
    """Cut-offs, padded with +∞, and the group with the largest density between them."""
    pairs = list(combinations(range(len(groups)), 2))
    if not pairs:
        return jnp.zeros(0), jnp.zeros(1, np.int32)
    crossings = [_crossings(groups[g], groups[h]) for g, h in pairs]
    cutoffs = jnp.sort(jnp.concatenate([points for points, _ in crossings]))
    left_ends = jnp.append(-np.inf, cutoffs)
    wins = [jnp.zeros(left_ends.shape, np.int32)] * len(groups)
    for (g, h), (points, h_starts_ahead) in zip(pairs, crossings, strict=True):
        passed = ((points[None] <= left_ends[:, None]) & jnp.isfinite(points)[None]).sum(axis=1)
        h_ahead = h_starts_ahead ^ (passed % 2 == 1)
        wins[g], wins[h] = wins[g] + ~h_ahead, wins[h] + h_ahead
    return nan_where(jnp.isnan(cutoffs).any(), cutoffs), jnp.argmax(jnp.stack(wins), axis=0)


def _crossings(first: Measure, second: Measure) -> tuple[Float[Array, " c"], Bool[Array, ""]]:
    """Where two densities cross, padded with +∞, and whether the second leads on the far left."""
    both = Measure.mix([(1.0, first), (1.0, second)])
    none, far = jnp.zeros(0), np.geomspace(30, 1e-10 / machine_epsilon() + 1e3, 32)
    remote = both.each(lambda family: family._median + family._spread * np.append(-far, far))
    grid = sort(jnp.append(smooth_nodes(both, none, none, Mesh(pieces=8))[0], remote))

    def lead(x: Array) -> Array:
        """+1 where the second density is larger, −1 where the first is, and 0 within rounding."""
        a, b = first.log_density(x), second.log_density(x)
        rounding = 8 * machine_epsilon() * jnp.minimum(jnp.abs(a), jnp.abs(b))
        return jnp.where(jnp.abs(b - a) > rounding, jnp.sign(b - a), 0.0)

    signs, index = lead(grid), jnp.arange(len(grid))
    last_decided = jax.lax.cummax(jnp.where(signs != 0, index, 0))[:-1]
    flips = signs[1:] * signs[last_decided] < 0
    room = 2 * both.weights.size + 2
    (cells,) = jnp.nonzero(flips, size=room, fill_value=0)
    found = jnp.arange(room) < flips.sum()
    roots = bisect(
        lambda x: lead(x) == signs[cells + 1], grid[last_decided[cells]], grid[cells + 1]
    )

    def equations(x: Array) -> Array:
        # Where one support ends the densities do not cross, and no mass is at stake.
        regular = found & jnp.isfinite(first.log_density(roots) + second.log_density(roots))
        inside = jnp.where(regular, x, jnp.maximum(first.median, second.median))
        return jnp.where(regular, second.log_density(inside) - first.log_density(inside), x)

    points = jnp.where(found, implicit_roots(equations, roots), np.inf)
    invalid = (flips.sum() > room) | jnp.isnan(grid[-1] + both.total)
    return nan_where(invalid, points), signs[jnp.argmax(signs != 0)] > 0
