"""The corners of a cell as seen from its centre, where angular panels must end.

Coordinates are whitened, the centre is the origin, and the first axis is the one that the slices
turn about. A corner is a direction d with a `nearness`, so that it lies at d / nearness; that is
0 for one at infinity. Candidates that do not exist are NaN, and fail every comparison.
"""

from itertools import combinations
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgkm._numerics.precision import machine_epsilon

# The ratio of a component's axes from which it counts as elongated.
_ELONGATED = 6.0


class View(NamedTuple):
    """One cell and one component, in two or three dimensions."""

    faces: Float[Array, "f d"]  # the cell is where face·z ≤ 1 for each
    metric: Float[Array, "d d"]  # z′ metric z is the squared distance before whitening
    rings: Float[Array, " r"]
    radius: Float[Array, ""] | None  # nothing beyond it is kept
    mean: Float[Array, " d"]
    shells: Float[Array, " s"]  # squared radii about the mean; negative if missed

    @property
    def spheres(self) -> Array:
        return self.rings if self.radius is None else jnp.append(self.rings, self.radius)

    @property
    def walls(self) -> Array:
        """The faces, and without a ball the one at infinity."""
        return jnp.pad(self.faces, [(0, int(self.radius is None)), (0, 0)])

    def holds(self, d: Float[Array, "n d"], nearness: Float[Array, " n"]) -> Bool[Array, " n"]:
        """Whether the candidates are in the cell or on its boundary."""
        bound = _dot(d[:, None], self.walls[None]).max(axis=1, initial=0.0)
        if self.radius is not None:
            bound = jnp.maximum(bound, jnp.sqrt(_dot(d, _times(self.metric, d))) / self.radius)
        size = jnp.abs(d).max(axis=1) * jnp.abs(self.faces).max(initial=0.0)
        return (nearness >= bound - machine_epsilon() ** 0.7 * (size + nearness)) & d.any(axis=1)


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(axis=-1)


def _times(matrix: Array, z: Array) -> Array:
    return _dot(matrix[None], z[:, None])


def _turned(z: Float[Array, "n 2"]) -> Float[Array, "n 2"]:
    return jnp.stack([-z[:, 1], z[:, 0]], axis=1)


def _subsets(rows: Array, size: int) -> list[Array]:
    """The first, second, … member of every subset of that size."""
    members = np.array(list(combinations(range(len(rows)), size)), int).reshape(-1, size)
    return [rows[member] for member in members.T]


def _each_pair(first: Array, second: Array) -> tuple[Array, Array]:
    tiles = (len(first), *[1] * (second.ndim - 1))
    return jnp.repeat(first, len(second), axis=0), jnp.tile(second, tiles)


def _pierce(
    foot: Array, along: Array, metric: Array, squared_radius: Array, missing: bool = False
) -> Array:
    """Both points where each line, foot + s·along, meets a sphere about the origin.

    With `missing`, their like on the lines that just miss it.
    """
    pushed = _times(metric, along)
    length = _dot(along, pushed)
    foot = foot - along * (_dot(foot, pushed) / length)[:, None]
    room = squared_radius - _dot(foot, _times(metric, foot))
    room = jnp.where(room > -squared_radius / 4, -room, np.nan) if missing else room
    step = jnp.sqrt(room / length)[:, None] * along
    return jnp.concatenate([foot - step, foot + step])


def _line(normal: Float[Array, "n 2"], level: Array) -> tuple[Array, Array]:
    """A point on normal·z = level, and the direction of that line."""
    return normal * (level / _dot(normal, normal))[:, None], _turned(normal)


def _edge(first: Array, second: Array, level: Array) -> tuple[Array, Array]:
    """The same for the line where first·z = 1 and second·z = level."""
    along = jnp.cross(first, second)
    foot = jnp.cross(second, along) + level[:, None] * jnp.cross(along, first)
    return foot / _dot(along, along)[:, None], along


