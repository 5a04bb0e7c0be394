"""The mass and the moments of cells that have only flat faces.

Whitening keeps faces flat and makes any component spherical, so these need only as many dimensions
as a cell has faces, and one radius.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxgkm._numerics.status import failed, nan_where
from jaxgkm.distributions.cells import Cells
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.rays import Cell, Rays
from jaxgkm.distributions.reduction import over_cell_of_points
from jaxgkm.distributions.tuning import Effort, Integral, full_accuracy


def _whitened_integral(
    law: Elliptical, cell: Cell, scramble: ArrayLike | None, effort: Effort, moments: bool
) -> Integral:
    """The mass; and with `moments`, the integrals of |Z|² and of Z."""
    pole, faces = law.whitened(cell.pole - law.loc), law.whitened_normal(cell.faces)
    if law.radial.p > 3:
        # Sliding the pole along the faces, towards the mean, saves a dimension.
        frame = jnp.linalg.qr(lax.stop_gradient(faces).T)[0]
        slide = lax.stop_gradient(dot(frame, dot(pole, frame)) - pole)
        pole, faces = pole + slide, faces / (1 - dot(faces, slide))[:, None]

    def setup(points: Array) -> tuple:
        return Cell(points[0], points[1:], jnp.zeros(0)), _moments if moments else _nothing

    standard = eqx.tree_at(lambda law: law.root, law, jnp.ones(()))
    points = jnp.concatenate([pole[None], faces])
    return over_cell_of_points(standard, points, setup, scramble, effort, vector=moments)


def _nothing(_: Rays) -> tuple[Array, Array]:
    return jnp.zeros(0), jnp.zeros(0)


def _moments(rays: Rays) -> tuple[Array, Array]:
    r, pole = rays.distances, rays.pole
    squares = dot(pole, pole) + r * (r + 2 * dot(rays.directions, pole)[None])
    first = rays.weights.sum() * pole + dot((rays.weights * r).sum(axis=0), rays.directions)
    size = jnp.full(first.shape, (rays.gauges * (r + jnp.abs(pole).max())).sum())
    return jnp.append((rays.weights * squares).sum(), first), jnp.append(
        (rays.gauges * jnp.abs(squares)).sum(), size
    )


def squared_distances(
    law: Elliptical, cell: Cell, scramble: ArrayLike | None, effort: Effort
) -> Integral:
    """The mass, a share of E|X − nearest pole|² that is right when summed over all the cells, and
    the integral of 2(X − pole)."""
    part, gap = _whitened_integral(law, cell, scramble, effort, moments=True), law.loc - cell.pole
    variance = law.root**2 if law.is_spherical else (law.root**2).sum() / law.radial.p

    def size(a: Array) -> Array:
        pull = 2 * (variance**0.5 * a[2:] + jnp.linalg.norm(gap) * a[0])
        return jnp.concatenate([a[:1], (variance * a[1] + dot(gap, gap) * a[0])[None], pull])

    mass, first = part.value[0], law.colored(part.value[2:])
    loss = variance * part.value[1] + dot(gap, 2 * first + gap * mass)
    value = jnp.append(jnp.stack([mass, loss]), 2 * (first + gap * mass))
    sizes, lost = jax.tree.map(size, (part.size, part.lost))
    return part._replace(value=value, size=sizes, lost=lost)


def probabilities(
    law: Elliptical, cells: Cells, scramble: ArrayLike | None, accuracy: float | None = None
) -> Float[Array, " k"]:
    """Of each cell; NaN if the nodes do not hold the whole mass."""
    k, faces, accuracy = len(cells.centers), cells.faces(), accuracy or full_accuracy()
    if k == 1:
        return jnp.ones(1)
    if k == 2:
        # Two cells are half-spaces. This is how many scales the mean is inside the first.
        normal = jnp.where(cells.repeated[1], 1.0, faces[0, 0])
        depth = 1 - dot(normal, law.loc - cells.centers[0])
        depth /= jnp.linalg.norm(law.whitened_normal(normal))
        tail = law.radial.coordinate_tail(jnp.where(depth > 0, depth, -depth))
        if tail is not None:
            both = jnp.where(depth > 0, jnp.stack([1 - tail, tail]), jnp.stack([tail, 1 - tail]))
            return jnp.where(cells.repeated[1], jnp.array([1.0, 0.0]), both)

    def integral(pole: Array, faces: Array) -> Integral:
        cell = Cell(pole, faces, jnp.zeros(0))
        return _whitened_integral(law, cell, scramble, accuracy, moments=False)

    parts = jax.vmap(integral)(cells.centers, faces)
    parts = parts._replace(value=jnp.where(cells.repeated[:, None], 0.0, parts.value))
    status = jax.tree.map(lambda a: a[None], parts).status(True, accuracy)
    return nan_where(failed(status), parts.value[:, 0])
