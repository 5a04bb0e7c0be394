"""The mean products of an M-estimator's score, which are the middle of its sandwich."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.fans import Fan
from jaxgkm.distributions.integrals import integral_status, integrate
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.rays import Rays
from jaxgkm.distributions.reduction import moments_of_points
from jaxgkm.distributions.space import cell_of, each_cell
from jaxgkm.distributions.tuning import Integral, at_points, full_accuracy, over_cell

if TYPE_CHECKING:
    from jaxgkm.methods.criterion import Criterion


def score_products(criterion: "Criterion", z: Array) -> tuple[Array, Int[Array, ""]]:
    """As `Equations.products`."""
    p, measure, radius = criterion.shape[1], Measure(criterion.measure.stacks), criterion.radius(z)
    penalty, scramble, size = criterion.penalty, criterion.scramble, 2 + criterion.free

    def products(terms: Float[Array, "m terms"]) -> Float[Array, "m terms terms"]:
        terms = terms.at[:, 1].set(0.0)
        return terms[:, None] * terms[..., None]

    if p == 1:
        problem = (
            measure,
            lambda x: products(criterion.terms_at(z, x)),
            *criterion.cells(z).on_line(radius),
        )
        return integrate(*problem), integral_status(*problem)

    def by_points(law: Elliptical, j: Array) -> tuple[Array, Integral]:
        def setup() -> tuple:
            integrand = at_points(lambda x: products(criterion.terms(z, x)).ravel())
            return law, cell_of(criterion.cells(z), j, radius), integrand

        integral = over_cell(setup, Fan.whole(p, scramble), full_accuracy())
        return integral.value[1:].reshape(size, size), integral

    def by_distances(law: Elliptical, j: Array) -> tuple[Array, Integral]:
        assert penalty is not None
        cells, points = criterion.cells(lax.stop_gradient(z)), criterion.centers(z) - law.loc[None]

        def slopes(rays: Rays) -> tuple[Array, Array]:
            return jnp.ones_like(rays.distances)[None], penalty.slope(rays.distances)

        (table,), integral = moments_of_points(
            law, points, lambda t: (cell_of(cells.around(t), j, radius), slopes), scramble, 2
        )
        places = jax.nn.one_hot(jnp.append(0, 2 + p * j + jnp.arange(p)), size)
        return dot(dot(places.T, table), places), integral

    count = criterion.pairs[1]
    tables, parts = each_cell(measure, count, by_points if penalty is None else by_distances)
    table = jnp.tensordot(measure.weights, tables.sum(axis=1), 1, precision="highest")
    return table, parts.status(radius is None, full_accuracy())
