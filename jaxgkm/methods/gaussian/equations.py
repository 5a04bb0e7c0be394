"""Normal densities as the fixed point of a concentration step, under any distribution."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag, solve_triangular
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgkm._numerics.derivatives import by_jacobian
from jaxgkm._numerics.matrices import diagonal, inner
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.sorting import first_least
from jaxgkm._numerics.status import Status, failed, first_status, nan_where
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.arcs import Weight
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.moments import has_moments, mean_and_scatter, quadratic_terms, symmetric
from jaxgkm.distributions.partition import Partition
from jaxgkm.distributions.tuning import full_accuracy
from jaxgkm.methods.distances import root
from jaxgkm.methods.equations import Equations, Optimum, Sums, in_shares
from jaxgkm.methods.gaussian.fit import GaussianFit
from jaxgkm.methods.gaussian.likelihood import Model
from jaxgkm.rules import Quadratic


class Frame(NamedTuple):
    origin: Float[Array, "*p"]
    unit: Float[Array, " p"]  # of each column
    alpha: Float[Array, ""]  # the share that is really trimmed


class Densities(Quadratic):
    """LAPACK's factors are far quicker to differentiate and to compile than our own loops."""

    def _whitened(self) -> tuple[Array, Array]:
        roots, p = jnp.linalg.cholesky(self.covariances), self.dimension
        whitening = solve_triangular(roots, jnp.broadcast_to(jnp.eye(p), roots.shape), lower=True)
        logs = jnp.log(diagonal(roots)).sum(axis=1) - jnp.log(self.weights)
        return whitening, p * np.log(2 * np.pi).item() + 2 * logs


def _posterior_and_loss(costs: Array, own: Array) -> Array:
    """The second is what the pooled cost differs by from the mean of the clusters' own."""
    log = jax.nn.log_softmax(-costs / 2, axis=0)[own]
    return jnp.stack([jnp.exp(log), 2 * jnp.exp(log) * log])


def _posterior_products(costs: Array, own: Array) -> Array:
    posteriors = jax.nn.softmax(-costs / 2, axis=0)
    return posteriors * posteriors[own][None]


