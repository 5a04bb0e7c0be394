"""The search for the global optimum of a distribution: many starts, each run to a minimum."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.sorting import argsort, prefix_sums, sort
from jaxgkm.distributions.integrals import smooth_nodes
from jaxgkm.distributions.measure import Measure
from jaxgkm.methods.criterion import Criterion
from jaxgkm.methods.descent import Point, descend

# Trial positions for a centre, in each component's latent variable. They are not symmetric,
# so that no start sits on a symmetric model's saddle.
_LATENT_SITES = (-5.2, -3.4, -2.3, -1.6, -0.93, -0.47, 0.02, 0.51, 1.04, 1.7, 2.5, 3.6, 5.0)
_MOST_ATOM_SITES = 64
_MOST_SMOOTH_SITES = 256
# The cut-off is tried beyond this many of the atoms on either side of it.
_HOPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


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


def grid_starts(criterion: Criterion, count: int) -> tuple[Float[Array, "count 2"], Array]:
    """The best local minima of a rough objective over all pairs of sites, and their number."""
    measure, none = criterion.measure, jnp.zeros(0)
    x, weights = smooth_nodes(measure, none, none)
    x, weights = jnp.append(x, measure.atoms), jnp.append(weights, measure.masses)
    order = argsort(x)
    x, weights, sites = x[order], weights[order], _sites(measure)

    costs = criterion.penalty.loss(x[:, None] - sites[None])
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


def _hop(t: Array, atoms: Array, hop: Array, scale: Array) -> tuple[Array, Bool[Array, ""]]:
    """Slide the centres so that the cut-off passes some atoms; and whether there are so many.

    Each atom near the cut-off makes two minima, too close for the grid to tell apart.
    """
    cutoff, rightwards, count = t.mean(), hop % 2 == 0, jnp.asarray(_HOPS)[hop // 2]
    passed = jnp.searchsorted(atoms, cutoff, side="right")
    index = jnp.where(rightwards, passed + count - 1, passed - count)
    margin = machine_epsilon() ** 0.5 * scale + 8 * machine_epsilon() * jnp.abs(t).max()
    slide = atoms[index] - cutoff + jnp.where(rightwards, margin, -margin)
    return t + slide, (index >= 0) & (index < len(atoms)) & (jnp.abs(slide) < (t[1] - t[0]) / 2)


def _choose(best: Point, found: Point, scale: Array) -> tuple[Point, Array, Array]:
    """The better of two minima; whether `found` is clearly better; and whether they tie."""
    gain = best.objective - found.objective
    rounding = machine_epsilon() ** 0.75 * jnp.abs(found.objective)
    close = (jnp.abs(gain) <= rounding) & jnp.isfinite(found.objective)
    same = jnp.isclose(found.centers, best.centers, machine_epsilon() ** 0.6, scale / 1e3).all()
    replace = jnp.where(close & (found.converged != best.converged), found.converged, gain > 0)
    better = jax.tree.map(partial(jnp.where, replace), found, best)
    return better, (gain > 0) & ~close, close & ~same & found.converged & best.converged


def search(
    criterion: Criterion, starts: Array, count: Array, tol: Array, max_iter: Array, hop: bool
) -> tuple[Point, Bool[Array, ""]]:
    """The best minimum from the first `count` starts and from hops, and whether another ties it."""
    measure = criterion.measure
    hops = 2 * sum(atoms <= len(measure.atoms) for atoms in _HOPS) if hop else 0
    atoms = sort(measure.atoms) if hops else None

    def attempt(state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        best, tied, index = state
        start, wanted = starts[jnp.minimum(index, len(starts) - 1)], index < count
        if atoms is not None:
            hop = jnp.maximum(index - count, 0)
            hopped, possible = _hop(best.centers, atoms, hop, measure.scale)
            start, wanted = jnp.where(wanted, start, hopped), wanted | possible
        found = descend(criterion, start, tol, jnp.where(wanted, max_iter, -1))
        best, improved, ties = _choose(best, found, measure.scale)
        # After a hop that helps, hop again from there.
        index = jnp.where(improved & (index >= count), count, index + 1)
        return best, ~improved & (tied | ties), index

    state = Point.unexamined(starts[0]), jnp.array(False), jnp.zeros_like(count)
    best, tied, _ = lax.while_loop(lambda state: state[2] < count + hops, attempt, state)
    return best, tied
