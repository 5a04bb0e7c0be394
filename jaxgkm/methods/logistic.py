"""Logistic discrimination, by Newton's method."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgkm._numerics.batching import chunk_size, each_sample
from jaxgkm._numerics.derivatives import implicit_root
from jaxgkm._numerics.fusion import in_one_kernel, materialized
from jaxgkm._numerics.matrices import cholesky, diagonal, inner, is_flat
from jaxgkm._numerics.precision import detached, is_traced, prepared
from jaxgkm._numerics.status import Status, failed, first_status, report
from jaxgkm.distributions import Distribution
from jaxgkm.methods.base import Fit, Solver
from jaxgkm.methods.batch import Batch
from jaxgkm.methods.discriminant import (
    DiscriminantFit,
    Supervised,
    any_too_far,
    discriminant_fit,
    input_status,
    memberships,
)
from jaxgkm.methods.gaussian.sheets import Units
from jaxgkm.methods.limit import Limit
from jaxgkm.methods.log_odds import best_odds, limit_of_odds, moving_odds
from jaxgkm.methods.mass import Mass
from jaxgkm.rules import Discriminant

# A remote row holds Newton's method to unit steps, for twice the log of its distance.
_MOST_STEPS = 400


class Logistic(Supervised):
    """The linear log-odds with the largest likelihood of the groups, given x. It has no penalty.

    >>> from jaxgkm import Sample, fit
    >>> fit(Logistic(), Sample([0, 0, 0, 1, 1, 1], groups=[0, 0, 1, 0, 1, 1])).intercepts.round(4)
    array([ 0.    , -0.6931])
    """

    def _solver(self, n: int, p: int, weights: Any = None, n_groups: int = 1) -> "LogisticSolver":
        self._require_groups(n_groups)
        if n <= p + 1:
            raise ValueError(
                f"too few rows for the dimension: p = {p} needs more than {p + 1}, or the groups"
                f" are separated perfectly, but n is {n}"
            )
        return LogisticSolver(n_groups)

    def _best(self, F: Distribution) -> tuple[Array, DiscriminantFit, Any]:
        self._require_model(F)
        # Two slopes span a plane, in which the integrals are exact in any dimension.
        scramble = F._scramble() if F.n_groups > 3 else None
        beta, fit = best_odds(detached(prepared(F._unperturbed)), scramble)
        report(fit.status, "fit")
        return beta, fit, scramble

    def _fit_distribution(self, F: Distribution, key: PRNGKeyArray | None, init: Any) -> Fit:
        beta, fit, scramble = self._best(F)
        moving = F._is_perturbed or is_traced(prepared(F))
        return moving_odds(F, beta, fit, scramble) if moving else fit

    def _limit(self, F: Distribution, key: PRNGKeyArray | None) -> Limit:
        beta, fit, scramble = self._best(F)
        return limit_of_odds(F, beta, fit.status, scramble)


class _Design(NamedTuple):
    """The coefficients β are those of each group but the first."""

    columns: Float[Array, "p+1 n"]  # the last is all ones
    masses: Float[Array, "k n"]

    def logits(self, beta: Float[Array, "k-1 p+1"]) -> Float[Array, "k n"]:
        return materialized(jnp.pad(inner(beta, self.columns.T), [(1, 0), (0, 0)]))

    def posteriors(self, beta: Array) -> tuple[Float[Array, "k n"], Float[Array, "k n"]]:
        """Each, and 1 less each, which a subtraction would round to 0."""
        logits = self.logits(beta)
        odds = materialized(jnp.exp(logits - lax.stop_gradient(logits.max(axis=0, keepdims=True))))
        own = materialized(odds / odds.sum(axis=0, keepdims=True))
        return own, materialized(inner(1 - jnp.eye(len(own)), own.T))

    def loss(self, beta: Array) -> Float[Array, ""]:
        logs = jax.nn.log_softmax(self.logits(beta), axis=0)
        return -(self.masses * logs).sum() / self.masses.sum()

    def score(self, own: Array, others: Array) -> Float[Array, "k-1 p+1"]:
        rest = self.masses.sum(axis=0, keepdims=True) - self.masses
        return inner(materialized((self.masses * others - rest * own)[1:]), self.columns)

    def information(self, own: Array, others: Array) -> Float[Array, "m m"]:
        k, weighted = len(own) - 1, own[1:] * self.masses.sum(axis=0, keepdims=True)
        variances = weighted[:, None] * jnp.where(
            np.eye(k, dtype=bool)[..., None], others[None, 1:], -own[None, 1:]
        )
        blocks = lax.map(
            lambda v: inner(materialized(v[None] * self.columns), self.columns),
            variances.reshape(k * k, -1),
        )
        return (
            blocks.reshape(k, k, *blocks.shape[1:]).swapaxes(1, 2).reshape(k * blocks.shape[1], -1)
        )


class _Run(NamedTuple):
    beta: Float[Array, "k-1 p+1"]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    separated: Bool[Array, ""]
    singular: Bool[Array, " 2"]  # the information, at the start and now


def _newton(design: _Design) -> _Run:
    """Where groups are separated, either all the rows come right, or some coefficients grow without
    end, or the information in their direction dies out."""
    counted, eps = design.masses > 0, np.finfo(design.columns.dtype).eps

    def advance(run: _Run) -> _Run:
        posteriors = design.posteriors(run.beta)
        information = design.information(*posteriors)
        scales = materialized(jnp.sqrt(diagonal(information)))
        scales = jnp.where(scales > 0, 1 / scales, 0)
        correlations = materialized(information * scales[None] * scales[:, None])[None]
        whitening = cholesky(correlations).whitening[0] * scales[None]
        step = inner(inner(design.score(*posteriors).reshape(1, -1), whitening), whitening.T)
        step, logits = step.reshape(run.beta.shape), design.logits(run.beta)
        moves = jnp.where(counted.any(axis=0, keepdims=True), jnp.abs(design.logits(step)), 0)
        converged = (moves <= eps**0.5 * (1 + jnp.abs(logits))).all()

        def overshoots(rate: Array) -> Array:
            # The loss is convex, so it has fallen if its slope has not turned by much.
            slope = (design.score(*design.posteriors(run.beta + rate * step)) * step).sum()
            return ~converged & (rate > eps) & ~(slope >= -gain / 2)

        gain = (design.score(*posteriors) * step).sum()
        rate = lax.while_loop(overshoots, lambda rate: rate / 2, jnp.ones(()))
        separated = (~counted | (posteriors[0] > 0.6)).all()
        singular = is_flat(correlations)[0]
        singular = jnp.stack([jnp.where(run.steps == 0, singular, run.singular[0]), singular])
        return _Run(run.beta + rate * step, run.steps + 1, converged, separated, singular)

    def going(run: _Run) -> Array:
        return (
            ~run.converged
            & ~run.separated
            & (run.steps < _MOST_STEPS)
            & jnp.isfinite(run.beta).all()
        )

    beta, no = jnp.zeros((len(counted) - 1, len(design.columns))), jnp.array(False)
    return lax.while_loop(going, advance, _Run(beta, jnp.int32(0), no, no, jnp.zeros(2, bool)))


class LogisticSolver(Solver):
    k: int = eqx.field(static=True)

    def chunk_size(self, n: int, p: int) -> int:
        return chunk_size(n * p * self.k, 2**15)

    def fit_batch(self, batch: Batch, key: PRNGKeyArray, init: Any = None) -> Fit:
        samples: tuple[Any, Any, Any] = batch.rows, batch.weights, batch.groups
        units, designs = jax.vmap(self._design)(*samples)
        runs = each_sample(lambda _, d: in_one_kernel(_newton, d), None, lax.stop_gradient(designs))
        return jax.vmap(self._fit)(*samples, units, designs, runs)

    def _design(self, x: Array, weights: Any, groups: Array) -> tuple[Units, _Design]:
        weights = Mass.of(weights, len(x)).weights
        units = Units.of(*lax.stop_gradient((x, weights)), by_column=True)
        columns = jnp.pad(
            (units.applied(x) - units.middle[None]).T, [(0, 1), (0, 0)], constant_values=1
        )
        return units, materialized(_Design(columns, memberships(groups, weights, self.k)))

    def _fit(
        self, x: Array, weights: Any, groups: Array, units: Units, design: _Design, run: _Run
    ) -> DiscriminantFit:
        def equation(beta: Array) -> Array:
            return design.score(*design.posteriors(beta.reshape(run.beta.shape))).ravel()

        beta = implicit_root(equation, run.beta.ravel()).reshape(run.beta.shape)
        slopes, constants = jnp.split(jnp.pad(beta, [(1, 0), (0, 0)]), [x.shape[1]], axis=1)
        intercepts = constants[:, 0] - (slopes * units.middle[None]).sum(axis=1)
        sizes, given = design.masses.sum(axis=1), input_status(x, weights, groups, self.k)
        means = inner(design.masses, design.columns[:-1]) / sizes[:, None] + units.middle[None]
        status = first_status(
            (failed(given), given),
            (
                any_too_far(units, design.columns[:-1] + units.middle[:, None], weights),
                Status.OUT_OF_RANGE,
            ),
            (run.singular.all() & ~run.separated, Status.HYPERPLANE),
            (run.separated | run.singular[1] | ~run.converged, Status.SEPARATED),
        )
        return discriminant_fit(
            x,
            Discriminant._unchecked(*materialized((slopes * units.unit[None], intercepts))),
            status,
            run.steps,
            centers=means / units.unit[None],
            objective=design.loss(beta),
            weights=sizes / sizes.sum(),
        )
