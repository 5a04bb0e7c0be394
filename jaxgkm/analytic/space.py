"""M, and the influence of the centres and of the test error, in two dimensions or more."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgkm._numerics.derivatives import derivative
from jaxgkm._numerics.precision import compiled, compiled_quadrature, machine_epsilon
from jaxgkm._numerics.status import failed, nan_where
from jaxgkm.analytic.line import Terms
from jaxgkm.distributions import Cells, Distribution
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.fans import Fan
from jaxgkm.distributions.polyhedra import probabilities
from jaxgkm.distributions.rays import Cell, Integrand, Rays
from jaxgkm.distributions.reduction import is_reducible, span
from jaxgkm.distributions.regions import Groups
from jaxgkm.distributions.space import cell_of, each_cell
from jaxgkm.distributions.tuning import Integral, full_accuracy, over_cell
from jaxgkm.methods import GeneralizedKMeans
from jaxgkm.penalties import Penalty


def _blocks(penalty: Penalty, cell: Cell, reduced: bool) -> Integrand:
    """A cell's own block of M, then that of each neighbour."""
    squares = (cell.faces**2).sum(axis=1)
    # With e the step to a neighbour, dS / |e| is δ(face·(y − T) − 1) |face|² / 2.
    neighbours = 2 * cell.faces / squares[:, None]

    def integrand(rays: Rays) -> tuple[Array, Array]:
        u, r = rays.directions, rays.distances
        along = (rays.weights * penalty.curvature(r)).sum(axis=0)
        across = (rays.weights * penalty.slope(r) / r).sum(axis=0)
        volume = dot(u.T * (along - across)[None], u) + across.sum() * jnp.eye(u.shape[1])
        pulls = rays.exit_weights * squares[:, None] / 2
        pulls = jnp.where(pulls == 0, 0.0, pulls * penalty.slope(rays.exits)[None])
        own = dot(u.T[None] * (pulls * rays.exits[None])[:, None], u)
        other = own - dot(pulls, u)[:, :, None] * neighbours[:, None]
        blocks = jnp.concatenate([(own.sum(axis=0) - volume)[None], -other])
        if reduced:
            # The span and what lies across it do not couple.
            across_span = np.arange(u.shape[1]) >= u.shape[1] - 2
            blocks = jnp.where((across_span[:, None] == across_span[None])[None], blocks, 0.0)
        size = jnp.abs(along).sum() + jnp.abs(across).sum() + dot(jnp.abs(pulls), rays.exits).sum()
        return blocks.ravel(), jnp.full(blocks.size, size)

    return integrand


@compiled_quadrature
def space_terms(
    method: GeneralizedKMeans, F: Distribution, centers: Array, x: Array, scramble: Array | None
) -> Terms:
    (k, p), measure = centers.shape, F._measure()
    cells = method.boundaries({"centers": centers})

    def row(law: Elliptical, j: Array) -> Integral:
        points, frame = centers - law.loc[None], None
        if is_reducible(law):
            frame, law, fan = span(law, points, scramble)
            points = jnp.pad(dot(points, frame.T), [(0, 0), (0, 2)])
        else:
            law, fan = law.centred, Fan.whole(p, scramble)
        cell = cell_of(cells.around(points), j)
        part = over_cell(
            lambda: (law, cell, _blocks(method.penalty, cell, frame is not None)),
            fan,
            full_accuracy(),
        )
        blocks = part.value[1:].reshape(k, points.shape[1], -1)
        if frame is not None:
            # Every direction out of the span is like the probe.
            outside = jnp.eye(p) - dot(frame.T, frame)
            blocks = (
                dot(dot(frame.T, blocks[:, :-2, :-2]), frame)
                + blocks[:, -2:-1, -2:-1] * outside[None]
            )
        columns = jnp.arange(k)
        blocks = blocks[jnp.where(columns == j, 0, columns + (columns < j))]
        value = jnp.append(part.value[0], jnp.swapaxes(blocks, 0, 1))
        return part._replace(value=value, size=part.size[:2], lost=part.lost[:2])

    rows = each_cell(measure, k, row)
    matrix = jnp.tensordot(measure.weights, rows.value[..., 1:], 1).reshape(k * p, k * p)
    matrix = nan_where(failed(rows.status(True, full_accuracy())), matrix)
    omega = -jax.vmap(lambda x: method.score({"centers": centers}, x)["centers"])(x.reshape(-1, p))
    first = jnp.linalg.solve(matrix, omega.reshape(-1, k * p).T).T
    return Terms(centers, matrix, first.reshape(*x.shape[:-1], k, p), None)


@compiled
def axial_error_terms(
    F: Distribution, centers: Float[Array, "2 p"], first: Float[Array, "*m 2 p"]
) -> tuple[Array, Array, Array, Bool[Array, ""], Bool[Array, ""]]:
    """ER(F), IF(TER) and IF2(TER); whether the model is symmetric about the centres' line, as the
    first needs; and whether D(C) = 0, as the second needs too."""
    measure, weights = Groups.of([F._measure(group) for group in range(2)])
    middle, gap = centers.mean(axis=0), jnp.linalg.norm(centers[1] - centers[0])
    axis = (centers[1] - centers[0]) / gap

    def below(slide: Array) -> Float[Array, " components"]:
        cells = Cells(centers + slide * axis[None])
        return measure.each(lambda law: probabilities(law, cells, None)[0])

    zero = jnp.zeros(())
    masses, densities, slopes = (
        below(zero),
        derivative(below)(zero),
        derivative(derivative(below))(zero),
    )
    # The first cluster stands for the group that leaves the lesser error.
    direct = weights[0].sum() + dot(weights[1] - weights[0], masses)
    signed = jnp.where(direct <= 0.5, 1, -1) * (weights[1] - weights[0])
    means = measure.each(lambda law: law.loc) - middle[None]
    positions = dot(means, axis)

    slide = dot(first.mean(axis=-2), axis)
    apart = first[..., 1, :] - first[..., 0, :]
    tilt_squared = ((apart**2).sum(axis=-1) - dot(apart, axis) ** 2) / gap**2
    second = dot(signed, slopes) * slide**2 + dot(signed, densities * positions) * tilt_squared

    tolerance = machine_epsilon() ** 0.38
    roots = measure.each(lambda law: law.colored(jnp.eye(len(axis))))
    is_round = (jnp.abs(roots / roots[:, :1, :1] - np.eye(len(axis))[None]) <= tolerance).all()
    on_axis = (jnp.abs(means - jnp.outer(positions, axis)) <= tolerance * gap).all()
    optimal = jnp.abs(dot(signed, densities)) <= tolerance * dot(measure.weights, densities)
    return direct, dot(signed, densities) * slide, second, is_round & on_axis, optimal