class NormalEquations(Equations):
    """z holds the centres, the covariances' upper triangles and the weights, in the frame's units.

    After the first two, the terms are each cluster's `quadratic_terms` about its centre.
    """

    def __init__(
        self, model: Model, trims: bool, F: Distribution, frame: Frame, scramble: Any
    ) -> None:
        super().__init__(F, model.room, frame.alpha, trims, frame.origin, scramble)
        (k, p), self.model, self.unit = self.shape, model, frame.unit
        self.width = (p + 1) * (p + 2) // 2
        self.free, self._areas = k * self.width, jnp.outer(self.unit, self.unit)[None]

    def pack(self, centers: Array, covariances: Array, weights: Array, radius: Any) -> Array:
        upper = (covariances / self._areas)[:, *np.triu_indices(self.shape[1])]
        parts = [(centers / self.unit[None]).ravel(), upper.ravel(), weights]
        return jnp.concatenate([*parts, *([jnp.reshape(radius, 1)] if self.trims else [])])

    def unpack(self, z: Array) -> tuple[Array, Array, Array]:
        k, p = self.shape
        centers, upper, weights = jnp.split(z[: self.free], [k * p, self.free - k])
        covariances = symmetric(upper.reshape(k, -1)) * self._areas
        return centers.reshape(k, p) * self.unit[None], covariances, weights

    def rule(self, z: Array) -> Quadratic:
        centers, covariances, weights = self.unpack(z)
        # An empty cluster must still have finite costs and derivatives.
        least = np.finfo(z.dtype).tiny ** 0.4
        return Densities._unchecked(
            centers, covariances, jnp.where(weights > least, weights, least)
        )

    def floor(self, z: Array) -> Float[Array, ""]:
        """No point costs less. For one cluster, `distances` are then Mahalanobis's."""
        return -2 * jax.nn.logsumexp(-self.rule(z)._whitened()[1] / 2)

    def _costs(self, z: Array, x: Array) -> Float[Array, "k m"]:
        rule = self.rule(z)
        whitening, offsets = rule._whitened()
        gaps = x.reshape(1, -1, self.shape[1]) - rule.centers[:, None]
        return (inner(gaps, whitening) ** 2).sum(axis=2) + offsets[:, None]

    def places(self, z: Array, x: Array) -> Float[Array, "k+1 m"]:
        """What each point costs in each cluster, and if it is trimmed."""
        level = self.floor(z) + z[-1] ** 2 if self.trims else np.inf
        return jnp.pad(self._costs(z, x), [(0, 1), (0, 0)], constant_values=level)

    def distances(self, z: Array, x: Array) -> Float[Array, " m"]:
        costs = self._costs(z, x)
        cost = -2 * jax.nn.logsumexp(-costs / 2, axis=0) if self.model.mixture else costs.min(0)
        return root(jnp.maximum(cost - self.floor(z), 0))

    def quadratic_terms(self, z: Array, x: Array) -> Float[Array, "m k width"]:
        gaps = x.reshape(-1, 1, self.shape[1]) - self.unpack(z)[0][None]
        return quadratic_terms(gaps / self.unit[None, None])

    def kept_terms(self, z: Array, x: Array, shares: Array | None) -> Array:
        costs, clusters = self._costs(z, x), jnp.arange(self.shape[0], dtype=np.int32)
        if self.model.mixture:
            own, loss = jax.vmap(partial(_posterior_and_loss, costs), out_axes=1)(clusters)
        else:
            own = (first_least(costs)[None] == clusters[:, None]).astype(z.dtype)
            loss = 0 * own
        terms = jax.vmap(in_shares)(own.T, self.quadratic_terms(z, x)).reshape(len(x), -1)
        return in_shares(shares, jnp.column_stack([own.sum(axis=0), loss.sum(axis=0), terms]))

    def partition(self, z: Array, radius: Array | None, weight: Weight | None = None) -> Partition:
        rule, level = self.rule(z), self.floor(z) + (0.0 if radius is None else radius**2)

        def costs(origin: Array) -> Array:
            return rule._quadrics(origin).at[:, 0, 0].add(-level)

        mixture = self.model.mixture
        weight = weight if mixture else None
        return Partition(costs, rule.centers, self.unit, radius is not None, mixture, weight)

    def _cells(self, z: Array) -> Partition:
        return self.partition(z, self.radius(z), _posterior_and_loss)

    def _moments(self, z: Array, plan: Any) -> Float[Array, "components terms"]:
        moments = self._cells(z).moments(self.clean, 2, plan)
        mass, loss = moments[:, :, 0, 0].sum(axis=1), moments[:, :, 1:, 0].sum(axis=(1, 2))
        return jnp.column_stack([mass, loss, moments[:, :, 0].reshape(len(mass), -1)])

    def smooth(self, z: Array, accuracy: ArrayLike | None = None) -> Sums:
        accuracy, cells = full_accuracy() if accuracy is None else accuracy, self._cells(z)
        plan = cells.plan(self.clean, 2, self.scramble, accuracy)
        value = self._moments(z, plan)
        if plan is None:
            return Sums(value, jnp.abs(value), jnp.asarray(8 * machine_epsilon()), first_status())
        noise, status = (
            dot(self.clean.weights, plan.error).max(),
            cells.status(self.clean, 2, plan, accuracy),
        )
        return Sums(value, jnp.abs(value), noise, status, plan)

    def near(self, optimum: Optimum, order: int) -> Callable[[Array], Array]:
        if not self.clean.stacks:
            return lambda z: self.terms_at(z, self.clean.atoms[:1])[:0]
        moments = self._near(optimum)
        if self.perturbed and self.shape[1] <= 3:
            # `influence` moves z in a different direction for each x, and all share one Jacobian.
            return jax.jit(lambda z: by_jacobian(lambda: moments(z)))
        return jax.jit(moments)

    def _near(self, optimum: Optimum) -> Callable[[Array], Array]:
        return lambda z: self._moments(z, optimum.levels)

    def finished(self, z: Array, plan: Any, sums: Array) -> tuple[Any, Array, Int[Array, ""]]:
        """At the end of a search: what `near` and `as_fit` need, and the integrals' status."""
        return plan, sums, self._cells(z).status(self.clean, 2, plan, full_accuracy())

    def _fourth_moments(self, z: Array, radius: Array | None) -> tuple[Array, Int[Array, ""]]:
        """Of shape (k, factors, width, width)."""
        cells = self.partition(z, radius, _posterior_products)
        plan = cells.plan(self.clean, 4, self.scramble, full_accuracy())
        status = first_status(
            (radius is None and ~has_moments(self.clean, 4), Status.INFINITE_MEAN),
            (True, cells.status(self.clean, 4, plan, full_accuracy())),
        )
        moments = cells.moments(self.clean, 4, plan)
        return jnp.tensordot(self.measure.weights, moments, 1, precision="highest"), status

    def products(self, z: Array) -> tuple[Array, Int[Array, ""]]:
        p, (blocks, status) = self.shape[1], self._fourth_moments(z, self.radius(z))
        if self.model.mixture:
            # Block (j, l) has both its terms about centre j, and the second must be about l.
            centers, (a, b) = self.unpack(z)[0] / self.unit[None], np.triu_indices(p + 1)

            def recentred(terms: Array, by: Array) -> Array:
                move = jnp.eye(p + 1).at[1:, 0].set(by)
                return dot(dot(move, symmetric(terms)), move.T)[:, a, b]

            blocks = jax.vmap(jax.vmap(recentred))(blocks, centers[:, None] - centers[None])
            table = blocks.swapaxes(1, 2).reshape(self.free, self.free)
        else:
            table = block_diag(*blocks[:, 0])
        # The kept mass is the sum of the clusters' own.
        spread = jnp.pad(jnp.eye(self.free), [(2, 0), (0, 0)]).at[0, :: self.width].set(1.0)
        return dot(dot(spread, table), spread.T), status

    def _scatters(self, z: Array, sums: Array) -> tuple[Array, Array, Array]:
        """Each cluster's mean, scatter and mass. An empty one stays as it is."""
        table = sums[2 : 2 + self.free].reshape(-1, self.width)
        empty, (centers, covariances, _) = table[:, 0] < machine_epsilon() ** 0.5, self.unpack(z)
        shifts, scatters = mean_and_scatter(jnp.where(empty[:, None], 1.0, table))
        return (
            jnp.where(
                empty[:, None], lax.stop_gradient(centers), centers + shifts * self.unit[None]
            ),
            jnp.where(empty[:, None, None], lax.stop_gradient(covariances), scatters * self._areas),
            jnp.where(empty, 0.0, table[:, 0]),
        )

    def _objective(self, z: Array, sums: Array) -> Float[Array, ""]:
        whitening, offsets = self.rule(z)._whitened()
        table = symmetric(sums[2 : 2 + self.free].reshape(-1, self.width))
        squares = inner(whitening.mT, whitening.mT) * self._areas * table[:, 1:, 1:]
        return (squares.sum() + dot(offsets, table[:, 0, 0]) + sums[1]) / (1 - self.alpha)

    def step(self, z: Array, sums: Array) -> Float[Array, " z"]:
        """The likeliest parameters for those sums, with the radius of z."""
        means, scatters, masses = self._scatters(z, sums)
        weights = jnp.ones_like(masses) if self.model.equal_weights else masses
        covariances = self.model.restriction.covariances(scatters, masses)
        return self.pack(means, covariances, weights / weights.sum(), z[-1])

    def balance(self, z: Array, sums: Array) -> tuple[Array, Array]:
        return self._objective(z, sums), (self.step(z, sums) - z)[: self.free]

    def steps(self, z: Array) -> Float[Array, "z z"]:
        (_, covariances, weights), p = self.unpack(z), self.shape[1]
        roots = jnp.linalg.cholesky(covariances / self._areas) * self.unit[None, :, None]

        def moved(step: Array) -> Array:
            shifts, changes, gains = self.unpack(step)
            shifts = inner(roots, (shifts / self.unit[None])[:, None])[..., 0]
            changes = changes / self._areas * (1 + jnp.eye(p)[None]) / 3
            changes = inner(inner(roots, changes), roots)
            return self.pack(shifts, changes, gains * jnp.maximum(weights, 1e-3), step[-1] / 2)

        return jax.vmap(moved, out_axes=1)(jnp.eye(len(z)))

    def from_fit(self, fit: GaussianFit) -> Float[Array, " z"]:
        z = self.pack(fit.centers - self.origin, fit.covariances, fit.weights, 1.0)
        return z.at[self.free :].set(root(-2 * fit.threshold - self.floor(z)))

    def described(
        self, rule: Quadratic, level: Array | None, status: Array, **others: Any
    ) -> GaussianFit:
        """The fit with those densities, which keeps what costs up to the `level`."""
        numbers = vars(rule) | {"centers": rule.centers + self.origin, "threshold": None}
        if level is not None:
            radius = root(jnp.maximum(level - rule._whitened()[1], 0))
            numbers |= {"radius": radius, "threshold": -level / 2}
        numbers = nan_where(failed(status), numbers | others)
        rows: Any = {"labels": None, "posteriors": None, "mahalanobis": None}
        return GaussianFit(status=status, mixture=self.model.mixture, **rows, **numbers)

    def as_fit(self, z: Array, sums: Array, status: Array) -> GaussianFit:
        (_, scatters, masses), rule = self._scatters(z, sums), self.rule(z)
        level = self.floor(z) + z[-1] ** 2 if self.trims else None
        # Where eigenvalues tie, their ratio has no derivative in ε.
        ratio = (
            None
            if self.perturbed
            else self.model.restriction.ratio(jnp.linalg.eigvalsh(scatters), masses)
        )
        fit = self.described(
            rule, level, status, objective=-self._objective(z, sums) / 2, unrestricted_factor=ratio
        )
        scales = jnp.sqrt(diagonal(rule.covariances))
        moved = jnp.abs(rule.covariances - scatters) / scales[:, None] / scales[..., None]
        weights = jnp.where(self.unpack(z)[2] > 0, fit.weights, 0 * fit.weights)
        return replace(fit, weights=weights, restricted=(moved > machine_epsilon() ** 0.4).any())
