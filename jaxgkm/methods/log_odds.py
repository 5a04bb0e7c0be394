"""The logistic rule under any distribution.

The terms are, for each group and each label, the group's indicator times the label's posterior
times y = (1, x). The score and the groups' means are sums of those.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.derivatives import by_jacobian, implicit_root, value_and_jacobian
from jaxgkm._numerics.precision import compiled_quadrature, machine_epsilon
from jaxgkm._numerics.quadrature import Mesh
from jaxgkm._numerics.status import Status, failed, first_status
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.distributions.cloud import place_and_spread
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.integrals import integral_status, integrate, over_atoms
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.moments import has_moments
from jaxgkm.distributions.rays import Cell, Rays
from jaxgkm.distributions.reduction import moments_of_points
from jaxgkm.distributions.regions import Groups
from jaxgkm.distributions.tuning import full_accuracy
from jaxgkm.methods.discriminant import DiscriminantFit, discriminant_fit
from jaxgkm.methods.limit import Limit, Scatter
from jaxgkm.methods.population import moving_root, valued
from jaxgkm.rules import Discriminant

_MOST_STEPS = 200


def _factors(logits: Float[Array, "k-1 *nodes"], degree: int) -> Float[Array, "factors *nodes"]:
    """The posteriors, then minus their logs; or for degree 2, the products of two posteriors."""
    logs = jax.nn.log_softmax(jnp.concatenate([jnp.zeros_like(logits[:1]), logits]), axis=0)
    if degree == 1:
        return jnp.concatenate([jnp.exp(logs), -logs])
    return jnp.exp(logs[:, None] + logs[None]).reshape(-1, *logs.shape[1:])


class _Odds:
    """β has a row for each group but the first, and acts on y = (1, (x − anchor) / unit)."""

    def __init__(self, F: Distribution, scramble: Any) -> None:
        self.k, self.p, self.scramble, self.perturbed = (
            F.n_groups,
            F.dimension,
            scramble,
            F._is_perturbed,
        )
        self.groups, self.clean = (
            [G._measure(g) for g in range(self.k)] for G in (F, F._unperturbed)
        )
        self.whole = lax.stop_gradient(F._unperturbed._measure())
        self.anchor, self.unit = place_and_spread(self.whole)
        self.smooth = jax.jit(self._smooth, static_argnums=1)

    def at(self, beta: Array, x: Array, degree: int = 1) -> Float[Array, "m factors rows p+1"]:
        y = (x.reshape(len(x), -1) - self.anchor[None]) / self.unit[None]
        y = jnp.pad(y, [(0, 0), (1, 0)], constant_values=1.0)
        factors = _factors(dot(beta.reshape(self.k - 1, -1), y.T), degree).T
        return (
            factors[..., None, None]
            * ((y if degree == 2 else y[:, :1])[..., None] * y[:, None])[:, None]
        )

    def _on_line(self, beta: Array, degree: int, law: Any) -> tuple[Array, Int[Array, ""]]:
        rows = jnp.pad(lax.stop_gradient(beta).reshape(-1, 2), [(1, 0), (0, 0)])
        first, second = np.triu_indices(self.k, 1)
        constant, slope = (rows[first] - rows[second]).T
        # Posteriors are steepest where two of them cross.
        cusps = jnp.nan_to_num(
            self.anchor - self.unit * constant / slope, nan=np.inf, posinf=np.inf
        )

        def problem(law: Any, beta: Array) -> tuple:
            return Measure.of(law), lambda x: self.at(beta, x, degree), cusps, cusps, Mesh(2)

        return integrate(*problem(law, beta)), integral_status(
            *problem(*lax.stop_gradient((law, beta)))
        )

    def _in_space(self, beta: Array, degree: int, law: Elliptical) -> tuple[Array, Int[Array, ""]]:
        lift = jnp.eye(self.p + 1).at[1:, 0].set((law.loc - self.anchor) / self.unit)
        lift = lift.at[1:, 1:].set(law.colored(jnp.eye(self.p)).T / self.unit[:, None])
        whitened = dot(beta.reshape(self.k - 1, -1), lift)

        def setup(slopes: Array) -> tuple:
            def at(rays: Rays) -> tuple[Array, Array]:
                logits = dot(slopes, rays.directions.T)[:, None] * rays.distances[None]
                return _factors(whitened[:, :1, None] + logits, degree), rays.distances

            return Cell(0 * slopes[0], slopes[:0], jnp.zeros(0), aim=slopes[0]), at

        standard = eqx.tree_at(lambda law: law.root, law, jnp.ones(()))
        tables, integral = moments_of_points(
            standard, whitened[:, 1:], setup, self.scramble, degree
        )
        status = jax.tree.map(lambda a: a[None, None], integral).status(False, full_accuracy())
        return dot(dot(lift, tables) if degree == 2 else tables, lift.T), status

    def _smooth(self, beta: Array, degree: int) -> tuple[Array, Int[Array, ""]]:
        integral, measure = (
            self._on_line if self.p == 1 else self._in_space,
            Groups.of(self.clean).measure,
        )
        tables, statuses = measure.each(lambda law: integral(beta, degree, law))
        if self.perturbed and self.p == 1:
            # `influence` moves β in a different direction for each x, and all share one Jacobian.
            tables = by_jacobian(lambda: measure.each(lambda law: integral(beta, degree, law)[0]))
        return tables, statuses.max()

    def sums(self, beta: Array, clean: bool, degree: int = 1) -> tuple[Array, Int[Array, ""]]:
        """For each group; and the status."""
        groups = self.clean if clean else self.groups

        def of_atoms(group: Measure) -> Array:
            if not group.atoms.size:
                return 0 * self.at(beta, self.anchor[None], degree)[0]
            return over_atoms(group, lambda x: self.at(beta, x, degree))

        sums = jnp.stack([of_atoms(group) for group in groups])
        if not self.whole.stacks:
            return sums, first_status()
        tables, status = self.smooth(beta, degree)
        return sums + jnp.tensordot(
            Groups.of(groups).weights, tables, 1, precision="highest"
        ), status

    def score(self, sums: Array) -> Float[Array, " beta"]:
        """From the wrong labels' posteriors alone, which keep their digits when they are small."""
        wrong = jnp.where(np.eye(self.k, dtype=bool)[..., None], 0.0, sums[:, : self.k, 0])
        return (wrong.sum(axis=1) - wrong.sum(axis=0))[1:].ravel()

    def loss(self, sums: Array) -> Float[Array, ""]:
        return jnp.trace(sums[:, self.k :, 0, 0])

    def as_fit(self, beta: Array, sums: Array, status: Array) -> DiscriminantFit:
        rows, moments = (
            jnp.pad(beta.reshape(self.k - 1, -1), [(1, 0), (0, 0)]),
            sums[:, : self.k, 0].sum(axis=1),
        )
        slopes, priors = rows[:, 1:] / self.unit[None], moments[:, 0]
        rule = Discriminant._unchecked(slopes, rows[:, 0] - dot(slopes, self.anchor))
        centers = self.anchor[None] + self.unit[None] * moments[:, 1:] / priors[:, None]
        return discriminant_fit(
            None, rule, status, centers=centers, objective=self.loss(sums), weights=priors
        )


