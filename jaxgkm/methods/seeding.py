"""Where the search puts centres: at first, and when it varies a minimum."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.keys import as_keys, index_of, tagged, value_of
from jaxgkm._numerics.nearest import squared_gaps
from jaxgkm.methods.landscape import Landscape
from jaxgkm.methods.multistart import Effort, Minimum, Problem
from jaxgkm.methods.reweighting import Limits, descend

# In spreads of a cluster: the step that ends a run, the gap below which two minima are one, and
# the least and the most that a variation shakes the centres.
_STILL, SAME, _SHAKES = 1e-3, 0.1, (0.04, 0.8)


class Centers(NamedTuple):
    centers: Float[Array, "k p"]
    spreads: Float[Array, " k"]
    edge: Int[Array, ""]


class Draws(NamedTuple):
    """All the random numbers of a search. Samples of one size can share them."""

    uniforms: Float[Array, "runs 2k+2"]
    luck: Float[Array, " table"]  # reciprocals of exponential variables

    @staticmethod
    def of(key: PRNGKeyArray, effort: Effort, n: int, k: int) -> "Draws":
        shape = effort.runs, 2 * k + 2
        # Enough for the rows with their padding, from any of a thousand places.
        u = jax.random.uniform(key, (math.prod(shape) + 64 + n + max(n, 1024),), np.float32, 2**-24)
        uniforms, rest = jnp.split(u, [math.prod(shape)])
        return Draws(uniforms.reshape(shape), -1 / jnp.log(rest))

    def pick(self, chances: Float[Array, " n"], u: Array) -> Int[Array, ""]:
        """A row, in proportion to its chance: the winner of a race of exponential clocks."""
        n = len(chances)
        start = (u * (len(self.luck) - n)).astype(np.int32)
        luck = lax.dynamic_slice_in_dim(self.luck, start, n, allow_negative_indices=False)
        # Scaled down, since a loss may be nearly the largest float.
        scores = chances * (luck * 2.0**-25)
        keys = tagged(scores, jnp.arange(n, dtype=as_keys(scores).dtype), n)
        return index_of(keys.max(), n).astype(np.int32)


class CenterSearch(Problem):
    """The search for k centres on a landscape."""

    def __init__(
        self,
        landscape: Landscape,
        k: int,
        draws: Draws,
        most_steps: ArrayLike,
        accelerated: bool = True,
    ) -> None:
        self.landscape, self.rows, self.k, self.draws = landscape, landscape.rows, k, draws
        self.most_steps, self.accelerated, self.dtype = (
            most_steps,
            accelerated,
            landscape.rows.x.dtype,
        )

    @property
    def blank(self) -> Centers:
        centers = jnp.zeros((self.k, self.rows.shape[1]), self.dtype)
        return Centers(centers, centers[:, 0], as_keys(jnp.ones((), self.dtype)))

    @property
    def noise(self) -> float:
        return max(4 * float(np.finfo(self.dtype).eps), 0 if self.landscape.is_lloyd else _STILL**2)

    def _row(self, squares: Array, style: Array, known: Minimum, u: Array) -> Float[Array, " p"]:
        """One more centre, given each row's squared distance from the others.

        A row's chance is its weight times, by `style`: its loss, up to the loss at the trimming
        edge; its loss; 1; or that square. The first and third avoid outliers, and the others find
        the few outliers that can hold a centre.
        """
        landscape = self.landscape
        cap: Any = np.inf
        if landscape.trimmed is not None:
            edge = value_of(known.theta.edge, self.k)
            cap = jnp.where((style == 0) & (known.objective < np.inf) & (edge > 0), 2 * edge, cap)
        chances = jnp.where(
            style == 3,
            jnp.minimum(squares, landscape.horizon),
            landscape.losses(jnp.minimum(squares, cap)),
        )
        chances = jnp.where(style == 2, squares > 0, chances).astype(self.dtype)
        chances = jnp.minimum(chances, np.finfo(self.dtype).max)
        # If every row has a centre on it, any will do.
        chances = self.rows.masses * (chances + np.finfo(self.dtype).tiny ** 0.5)
        return self.rows.at(self.draws.pick(chances, u)[None])[0]

    def _closer(self, squares: Array, center: Array) -> Array:
        return materialized(jnp.minimum(squares, self.rows.squares(center)))

    @property
    def _unplaced(self) -> Array:
        return jnp.full(self.rows.shape[0], np.inf, self.dtype)

    def seed(self, run: Int[Array, ""], best: Minimum) -> Centers:
        def add(squares: Array, case: tuple[Array, Array]) -> tuple[Array, Array]:
            j, u = case
            center = self._row(squares, jnp.where(j == 0, 2, run % 4), best, u)
            return self._closer(squares, center), center

        cases = jnp.arange(self.k, dtype=np.int32), self.draws.uniforms[run, : self.k]
        return best.theta._replace(centers=lax.scan(add, self._unplaced, cases)[1])

    def vary(self, run: Int[Array, ""], parent: Minimum) -> Centers:
        u = self.draws.uniforms[run]
        centers = lax.cond(run % 3 == 0, self._reseeded, self._shaken, parent, u)
        return parent.theta._replace(centers=centers)

    def _reseeded(self, parent: Minimum, u: Array) -> Array:
        """Move one centre to a row, which finds another arrangement of the clusters."""
        centers = parent.theta.centers
        moved = jnp.arange(self.k) == (u[0] * self.k).astype(np.int32)
        others = jnp.where(moved[:, None], np.inf, centers)
        squares, _ = lax.scan(lambda d, t: (self._closer(d, t), None), self._unplaced, others)
        style = jnp.where(self.k == 1, 2, (u[1] * 2).astype(np.int32))
        return jnp.where(moved[:, None], self._row(squares, style, parent, u[2])[None], centers)

    def _shaken(self, parent: Minimum, u: Array) -> Array:
        """Nudge the centres, which finds minima that differ by a few rows.

        The directions join random rows, so that the search turns with the data.
        """
        ends = self.rows.at((u[2:] * self.rows.count).astype(np.int32))
        directions = ends[: self.k] - ends[self.k :]
        lengths = jnp.sqrt((directions**2).sum(axis=1))
        size = _SHAKES[0] * (_SHAKES[1] / _SHAKES[0]) ** u[0] * parent.theta.spreads
        factors = jnp.where(lengths > 0, size / lengths, 0)
        return parent.theta.centers + factors[:, None] * directions

    def descend(self, theta: Centers, steps: Int[Array, ""], bar: Float[Array, ""]) -> Minimum:
        landscape = self.landscape
        limits = Limits(
            jnp.minimum(steps, self.most_steps), 0.0 if landscape.is_lloyd else _STILL, bar
        )
        point = descend(landscape, theta.centers, limits, self.accelerated, theta.edge).point
        return Minimum(Centers(point.centers, point.spreads, point.edge), point.objective)

    def same(self, theta: Centers, other: Centers) -> Bool[Array, ""]:
        gaps = squared_gaps(theta.centers, other.centers).min(axis=1)
        return (gaps <= (SAME * theta.spreads) ** 2).all()
