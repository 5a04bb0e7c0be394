"""Expectations and probabilities of cells in two dimensions or more."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from jaxgkm._numerics.status import Status, failed, first_status, nan_where
from jaxgkm.distributions.cells import Cells
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.fans import Fan
from jaxgkm.distributions.integrals import over_atoms
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.rays import Cell, Rays
from jaxgkm.distributions.reduction import over_cell_of_points, span
from jaxgkm.distributions.tuning import Integral, at_points, full_accuracy, over_cell


def cell_of(cells: Cells, j: Array, radius: Array | None = None) -> Cell:
    pole, faces, rings = (jnp.asarray(a)[j] for a in (cells.centers, cells.faces(), cells.rings))
    return Cell(pole, faces, rings, radius, cells.smooth)


def each_cell(
    measure: Measure, k: int, function: Callable[..., Integral], *tables: Array
) -> Integral:
    """`function` of a law, a cell's index and their entry in each table, along those two axes."""
    return measure.each(
        lambda law, *rows: jax.vmap(partial(function, law))(jnp.arange(k), *rows), *tables
    )


def expectation(
    measure: Measure, f: Callable[[Array], PyTree], cells: Cells | None, scramble: ArrayLike | None
) -> tuple[PyTree, Int[Array, ""]]:
    """∫ f, where f is smooth but for the boundaries of any `cells`; and its status."""
    p = measure.dimension

    def real(x: Array) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, x.dtype), f(x))

    def flat(x: Array) -> Array:
        return ravel_pytree(real(x))[0]

    def integral(law: Elliptical, j: Array) -> Integral:
        def setup() -> tuple:
            about_mean = Cell(law.loc, jnp.zeros((0, p)), jnp.zeros(0), smooth=False)
            return law, about_mean if cells is None else cell_of(cells, j), at_points(flat)

        return over_cell(setup, fan, full_accuracy())

    value = over_atoms(measure, jax.vmap(flat)) if measure.atoms.size else 0.0
    status = first_status((~jnp.isfinite(value).all(), Status.NOT_FINITE))
    if measure.stacks:
        fan = Fan.whole(p, scramble)
        parts = each_cell(measure, 1 if cells is None else len(cells.centers), integral)
        value += dot(measure.weights, parts.value.sum(axis=1))[1:]
        status = jnp.maximum(status, parts.status(True, full_accuracy()))
    return ravel_pytree(real(jnp.zeros(p)))[1](value), status


def probabilities(law: Elliptical, cells: Cells, scramble: ArrayLike | None) -> Float[Array, " k"]:
    """Of each cell; NaN if the nodes do not hold the whole mass."""
    k = len(cells.centers)
    if k == 1:
        return jnp.ones(1)
    poles, faces = law.whitened(cells.centers - law.loc[None]), law.whitened_normal(cells.faces())
    if k == 2:
        # Two cells are half-spaces. This is how many scales the mean is inside the first.
        normal = jnp.where(faces[0, 0].any(), faces[0, 0], 1.0)
        depth = (1 + dot(normal, poles[0])) / jnp.linalg.norm(normal)
        tail = law.radial.coordinate_tail(jnp.where(depth > 0, depth, -depth))
        if tail is not None:
            both = jnp.where(depth > 0, jnp.stack([1 - tail, tail]), jnp.stack([tail, 1 - tail]))
            return jnp.where(cells.repeated[1], jnp.array([1.0, 0.0]), both)

    standard = eqx.tree_at(lambda law: law.root, law, jnp.ones(()))

    def setup(points: Array) -> tuple:
        return Cell(points[0], points[1:], jnp.zeros(0)), _nothing_but_mass

    def integral(pole: Array, faces: Array) -> Integral:
        if law.radial.p > 3:
            # Sliding the pole along the faces, towards the mean, saves a dimension.
            frame = span(standard, faces, None)[0][: k - 1]
            slide = lax.stop_gradient(dot(dot(frame, pole), frame) - pole)
            pole, faces = pole + slide, faces / (1 - dot(faces, slide))[:, None]
        points = jnp.concatenate([pole[None], faces])
        return over_cell_of_points(standard, points, setup, scramble, full_accuracy())

    parts = jax.vmap(integral)(poles, faces)
    parts = parts._replace(value=jnp.where(cells.repeated[:, None], 0.0, parts.value))
    status = jax.tree.map(lambda a: a[None], parts).status(True, full_accuracy())
    return nan_where(failed(status), parts.value[:, 0])


def _nothing_but_mass(_: Rays) -> tuple[Array, Array]:
    return jnp.zeros(0), jnp.zeros(0)