class _Run(NamedTuple):
    beta: Array
    sums: Array
    step: Array
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    status: Int[Array, ""]


@compiled_quadrature
def best_odds(F: Distribution, scramble: Any) -> tuple[Array, DiscriminantFit]:
    """By Newton's method, with any step halved that does not lower the loss."""
    odds = _Odds(F, scramble)

    def score(beta: Array) -> tuple[Array, tuple]:
        sums, status = odds.sums(beta, True)
        return odds.score(sums), (sums, status)

    def advance(run: _Run) -> _Run:
        beta = run.beta + run.step
        jacobian, (sums, status) = jax.jacfwd(score, has_aux=True)(beta)
        step = -jnp.linalg.solve(jacobian, odds.score(sums))
        size, before = (jnp.abs(s).max() / (1 + jnp.abs(beta).max()) for s in (step, run.step))
        better = (run.steps == 0) | (odds.loss(sums) <= odds.loss(run.sums)) | (before < 1e-3)
        stalled = (size < machine_epsilon() ** 0.4) & (size > before / 2)
        converged = (size < machine_epsilon() ** 0.8) | stalled
        onward = _Run(beta, sums, step, run.steps + 1, converged, status)
        back = run._replace(step=run.step / 2, steps=run.steps + 1)
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), onward, back)

    def unfinished(run: _Run) -> Array:
        return ~run.converged & (run.steps < _MOST_STEPS) & jnp.isfinite(run.step).all()

    zero = jnp.zeros((odds.k - 1) * (odds.p + 1))
    sums = jnp.zeros((odds.k, 2 * odds.k, 1, odds.p + 1))
    run = lax.while_loop(
        unfinished, advance, _Run(zero, sums, zero, jnp.array(0), jnp.array(False), first_status())
    )
    status = first_status(
        (jnp.isnan(odds.anchor).any(), Status.NOT_FINITE),
        (~(run.sums[:, :, 0, 0].sum(axis=1) > 0).all(), Status.BAD_GROUPS),
        (~has_moments(odds.whole, 1), Status.INFINITE_MEAN),
        (~run.converged, Status.SEPARATED),
        (failed(run.status), run.status),
    )
    return run.beta, odds.as_fit(run.beta, run.sums, status)


