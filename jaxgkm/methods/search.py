"""The search for the global optimum: many starts, of which the best are each run to a minimum."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.sorting import argsort
from jaxgkm._numerics.status import failed
from jaxgkm.methods.criterion import Criterion
from jaxgkm.methods.descent import Point, descend, extent, separation
from jaxgkm.methods.grid import grid_starts
from jaxgkm.methods.starts import rough_minima, start_at
from jaxgkm.methods.symmetry import has_mirror_image

# A boundary is tried beyond the atoms of these ranks in their distance from one.
_HOPS = (0, 1, 2, 3, 4, 5, 6, 7, 9, 11, 15, 19, 23, 31, 47, 63)


def _has_grid(criterion: Criterion) -> bool:
    return criterion.shape == (2, 1) and not criterion.method.trims


def _starts(criterion: Criterion, key: PRNGKeyArray, init: Array | None) -> tuple[Array, Array]:
    if init is not None:
        return start_at(criterion, init - criterion.origin)[None], jnp.array(1)
    if criterion.penalty is not None and _has_grid(criterion):
        return grid_starts(criterion.clean, criterion.penalty, criterion.method._refined)
    return rough_minima(criterion, key)


def _hop(criterion: Criterion, z: Array, rank: Array) -> tuple[Array, Bool[Array, ""]]:
    """Slide centres so that a boundary passes an atom; and whether that could find a minimum.

    Each atom near a boundary makes two minima, too close for the starts to tell apart.
    """
    (k, p), cells, measure = criterion.shape, criterion.cells(z), criterion.clean
    atoms, radius, size = measure.atoms.reshape(-1, p), criterion.radius(z), extent(criterion, z)
    own, residuals = jax.vmap(cells.index)(atoms), jax.vmap(cells.residual)(atoms)
    # Each boundary of an atom's cell is a·(x − t) = 1, the trimming edge too.
    faces, distances = cells.faces()[own], jnp.linalg.norm(residuals, axis=1)
    if radius is not None:
        faces = jnp.where((distances <= radius)[:, None, None], faces, np.nan)
        faces = jnp.concatenate([faces, (residuals / distances[:, None] / radius)[:, None]], axis=1)
    lengths = jnp.linalg.norm(faces, axis=2)
    gaps = jnp.nan_to_num((1 - (faces * residuals[:, None]).sum(axis=2)) / lengths, nan=np.inf)
    order = argsort(jnp.abs(gaps).ravel())
    atom, face = jnp.divmod(order[rank], faces.shape[1])

    gap, j = gaps[atom, face], own[atom]
    margin = machine_epsilon() ** 0.5 * measure.scale + 8 * machine_epsilon() * jnp.abs(z).max()
    # The radius gives way a little as a centre moves, so the edge is passed with room to spare.
    slide = jnp.where(face == k - 1, 2 * gap, gap) + jnp.copysign(margin, gap)
    movers = (jnp.arange(k) == j) | (jnp.arange(k) == face + (face >= j))
    shift = -slide * faces[atom, face] / lengths[atom, face]
    centers = criterion.centers(z) + jnp.where(movers[:, None], shift[None], 0.0)
    passed = jnp.where(jnp.abs(gaps) <= jnp.abs(gap), measure.masses[:, None], 0.0).sum()
    return criterion.with_centers(z, centers), jnp.abs(gap) < size * jnp.minimum(0.5, 50 * passed)


def _blur(criterion: Criterion, point: Point) -> Float[Array, ""]:
    """How far apart two finds of one minimum can be."""
    rounding = machine_epsilon() ** 0.6 * jnp.abs(criterion.centers(point.z)).max()
    return (1e-3 + 30 * point.noise) * criterion.clean.scale + rounding


def _choose(criterion: Criterion, best: Point, found: Point) -> tuple[Point, Array, Array]:
    """The better of two minima; whether `found` is clearly better; and whether they tie."""
    gain, centers = best.objective - found.objective, criterion.centers(found.z)
    close = (jnp.abs(gain) <= found.doubt + best.doubt) & jnp.isfinite(found.objective)
    same = separation(centers, criterion.centers(best.z)) <= _blur(criterion, found)
    replace = jnp.where(close & (found.converged != best.converged), found.converged, gain > 0)
    # If an integral fails anywhere, nothing is known to be the best.
    better = jax.tree.map(partial(jnp.where, replace | failed(found.status)), found, best)
    return better, (gain > 0) & ~close, close & ~same & found.converged & best.converged


def search(
    criterion: Criterion, key: PRNGKeyArray, init: Float[Array, "k p"] | None
) -> tuple[Point, Bool[Array, ""]]:
    """The best minimum from the starts and from hops, and whether another ties it."""
    method, (starts, count) = criterion.method, _starts(criterion, key, init)
    tol = jnp.asarray(machine_epsilon() ** 0.6 if method.tol is None else method.tol)
    crossings = criterion.clean.masses.size * (method.k - 1 + method.trims)
    searching = init is None and criterion.penalty is not None
    hops = sum(rank < crossings for rank in _HOPS) if searching else 0

    def unfinished(state: tuple[Point, Array, Array]) -> Array:
        best, tied, index = state
        return (index < count + hops) & ~failed(best.status) & ~(tied & best.flat)

    def attempt(state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        best, tied, index = state
        start, wanted = starts[jnp.minimum(index, len(starts) - 1)], index < count
        rival = best._replace(converged=best.converged & wanted)
        if hops:
            hopped, possible = _hop(
                criterion, best.z, jnp.array(_HOPS)[jnp.maximum(index - count, 0)]
            )
            start, wanted = jnp.where(wanted, start, hopped), wanted | possible
        found = descend(criterion, start, tol, jnp.where(wanted, method._newton_steps, -1), rival)
        best, improved, ties = _choose(criterion, best, found)
        # After a hop that helps, hop again from there.
        index = jnp.where(improved & (index >= count), count, index + 1)
        return best, ~improved & (tied | ties), index

    state = Point.unexamined(criterion, starts[0]), jnp.array(False), jnp.zeros_like(count)
    best, tied, _ = lax.while_loop(unfinished, attempt, state)
    if searching and not _has_grid(criterion):
        tied |= has_mirror_image(criterion.clean, criterion.centers(best.z), _blur(criterion, best))
    return best, tied
