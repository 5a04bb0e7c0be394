"""Expectations in two dimensions or more."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Int, PyTree

from jaxgkm._numerics.status import Status, first_status
from jaxgkm.distributions.cells import Cells
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.fans import Fan
from jaxgkm.distributions.integrals import over_atoms
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.rays import Cell
from jaxgkm.distributions.tuning import Integral, at_points, full_accuracy, over_cell


def cell_of(cells: Cells, j: Array, radius: Array | None = None) -> Cell:
    pole, faces, rings = (jnp.asarray(a)[j] for a in (cells.centers, cells.faces(), cells.rings))
    return Cell(pole, faces, rings, radius, cells.smooth)


def each_cell(measure: Measure, k: int, function: Callable[..., PyTree], *tables: PyTree) -> PyTree:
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

    value = over_atoms(measure, jax.vmap(flat)) if measure.atoms.size else jnp.zeros(())
    status = first_status((~jnp.isfinite(value).all(), Status.NOT_FINITE))
    if measure.stacks:
        fan = Fan.whole(p, scramble)
        parts = each_cell(measure, 1 if cells is None else len(cells.centers), integral)
        value += dot(measure.weights, parts.value.sum(axis=1))[1:]
        status = jnp.maximum(status, parts.status(True, full_accuracy()))
    return ravel_pytree(real(jnp.zeros(p)))[1](value), status
