"""The error of a rule in space whose boundaries have no formula, and are found along each ray."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgkm._numerics.quadrature import stretched
from jaxgkm._numerics.status import failed, nan_where
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.radial import Window
from jaxgkm.distributions.rays import Cell, Rays
from jaxgkm.distributions.reduction import over_cell_of_points
from jaxgkm.distributions.space import each_cell
from jaxgkm.distributions.tuning import Integral, full_accuracy

_GRID = 48
_HALVINGS = 22
_MOST_CROSSINGS = 4


class Groups(NamedTuple):
    """The components that have a density, and the weight of each in each group."""

    measure: Measure
    weights: Float[Array, "groups components"]

    @staticmethod
    def of(groups: list[Measure]) -> "Groups":
        def mixed(shares: np.ndarray) -> Measure:
            return Measure.mix(
                zip(shares.tolist(), (Measure(g.stacks) for g in groups), strict=True)
            )

        weights = jnp.stack([mixed(row).weights for row in np.eye(len(groups))])
        return Groups(mixed(np.ones(len(groups))), weights)

    def posteriors(self, x: Float[Array, "m p"]) -> Float[Array, "groups m"]:
        logs = self.measure.each(lambda law: law._log_density(x))
        top = lax.stop_gradient(logs.max(axis=0, keepdims=True))
        # Outside every support, the priors decide.
        densities = jnp.where(
            top == -np.inf, 1.0, jnp.exp(logs - jnp.where(top == -np.inf, 0.0, top))
        )
        joint = (self.weights[..., None] * densities[None]).sum(axis=1)
        return joint / jnp.maximum(joint.sum(axis=0, keepdims=True), np.finfo(x.dtype).tiny ** 0.25)

    def likeliest(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        first, *others = self.posteriors(x)
        label = jnp.zeros(len(x), np.int32)
        for group, posterior in enumerate(others, 1):
            label, first = jnp.where(posterior > first, group, label), jnp.maximum(posterior, first)
        return label


def _crossings(label: Callable[[Array], Array], steps: Array, window: Window, heavy: bool) -> Array:
    """The first few radii, along each step from the origin, at which the label changes; or NaN."""
    steps, window = lax.stop_gradient((steps, window))

    def labels(r: Float[Array, "n rays"]) -> Array:
        return label((r[..., None] * steps[None]).reshape(r.size, -1)).reshape(r.shape)

    even = jnp.linspace(0, 1, _GRID)[:, None]
    near, far, peak, width = (a[None] for a in window)
    grid = stretched(near, far, peak, width, even, even, heavy)[0]
    seen = labels(grid)
    passed = (seen[1:] != seen[:-1]).cumsum(axis=0)
    cell = (passed[None] <= np.arange(_MOST_CROSSINGS)[:, None, None]).sum(axis=1)
    low, high, before = (
        jnp.take_along_axis(a, cell, axis=0, mode="clip") for a in (grid[:-1], grid[1:], seen)
    )

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        same = labels(middle) == before
        return jnp.where(same, middle, ends[0]), jnp.where(same, ends[1], middle)

    low, high = lax.fori_loop(0, _HALVINGS, halve, (low, high))
    return jnp.where(cell < _GRID - 1, (low + high) / 2, np.nan)


def misclassified_density(
    rule: Groups, model: Groups, scramble: ArrayLike | None
) -> Float[Array, ""]:
    """The mass of the `model` that is not in the group which is likeliest under the `rule`.

    It is the mean of 1 less the posterior of that group. For the model's own Bayes rule that is
    continuous, so the result is right to some 1e-7 though no panel ends at a corner.
    """

    def means(pair: tuple[Groups, Groups]) -> list[Array]:
        return [laws.loc for groups in pair for _, laws in groups.measure.stacks]

    pair = rule, model
    sizes = np.cumsum([len(locs) for locs in means(pair)])[:-1]
    reducible = all(laws.root.ndim == 1 for groups in pair for _, laws in groups.measure.stacks)

    heavy = not all(laws.radial.is_normal for _, laws in model.measure.stacks)

    def setup(points: Array) -> tuple:
        rule, model = eqx.tree_at(means, pair, jnp.split(points, sizes))

        def integrand(rays: Rays) -> tuple[Array, Array]:
            x = (rays.distances[..., None] * rays.directions[None]).reshape(rays.weights.size, -1)
            others = np.arange(len(model.weights))[:, None] != rule.likeliest(x)[None]
            wrong = jnp.where(others, model.posteriors(x), 0.0).sum(axis=0)
            return dot(rays.weights.ravel(), wrong)[None], rays.weights.sum()[None]

        def crossings(steps: Array, window: Window) -> Array:
            return _crossings(lax.stop_gradient(rule).likeliest, steps, window, heavy)

        origin = jnp.zeros(points.shape[1])
        return Cell(origin, origin[None][:0], origin[:0], crossings=crossings), integrand

    accuracy = full_accuracy() * (10 if model.measure.dimension == 2 else 1000)

    def integral(law: Elliptical, _: Array) -> Integral:
        points = jnp.concatenate(means(pair)) - law.loc[None]
        return over_cell_of_points(law, points, setup, scramble, accuracy, reducible=reducible)

    parts = each_cell(model.measure, 1, integral)
    error = dot(model.measure.weights, parts.value[:, 0, 1])
    return nan_where(failed(parts.status(True, 1000 * full_accuracy())), error)
