"""Starts for two centres on the line, where prefix sums can score every pair of trial sites."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxgkm._numerics.sorting import argsort, prefix_sums, sort
from jaxgkm.distributions.integrals import smooth_nodes
from jaxgkm.distributions.measure import Measure
from jaxgkm.penalties import Penalty

# Trial positions for a centre, in each component's latent variable. They are not symmetric,
# so that no start sits on a symmetric model's saddle.
_LATENT_SITES = (-5.2, -3.4, -2.3, -1.6, -0.93, -0.47, 0.02, 0.51, 1.04, 1.7, 2.5, 3.6, 5.0)
_MOST_ATOM_SITES = 64
_MOST_SMOOTH_SITES = 256


def _thinned(points: Array, most: int) -> Array:
    """At most `most` of the points, evenly spread by rank, with both extremes."""
    ranks = np.linspace(0, len(points) - 1, min(most, len(points))).round().astype(int)
    return sort(points)[ranks]


def _sites(measure: Measure) -> Float[Array, " sites"]:
    """Where a centre might be: across each component, on atoms, and in the gaps between."""
    spread = measure.each(lambda family: family._position(jnp.asarray(_LATENT_SITES))).ravel()
    atoms = _thinned(measure.atoms, _MOST_ATOM_SITES) if measure.atoms.size else measure.atoms
    sites = sort(jnp.append(_thinned(spread, _MOST_SMOOTH_SITES), atoms))
    thirds = sites[:-1, None] + jnp.diff(sites)[:, None] * np.arange(3)[None] / 3
    sites = jnp.append(thirds, sites[-1])
    # A site that repeats would make a plateau of false minima, so it is sent to infinity.
    repeats = jnp.diff(sites, prepend=-np.inf) < 1e-6 * measure.scale
    return sort(jnp.where(repeats, np.inf, sites))


def grid_starts(
    measure: Measure, penalty: Penalty, count: int
) -> tuple[Float[Array, "count 2"], Array]:
    """The best local minima of a rough objective over all pairs of sites, and their number."""
    none = jnp.zeros(0)
    x, weights = smooth_nodes(measure, none, none)
    x, weights = jnp.append(x, measure.atoms), jnp.append(weights, measure.masses)
    order = argsort(x)
    x, weights, sites = x[order], weights[order], _sites(measure)

    costs = penalty.loss(x[:, None] - sites[None])
    costs = jnp.where(weights[:, None] > 0, weights[:, None] * costs, 0.0)
    costs = jnp.pad(costs, [(1, 1), (0, 0)])
    # Each side is summed from its own end, so that a remote outlier cancels nothing.
    left, right = prefix_sums(costs), prefix_sums(costs[::-1])[::-1]
    first, second = np.indices((len(sites),) * 2, sparse=True)
    split = jnp.searchsorted(x, sites[first] / 2 + sites[second] / 2, side="right")
    rough = left[split, first] + right[split + 1, second]
    is_pair = (first < second) & (sites[second] < np.inf)
    rough = jnp.where(is_pair & ~jnp.isnan(rough), rough, np.inf)

    lowest_nearby = lax.reduce_window(rough, np.inf, lax.min, (3, 3), (1, 1), "SAME")
    minima = jnp.where(rough == lowest_nearby, rough, np.inf).ravel()
    found = jnp.clip(jnp.isfinite(minima).sum(), 1, count)

    # There are usually one or two, so picking them off is faster than sorting.
    def pick(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        minima, best = state
        index = jnp.argmin(minima)
        return minima.at[index].set(np.inf), best.at[i].set(index)

    _, best = lax.fori_loop(0, found, pick, (minima, jnp.zeros(count, int)))
    return sites[jnp.stack(jnp.divmod(best, len(sites)), axis=1)], found