def _on_shells(view: View) -> Float[Array, "n 2"]:
    """Where rays graze a shell, and where faces and rings cross it. The metric is then round."""
    mean, distance = view.mean[None], _dot(view.mean, view.mean)

    def on(shell: Array) -> Array:
        # Each is where the shell meets a line: the origin's polar, a face, or a common chord.
        chords = (view.spheres**2 / view.metric[0, 0] + distance - shell) / 2
        normals = jnp.concatenate([mean, view.faces, jnp.tile(mean, (len(chords), 1))])
        levels = jnp.concatenate([(distance - shell)[None], jnp.ones(len(view.faces)), chords])
        return mean + _pierce(*_line(normals, levels - _dot(normals, mean)), jnp.eye(2), shell)

    return jax.vmap(on)(view.shells).reshape(-1, 2)


def pinch(metric: Float[Array, "2 2"]) -> Float[Array, ""]:
    """The angle, in (0, π), at which a step is shortest before whitening; NaN unless by far.

    Distances change fast about it, so panels should end there.
    """
    (a, b), (_, c) = lax.stop_gradient(metric)
    elongated = a * c - b**2 < (a + c) ** 2 / _ELONGATED**2
    return jnp.where(elongated, (jnp.arctan2(2 * b, a - c) + np.pi) / 2, np.nan)


def slice_corners(view: View) -> Float[Array, " n"]:
    """The angles, in (0, π), of the corners in the upper half-plane; NaN in spare places."""
    first, second = _subsets(view.walls, 2)
    meetings = _turned(first - second)
    meetings = jnp.where(meetings[:, 1:] < 0, -meetings, meetings)
    faces, spheres = _each_pair(view.faces, view.spheres)
    points = _pierce(*_line(faces, jnp.ones(())), view.metric, spheres**2)
    if view.shells.size:
        points = jnp.concatenate([points, _on_shells(view)])
    d = jnp.concatenate([meetings, points])
    nearness = jnp.append(_dot(meetings, first), jnp.ones(len(points)))
    real = lax.stop_gradient(view).holds(*lax.stop_gradient((d, nearness))) & (d[:, 1] > 0)
    return jnp.where(real, jnp.arctan2(d[:, 1], d[:, 0]), np.nan)


def turning_points(view: View) -> Float[Array, " n"]:
    """The azimuths, in (−π, π), at which slices gain or lose a corner; NaN in spare places.

    A slice's integral has two derivatives there, so these need not move.
    """
    first, second, third = _subsets(view.walls, 3)
    vertices = jnp.cross(first - second, first - third)
    vertices, first = jnp.concatenate([vertices, -vertices]), jnp.tile(first, (2, 1))

    (one, spheres), (other, _) = (_each_pair(a, view.spheres) for a in _subsets(view.faces, 2))
    edges = _pierce(*_edge(one, other, jnp.ones(len(one))), view.metric, spheres**2)
    # A slice touches the rim of a face at the z for which (metric z)₁ = radius² · face₁.
    faces, spheres = _each_pair(view.faces, view.spheres)
    axis = jnp.broadcast_to(view.metric[:1], faces.shape)
    tangents = _edge(faces, axis, spheres**2 * faces[:, 0])
    rims = _pierce(*tangents, view.metric, spheres**2)
    # An axis that passes just inside a rim has no such slice, but a sharp bend in its place.
    bends = _pierce(*tangents, view.metric, spheres**2, missing=True)

    d = jnp.concatenate([vertices, edges, rims])
    nearness = jnp.append(_dot(vertices, first), jnp.ones(len(edges) + len(rims)))
    d = jnp.concatenate([jnp.where(view.holds(d, nearness)[:, None], d, np.nan), bends])
    return jnp.arctan2(d[:, 2], d[:, 1])


def pinched_slices(metric: Float[Array, "3 3"]) -> Float[Array, " 2"]:
    """The azimuths of the two slices with the sharpest `pinch`; NaN if that is not sharp."""
    # The least of the metric over the first coordinate, for each direction across the axis.
    azimuth = pinch(metric[1:, 1:] - jnp.outer(metric[1:, 0], metric[0, 1:]) / metric[0, 0])
    return jnp.stack([azimuth, azimuth - np.pi])
