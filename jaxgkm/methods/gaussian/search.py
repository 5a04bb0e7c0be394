"""Where the search puts normal densities: at first, and when it varies a minimum."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.keys import index_of, tagged
from jaxgkm._numerics.matrices import inner
from jaxgkm._numerics.sorting import entry, take_rows
from jaxgkm.methods.gaussian.concentration import Solution, concentrate
from jaxgkm.methods.gaussian.likelihood import Likelihood, Moments
from jaxgkm.methods.multistart import Minimum, Problem
from jaxgkm.methods.reweighting import Limits

# In standard deviations, the gap below which two minima are one.
_SAME = 0.5
# The least and the most that a variation shakes a cluster, in standard errors of its moments.
_SHAKES = 0.7, 12.0
# The most rows of which a new cluster takes the worst fitted.
_CANDIDATES = 16
# The uniform numbers from which a run chooses its kind.
_CHOICES = 3


def uniforms_per_run(k: int, p: int) -> int:
    return _CHOICES + max(k * (p + 2), _CANDIDATES + k)


def _between(low: float, high: float, u: Array) -> Array:
    return low * jnp.exp(u * np.log(high / low).item())


def _greatest(values: Float[Array, " m"]) -> Int[Array, ""]:
    """`argmax` of values that are not negative."""
    keys = tagged(values, jnp.arange(len(values), dtype=np.int32), len(values))
    return index_of(keys.max(), len(values)).astype(np.int32)


class NormalSearch(Problem):
    def __init__(
        self, likelihood: Likelihood, uniforms: Float[Array, "runs m"], tol: Array
    ) -> None:
        self.likelihood, self.uniforms, self.tol = likelihood, uniforms, tol
        self.model, self.drawn = likelihood.model, likelihood.sheets.drawn
        self.room, self.p = self.model.room, self.drawn.shape[1]

    @property
    def blank(self) -> Solution:
        return Solution.blank(self.room, self.p)

    @property
    def noise(self) -> float:
        return 1e-6 if self.model.mixture else 64 * float(np.finfo(self.drawn.dtype).eps)

    def _draws(self, run: Array) -> tuple[Float[Array, " choices"], Float[Array, " m"]]:
        u = materialized(entry(self.uniforms, run).astype(self.drawn.dtype))
        return u[:_CHOICES], u[_CHOICES:]

    def _rows(self, u: Float[Array, " m"]) -> Float[Array, "m p"]:
        return materialized(take_rows(self.drawn, (u * len(self.drawn)).astype(np.int32)))

    def seed(self, run: Int[Array, ""], best: Minimum) -> Solution:
        """In turn, the scatters of p + 1 random rows, and balls; each about one row."""
        k, p = self.room, self.p
        _, u = self._draws(run)
        rows = self._rows(u[k : k * (p + 2)]).reshape(k, p + 1, p)
        gaps = materialized((rows - rows.mean(axis=1, keepdims=True)).mT)
        ball = run % 2 == 0
        scatters = jnp.where(ball, jnp.eye(p)[None], inner(gaps, gaps) / (p + 1))
        return best.theta.at(Moments.of(jnp.where(ball, 1, u[:k]), rows[:, 0], scatters))

    def vary(self, run: Int[Array, ""], parent: Minimum) -> Solution:
        choices, u = self._draws(run)
        shares, means, roots = lax.cond(
            choices[0] < jnp.where(self.model.k > 1, 0.5, 0.15),
            self._reseeded,
            self._shaken,
            parent.theta,
            choices[1:],
            u,
        )
        return parent.theta.at(Moments.of(shares, means, inner(roots, roots)))

    def _reseeded(self, parent: Solution, choices: Array, u: Array) -> tuple:
        """Move a cluster, most likely a light one, to a row that is badly fitted."""
        normals, k = parent.normals, self.room
        (shares, means), root = (
            (normals.moments.shares, normals.moments.means),
            normals.factors.root,
        )
        luck = jnp.where(self.model.used, u[:k] ** 2 / (shares + 1e-9), 0)
        moved = jnp.arange(k, dtype=np.int32) == _greatest(luck)
        rows = self._rows(u[k : k + _CANDIDATES])
        rows = jnp.where(choices[0] < 0.15, parent.worst[None], rows)
        whitened = materialized(inner(rows[None] - means[:, None], normals.factors.whitening))
        costs = materialized((whitened**2).sum(axis=2) + normals.offsets[:, None])
        entered = jnp.arange(_CANDIDATES) < _between(0.5, _CANDIDATES, choices[1])
        winner = _greatest(jnp.where(entered, costs.min(axis=0) - normals.offsets.min(), 0))
        host = entry(root, _greatest(1 / (1 + entry(costs, winner, 1) - normals.offsets.min())))
        return (
            jnp.where(moved, 1 / self.model.k, shares),
            jnp.where(moved[:, None], entry(rows, winner)[None], means),
            jnp.where(moved[:, None, None], host[None], root),
        )

    def _shaken(self, parent: Solution, choices: Array, u: Array) -> tuple:
        """As if each cluster were estimated anew, which finds minima that differ by a few rows."""
        normals, (k, p) = parent.normals, (self.room, self.p)
        shares, root, count = normals.moments.shares, normals.factors.root, k * (p + 1) * p
        # Any stretch of the table will do, and it wraps round if it is short.
        table = self.uniforms.ravel()
        table = table if len(table) > 2 * count else jnp.resize(table, 2 * count)
        start = (choices[0] * (len(table) - count)).astype(np.int32)
        noise = lax.dynamic_slice_in_dim(table, start, count).reshape(k, p + 1, p)
        rows = self.likelihood.rows * shares + 1
        size = _between(*_SHAKES, choices[1]) * jnp.sqrt(12 / rows)
        moves = materialized(inner(root, (noise - 0.5) * size[:, None, None]))
        shares = shares * jnp.exp(size * (u[:k] - 0.5))
        return shares, normals.moments.means + moves[..., p], root + moves[..., :p] / 2

    def descend(self, theta: Solution, steps: Int[Array, ""], bar: Float[Array, ""]) -> Minimum:
        return concentrate(self.likelihood, theta, Limits(steps, self.tol, bar), stretch=True)

    def same(self, theta: Solution, other: Solution) -> Bool[Array, ""]:
        own, others = theta.normals, other.normals
        gaps = own.moments.means[:, None] - others.moments.means[None]
        variances = (own.factors.root**2).sum(axis=2)
        gaps = (gaps**2 / variances[:, None]).sum(axis=2)
        gaps += (own.offsets[:, None] - others.offsets[None]) ** 2 / self.p
        return ((gaps <= _SAME**2).any(axis=1) | (own.moments.shares == 0)).all()