@compiled_quadrature
def moving_odds(
    F: Distribution, beta: Array, fit: DiscriminantFit, scramble: Any
) -> DiscriminantFit:
    """That fit, with its derivatives."""
    odds = _Odds(F, scramble)
    beta = moving_root(
        lambda b, clean: odds.score(odds.sums(b, clean)[0]), beta, F, fit.status == 0
    )
    return valued(F, odds.as_fit(beta, odds.sums(beta, False)[0], fit.status), fit)


@compiled_quadrature
def limit_of_odds(F: Distribution, beta: Array, status: Array, scramble: Any) -> Limit:
    odds = _Odds(F, scramble)
    k, beta = odds.k, implicit_root(lambda b: odds.score(odds.sums(b, False)[0]), beta)
    sums, slopes = value_and_jacobian(lambda b: odds.sums(b, False)[0])(beta)
    inverse, integrals = jnp.linalg.inv(jax.vmap(odds.score, -1, 1)(slopes)), first_status()
    if isinstance(F, Sample):
        own = jax.nn.one_hot(jnp.asarray(F.groups), k)[..., None, None]
        terms = own * odds.at(beta, F.x)[:, None, :k, 0]
        scatter = Scatter.of_rows(terms.reshape(len(terms), -1), odds.whole.masses)
    else:
        products, integrals = odds.sums(beta, False, degree=2)
        blocks = products.reshape(k, k, k, *products.shape[2:]).swapaxes(2, 3)
        table = block_diag(*blocks.reshape(k, k * (odds.p + 1), -1))
        infinite = ~has_moments(odds.whole, 2)
        scatter = Scatter.of(table, sums[:, :k].ravel(), infinite)
        integrals = jnp.where(infinite, 0, integrals)

    def shifted(shift: Array) -> DiscriminantFit:
        moved = sums.at[:, :k].add(shift.reshape(k, k, 1, -1))
        step = -dot(inverse, odds.score(moved - sums))
        return odds.as_fit(beta + step, moved + dot(slopes, step), status)

    return Limit.of(shifted, scatter, integrals)
