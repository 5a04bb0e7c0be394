"""A method's mean loss and mean score under a distribution, as functions of one flat vector z.

z holds the centres, then any other parameters, then the trimming radius if there is one.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgkm._numerics.derivatives import by_jacobian
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.roots import bisect
from jaxgkm._numerics.status import Status, failed, first_status, nan_where
from jaxgkm.distributions import Cells, Distribution
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.fans import Fan
from jaxgkm.distributions.integrals import integral_status, integrate, over_atoms
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.polyhedra import squared_distances
from jaxgkm.distributions.rays import Rays
from jaxgkm.distributions.reduction import over_cell_of_points
from jaxgkm.distributions.space import cell_of, each_cell
from jaxgkm.distributions.tuning import Effort, Integral, at_points, finer, full_accuracy, over_cell
from jaxgkm.methods.base import Fit
from jaxgkm.methods.equations import Equations, Optimum, Sums, in_shares
from jaxgkm.methods.products import score_products
from jaxgkm.penalties import Squared

if TYPE_CHECKING:
    from jaxgkm.methods.estimator import MEstimator

type Theta = dict[str, Any]


class Criterion(Equations):
    """The terms are 1, the loss and the score."""

    def __init__(self, method: "MEstimator", F: Distribution, scramble: ArrayLike | None) -> None:
        self.method, self.penalty, origin = (
            method,
            method._penalty,
            F._unperturbed._measure().origin,
        )
        origin = jnp.zeros_like(origin) if self.penalty is None else origin
        super().__init__(F, method.k, method.alpha, method.trims, origin, scramble)
        like = method.initial(jnp.zeros(self.shape), jnp.ones(()))
        self._unravel = ravel_pytree(_centers_first(like))[1]
        self.free = len(_flat(like))
        # A penalty's kinks may take a search to find, and do not move with the centres.
        self._cells = None if self.penalty is None else method.boundaries(like)

    def pack(self, theta: Theta, radius: Any) -> Float[Array, " z"]:
        return jnp.append(_flat(theta), radius) if self.trims else _flat(theta)

    def theta(self, z: Float[Array, " z"]) -> Theta:
        centers, others = self._unravel(z[: self.free])
        return {"centers": centers, **others}

    def centers(self, z: Float[Array, " z"]) -> Float[Array, "k p"]:
        return z[: np.prod(self.shape)].reshape(self.shape)

    def with_centers(self, z: Array, centers: Float[Array, "k p"]) -> Float[Array, " z"]:
        return jnp.append(centers, z[centers.size :])

    def cells(self, z: Float[Array, " z"]) -> Cells:
        if self._cells is None:
            return self.method.boundaries(self.theta(z))
        return self._cells.around(self.centers(z))

    def distances(self, z: Array, x: Float[Array, "m *p"]) -> Float[Array, " m"]:
        """To the centre of each point's cell."""
        residuals = jax.vmap(self.cells(z).residual)(x.reshape(-1, self.shape[1]))
        away = residuals.any(axis=1)
        lengths = jnp.linalg.norm(jnp.where(away[:, None], residuals, 1.0), axis=1)
        return jnp.where(away, lengths, 0.0)

    def _terms(self, z: Array, x: Float[Array, " p"]) -> Float[Array, " 1+free"]:
        method, theta = self.method, self.theta(z)
        loss = method.loss(theta, x) if method.has_loss else jnp.zeros(())
        score = method.score(theta, x)
        if jnp.shape(loss) or jax.tree.map(jnp.shape, score) != jax.tree.map(jnp.shape, theta):
            raise ValueError("loss must return one number, and score a dict shaped like theta")
        return jnp.append(loss, _flat(score))

    def terms(self, z: Array, x: Float[Array, "m *p"]) -> Float[Array, "m terms"]:
        """1, the loss and the score of each point, before trimming."""
        rows = jax.vmap(lambda x: self._terms(z, x))(x.reshape(-1, self.shape[1]))
        return jnp.pad(rows, [(0, 0), (1, 0)], constant_values=1.0)

    def smooth(self, z: Float[Array, " z"], accuracy: ArrayLike | None = None) -> Sums:
        """The part of the sums that comes from densities."""
        if not self.clean.stacks:
            none = jnp.zeros((0, 2 + self.free))
            return Sums(none, none, jnp.zeros(()), first_status())
        if self.shape[1] == 1:
            return self._on_line(z)
        accuracy = full_accuracy() if accuracy is None else accuracy
        parts = self._in_space(z, jnp.full(self.pairs, accuracy))
        noise = jnp.maximum(parts.error, parts.noise).max() + 1e3 * machine_epsilon()
        status = parts.status(not self.trims, accuracy)
        return Sums(parts.value.sum(axis=1), parts.size.sum(axis=1), noise, status, parts.levels)

    def near(self, optimum: Optimum, order: int) -> Callable[[Array], Array]:
        levels = optimum.levels
        if levels is not None and order > 1:
            # The rules were tuned on values, and each derivative loses digits.
            quasi = optimum.noise > 100 * full_accuracy()
            levels = jnp.where(quasi, levels, finer(levels, self.shape[1]))
        return self.remembered(levels)

    def remembered(
        self, levels: Array | None
    ) -> Callable[[Array], Float[Array, "components terms"]]:
        """z ↦ the value of `smooth` on those rules; compiled apart, so that its uses are shared."""
        if levels is None:
            return jax.jit(lambda z: self.smooth(z).value)
        return jax.jit(lambda z: self._in_space(z, levels).value.sum(axis=1))

    @property
    def pairs(self) -> tuple[int, int]:
        """How many components and cells there are."""
        return len(self.clean.weights), len(self.cells(jnp.ones(self.free)).centers)

    def _in_space(self, z: Array, efforts: Array) -> Integral:
        integral = self._by_points if self.penalty is None else self._by_distances
        return each_cell(self.clean, efforts.shape[1], partial(integral, z), efforts)

    def kept_terms(self, z: Array, x: Array, shares: Array | None) -> Array:
        return in_shares(shares, self.terms(z, x))

    def _on_line(self, z: Array) -> Sums:
        def integrand(x: Array) -> tuple[Array, Array]:
            terms = self.terms_at(z, x)
            return terms, jnp.abs(lax.stop_gradient(terms))

        def sums() -> tuple[Array, Array]:
            edges = self.cells(z).on_line(self.radius(z))
            return self.clean.each(lambda law: integrate(Measure.of(law), integrand, *edges))

        value, size = sums()
        if self.perturbed:
            # `influence` moves z in a different direction for each x, and all share one Jacobian.
            value = by_jacobian(lambda: sums()[0])
        return Sums(value, size, jnp.asarray(8 * machine_epsilon()), first_status())

    def _by_points(self, z: Array, law: Elliptical, j: Array, effort: Effort) -> Integral:
        def setup() -> tuple:
            cell = cell_of(self.cells(z), j, self.radius(z))
            return law, cell, at_points(lambda x: self._terms(z, x))

        return over_cell(setup, Fan.whole(self.shape[1], self.scramble), effort)

    def _by_distances(self, z: Array, law: Elliptical, j: Array, effort: Effort) -> Integral:
        """The same for a penalty, whose score is Ω′ times a direction that a ray's nodes share."""
        penalty, cells, radius = self.penalty, self.cells(lax.stop_gradient(z)), self.radius(z)
        assert penalty is not None

        def integrand(rays: Rays) -> tuple[Array, Array]:
            losses, slopes = (
                jnp.where(rays.weights == 0, 0.0, f(rays.distances))
                for f in (jnp.vectorize(penalty.value), penalty.slope)
            )
            score = dot((rays.weights * slopes).sum(axis=0), rays.directions)
            loss_size, pull = ((rays.gauges * jnp.abs(a)).sum() for a in (losses, slopes))
            sizes = jnp.append(loss_size, jnp.full(score.shape, pull))
            return jnp.append((rays.weights * losses).sum(), score), sizes

        def setup(centers: Array) -> tuple:
            return cell_of(cells.around(centers), j, radius), integrand

        if type(penalty) is Squared and radius is None and self.shape[1] > 3:
            part = squared_distances(law, cell_of(self.cells(z), j), self.scramble, effort)
        else:
            points = self.centers(z) - law.loc[None]
            part = over_cell_of_points(law, points, setup, self.scramble, effort, vector=True)

        def placed(a: Array) -> Array:
            own = jnp.arange(self.shape[0]) == j
            terms = jnp.append(a[:2], jnp.where(own[:, None], a[None, 2:], 0.0))
            # Coincident centres would each claim the whole cell.
            return jnp.where(self.cells(z).repeated[j], 0.0, terms)

        value, size, lost = jax.tree.map(placed, (part.value, part.size, part.lost))
        return part._replace(value=value, size=size, lost=lost)

    def balance(self, z: Array, sums: Array) -> tuple[Array, Array]:
        return sums[1] / (1 - self.alpha), sums[2:]

    def pins(self, optimum: Optimum) -> tuple[Array, Array]:
        pins = self.clean.follow_atoms(self.centers(optimum.z))[1]
        stuck = (
            jnp.zeros(optimum.z.shape, bool)
            .at[: pins.size]
            .set(optimum.stuck.repeat(self.shape[1]))
        )
        return stuck, self.with_centers(optimum.z, pins)

    def fit_at(self, z: Array, objective: Array, status: Array) -> Fit:
        z, objective = nan_where(failed(status), (z, objective))
        others = self.theta(z)
        centers = others.pop("centers") + self.origin
        value: Any = objective if self.method.has_loss else None
        return Fit(centers, value, None, status, self.radius(z), others or None)

    def as_fit(self, z: Array, sums: Array, status: Array) -> Fit:
        return self.fit_at(z, self.balance(z, sums)[0], status)

    def products(self, z: Array) -> tuple[Array, Int[Array, ""]]:
        return score_products(self, z)

    def steps(self, z: Array) -> Float[Array, "z z"]:
        """On a sample. A spread is a median deviation, along one axis, as a standard deviation."""
        (k, p), masses = self.shape, self.clean.masses
        x, cells = self.clean.atoms.reshape(-1, p), self.cells(z)
        gaps, own = jnp.abs(jax.vmap(cells.residual)(x)), jax.vmap(cells.index)(x)
        # Ties with the centre would make it 0, so they do not count.
        members, counted = (own[None] == jnp.arange(k)[:, None]) * masses[None], gaps > 0

        def median(weights: Float[Array, " n"]) -> Float[Array, " p"]:
            half = dot(weights, counted.astype(z.dtype)) / 2
            below = lambda s: dot(weights, (counted & (gaps <= s[None])).astype(z.dtype)) >= half  # noqa: E731
            return jnp.where(half > 0, bisect(below, jnp.zeros(p), jnp.full(p, np.inf)), 0.0)

        spreads = 1.4826 * lax.map(median, members)
        spreads = jnp.where(spreads > 0, spreads, jnp.where(spreads.any(), spreads.max(), 1.0))
        return jnp.diag(jnp.append(spreads, jnp.minimum(z[k * p :], spreads.max()) / 2))

    def sizes(self, smooth: Sums, z: Array) -> Float[Array, " 1+free"]:
        """The gross loss and pulls, against which the net ones are small."""
        sizes = dot(self.clean.weights, smooth.size)
        if self.clean.atoms.size:
            sizes += over_atoms(self.clean, lambda x: jnp.abs(self.terms_at(z, x)))
        return sizes[1:]

    def status(self, z: Array, found: Int[Array, ""]) -> Int[Array, ""]:
        """Whether the objective is finite and accurate at z, given what `smooth` found there."""
        if self.shape[1] == 1:
            columns = slice(2) if self.penalty is not None else slice(None)
            edges = self.cells(z).on_line(self.radius(z))
            found = integral_status(self.clean, lambda x: self.terms_at(z, x)[:, columns], *edges)
        if self.penalty is None or not self.clean.stacks:
            return found
        invalid = self.penalty.is_invalid(self.clean.scale)
        return first_status((invalid, Status.INVALID_PENALTY), (True, found))


def _centers_first(theta: Theta) -> tuple[Array, Theta]:
    return theta["centers"], {name: value for name, value in theta.items() if name != "centers"}


def _flat(theta: Theta) -> Float[Array, " free"]:
    return ravel_pytree(_centers_first(theta))[0]
