"""Where the search puts normal densities: at first, and when it varies a minimum."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.keys import as_values
from jaxgkm._numerics.matrices import inner
from jaxgkm._numerics.sorting import entry, first_least, take_rows
from jaxgkm.methods.gaussian.concentration import Solution, concentrate
from jaxgkm.methods.gaussian.likelihood import Likelihood, Moments, Normals
from jaxgkm.methods.multistart import Minimum, Problem
from jaxgkm.methods.reweighting import Limits

# In standard deviations, the gap below which two minima are one.
_SAME = 0.5
# The least and the most that a variation shakes a cluster, in standard errors of its moments.
_SHAKES = 0.7, 12.0
# The rows among which a variation chooses one.
_CANDIDATES = 32
# The shares of the variations that move a cluster, if k > 1, and that shake; the rest swap a row.
_RESEEDS, _SHAKEN = 0.45, 0.3
# The shares of the moved clusters that split another, and that go to the costliest row, which a
# draw would seldom find.
_SPLITS, _WORST = 0.4, 0.1
# A swapped row counts as so many, which takes the rows near it along.
_SWAPS = 4.0, 16.0
# The uniform numbers from which a run chooses its kind.
_CHOICES = 3


def uniforms_per_run(k: int, p: int) -> int:
    return _CHOICES + max(k * (p + 2), _CANDIDATES + k)


def _between(low: float, high: float, u: Array) -> Array:
    return low * jnp.exp(u * np.log(high / low).item())


class _Candidates(NamedTuple):
    """Some random rows, and their costs in each cluster."""

    rows: Float[Array, "m p"]
    costs: Float[Array, "k m"]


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
        reseeds = choices[0] < jnp.where(self.model.k > 1, _RESEEDS, _RESEEDS / 3)
        shakes = choices[0] > 1 - _SHAKEN

        def by_row() -> Moments:
            candidates = self._candidates(parent.theta.normals, u[self.room :])
            case = parent.theta, candidates, choices[1:], u
            return lax.cond(reseeds, self._reseeded, self._swapped, *case)

        return parent.theta.at(
            lax.cond(shakes, lambda: self._shaken(parent.theta, choices[1:], u), by_row)
        )

    def _candidates(self, normals: Normals, u: Array) -> _Candidates:
        rows = self._rows(u[:_CANDIDATES])
        gaps = rows[None] - normals.moments.means[:, None]
        whitened = materialized(inner(gaps, normals.factors.whitening))
        offsets = normals.offsets - normals.offsets.min()
        return _Candidates(rows, materialized((whitened**2).sum(axis=2) + offsets[:, None]))

    def _reseeded(
        self, parent: Solution, candidates: _Candidates, choices: Array, u: Array
    ) -> Moments:
        """Take a cluster away, most likely a light one. It goes to a row that is badly fitted, with
        the shape of the cluster there; or else it takes half of that cluster."""
        moments, (rows, costs), k = parent.normals.moments, candidates, self.room
        order, least = jnp.arange(k, dtype=np.int32), materialized(costs.min(axis=0))
        splits = (choices[0] > 1 - _SPLITS) & (self.model.k > 1)
        entered = jnp.arange(_CANDIDATES) < _between(0.5, _CANDIDATES, choices[1])
        entered &= ~splits | (least <= as_values(parent.edge))
        winner = first_least(jnp.where(entered, -least, np.inf))
        row = jnp.where(choices[0] < _WORST, parent.worst, entry(rows, winner))
        host = materialized(first_least(entry(costs, winner, 1)))
        free = self.model.used & ~(splits & (order == host))
        moved = order == first_least(jnp.where(free, -(u[:k] ** 2) / (moments.shares + 1e-9), 1))
        covariances = materialized(parent.normals.covariances)
        center, shape = entry(moments.means, host), entry(covariances, host)

        # The means of a normal's halves, on either side of a plane that faces the row.
        pull = materialized(inner(shape, (row - center)[None])[:, 0])
        apart = pull * jnp.sqrt(2 / np.pi / (pull * (row - center)).sum())
        apart = materialized(jnp.where(splits & jnp.isfinite(apart), apart, 0))
        new = moved | (splits & (order == host))
        places = jnp.where(splits, center[None] + (2 * moved - 1)[:, None] * apart[None], row[None])
        share = jnp.where(splits, entry(moments.shares, host) / 2, 1 / self.model.k)
        return Moments.of(
            jnp.where(new, share, moments.shares),
            jnp.where(new[:, None], places, moments.means),
            jnp.where(
                new[:, None, None], (shape - apart[None] * apart[:, None])[None], covariances
            ),
        )

    def _swapped(
        self, parent: Solution, candidates: _Candidates, choices: Array, _: Array
    ) -> Moments:
        """Move a row that is nearly indifferent to its second best place, which may be to be
        trimmed. A step alone would not, since a row's own cluster leans towards it."""
        moments, places = parent.normals.moments, jnp.arange(self.room + 1, dtype=np.int32)
        edge = jnp.where(self.likelihood.trimmed > 0, as_values(parent.edge), np.inf)
        costs = jnp.pad(candidates.costs, [(0, 1), (0, 0)], constant_values=edge)
        owns = materialized(places[:, None] == first_least(costs)[None])
        others = materialized(jnp.where(owns, np.inf, costs))
        winner = first_least(others.min(axis=0) - costs.min(axis=0))
        gains = (places == first_least(entry(others, winner, 1))) * 1.0 - entry(owns, winner, 1)
        change = gains[:-1] * _between(*_SWAPS, choices[0]) / self.likelihood.rows
        shares = moments.shares + change
        t = materialized(jnp.where(shares > 0, change / shares, 0))[:, None]
        gaps = entry(candidates.rows, winner)[None] - moments.means
        scatters = (1 - t[..., None]) * (moments.scatters + (t * gaps)[:, None] * gaps[..., None])
        return Moments.of(shares, moments.means + t * gaps, scatters)

    def _shaken(self, parent: Solution, choices: Array, u: Array) -> Moments:
        """As if each cluster were estimated anew, which finds minima that differ by a few rows."""
        normals, (k, p) = parent.normals, (self.room, self.p)
        shares, root, count = normals.moments.shares, normals.factors.root, k * (p + 1) * p
        # Any stretch of the table will do, and it wraps round if it is short.
        table = self.uniforms.ravel()
        table = table if len(table) > 2 * count else jnp.resize(table, (2 * count,))
        start = (choices[0] * (len(table) - count)).astype(np.int32)
        noise = lax.dynamic_slice_in_dim(table, start, count).reshape(k, p + 1, p)
        rows = self.likelihood.rows * shares + 1
        size = _between(*_SHAKES, choices[1]) * jnp.sqrt(12 / rows)
        moves = materialized(inner(root, (noise - 0.5) * size[:, None, None]))
        shares = shares * jnp.exp(size * (u[:k] - 0.5))
        root += moves[..., :p] / 2
        return Moments.of(shares, normals.moments.means + moves[..., p], inner(root, root))

    def descend(self, theta: Solution, steps: Int[Array, ""], bar: Float[Array, ""]) -> Minimum:
        return concentrate(self.likelihood, theta, Limits(steps, self.tol, bar), stretch=True)

    def same(self, theta: Solution, other: Solution) -> Bool[Array, ""]:
        own, others = theta.normals, other.normals
        gaps = own.moments.means[:, None] - others.moments.means[None]
        variances = (own.factors.root**2).sum(axis=2)
        gaps = (gaps**2 / variances[:, None]).sum(axis=2)
        gaps += (own.offsets[:, None] - others.offsets[None]) ** 2 / self.p
        return ((gaps <= _SAME**2).any(axis=1) | (own.moments.shares == 0)).all()
