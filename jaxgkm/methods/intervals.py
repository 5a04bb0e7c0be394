"""The exact k-means and k-medians of data on the line, trimmed or not, by dynamic programming.

Each cluster is a run of the sorted rows, whose cost prefix sums give at once. The least cost of the
first j rows in m clusters follows from that in m − 1, and a trimmed row is a step of no cost.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.keys import cut_slack, power_of_two
from jaxgkm._numerics.monge import best_predecessors, padded_length
from jaxgkm._numerics.sorting import prefix_sums, take_rows

# The most entries to fill, k · n · (trimmed rows + 1), with and without trimming.
_MOST_TRIMMED, _MOST_PLAIN = 2**19, 2**27
# Rounding, as a share of the least cost: what is sought, and what still counts as a proof.
_SOUGHT, _PROOF = 1e-10, 1e-6
_MOST_ROUNDS = 8


def most_trimmed(n: int, k: int, trims: bool) -> int:
    """The most rows that the programme can trim, or −1 if the sample is too large for it."""
    if not trims:
        return 0 if n * k <= _MOST_PLAIN else -1
    return min(n - k, _MOST_TRIMMED // (n * k) - 1)


class _End(NamedTuple):
    """A place between two rows, with the sums of what comes before it."""

    row: Int[Array, "..."]  # the one after it
    mass: Float[Array, "..."]
    total: Float[Array, "..."]


class _Costs(ABC):
    """The cost of rows i to j − 1 is `potential[j] − potential[i] − gain(i, j)`."""

    power: int

    def __init__(self, y: Float[Array, " n"], weights: Float[Array, " n"] | None) -> None:
        n, m = len(y), padded_length(len(y) + 1)
        index = jnp.arange(m, dtype=np.int32)
        # Copies of the last row fill the table, since they keep the best cuts in order.
        self.y, self.weighted = jnp.pad(y, (0, m - n), mode="edge"), weights is not None
        self.weights = jnp.ones(m) if weights is None else jnp.pad(weights, (0, m - n))
        masses = _sums_before(self.weights) if self.weighted else index.astype(float)
        self.ends = _End(index, masses, _sums_before(self.weights * self.y))
        self.potential = jnp.zeros(m)
        self.slack = 0.0 if weights is None else cut_slack(weights)

    def end(self, index: Array) -> _End:
        return _End(index, *(take_rows(sums, index) for sums in self.ends[1:]))

    def between(self, i: Array, j: Array) -> Array:
        return self.potential[j] - self.potential[i] - self.gain(self.end(i), self.end(j))

    @abstractmethod
    def gain(self, i: _End, j: _End) -> Array: ...

    @abstractmethod
    def centers(self, x: Array, unit: Array, i: _End, j: _End) -> Array: ...


def _sums_before(values: Float[Array, " m"]) -> Float[Array, " m"]:
    return prefix_sums(jnp.pad(values[:-1], (1, 0)))


class _Squares(_Costs):
    power = 2

    def __init__(self, y: Array, weights: Array | None) -> None:
        super().__init__(y, weights)
        self.potential = _sums_before(self.weights * self.y**2)

    def gain(self, i: _End, j: _End) -> Array:
        mass = j.mass - i.mass if self.weighted else (j.row - i.row).astype(float)
        return (j.total - i.total) ** 2 / jnp.where(mass > 0, mass, np.inf)

    def centers(self, x: Array, unit: Array, i: _End, j: _End) -> Array:
        offsets = (j.total - i.total) / (j.mass - i.mass) - self.y[i.row]
        return jnp.clip(x[i.row] + offsets / unit, x[i.row], x[j.row - 1])


class _Distances(_Costs):
    power = 1

    def __init__(self, y: Array, weights: Array | None) -> None:
        super().__init__(y, weights)
        if not self.weighted:
            sums = self.ends.total
            self.halves = materialized(jnp.stack([2 * sums, sums + jnp.roll(sums, -1)], 1).ravel())

    def _row_at(self, level: Array) -> Array:
        return jnp.maximum(jnp.searchsorted(self.ends.mass, level) - 1, 0)

    def gain(self, i: _End, j: _End) -> Array:
        """Σ |x − median| is the sum over the upper half less the sum over the lower half."""
        if not self.weighted:
            return take_rows(self.halves, i.row + j.row) - i.total - j.total
        level = (i.mass + j.mass) / 2
        middle = self.end(self._row_at(level))
        return 2 * (middle.total + (level - middle.mass) * self.y[middle.row]) - i.total - j.total

    def centers(self, x: Array, unit: Array, i: _End, j: _End) -> Array:
        twice = i.row + j.row
        rows = (twice - 1) >> 1, twice >> 1
        if self.weighted:
            level = (i.mass + j.mass) / 2
            rows = self._row_at(level * (1 - self.slack)), self._row_at(level * (1 + self.slack))
        lower, upper = (x[jnp.clip(row, i.row, j.row - 1)] for row in rows)
        return lower / 2 + upper / 2


def _best_runs(
    costs: _Costs, n: int, k: int, trimmed: Array, room: int
) -> tuple[Int[Array, " k"], Int[Array, " k"]]:
    """The first row of each cluster, and the row after its last.

    `least[m, j]` is the least cost of j rows in m + 1 clusters with up to t trimmed, for each t in
    turn. `origins[t, m, j]` codes that last cluster's first row, and the t at its end.
    """
    index, m = costs.ends.row, len(costs.potential)

    def score(i: Array, left: tuple, j: Array, right: tuple) -> Array:
        return left[0] + costs.gain(_End(i, *left[1:]), _End(j, *right))

    def add_cluster(before: Array) -> tuple[Array, Array]:
        left = materialized(costs.potential - before), *costs.ends[1:]
        scores, first = best_predecessors(score, left, costs.ends[1:], n + 1)
        return costs.potential - scores, first

    def trim_one_more(t: Array, state: tuple) -> tuple:
        least, origins, best = state

        def or_trimmed(cost: Array, first: Array, old: Array, origin: Array) -> tuple[Array, Array]:
            if not room:
                return cost, first
            old, origin = jnp.append(old[:1], old[:-1]), jnp.append(origin[:1], origin[:-1])
            return jnp.minimum(cost, old), jnp.where(cost <= old, first + m * t, origin)

        def layer(before: Array, old: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            new = or_trimmed(*add_cluster(before), *old)
            return new[0], new

        previous, stop = origins[jnp.maximum(t - 1, 0)], n - trimmed + t
        cost = jnp.where(index <= t, 0.0, np.inf)
        if k > 1:
            opening = costs.potential - costs.potential[t] - costs.gain(costs.end(t), costs.ends)
            cost, origin = jnp.where(index <= t, 0.0, opening), jnp.minimum(index, t)
            cost, origin = or_trimmed(cost, origin, least[0], previous[0])
            least, current = cost[None], origin[None]
            if k > 2:
                cost, later = lax.scan(layer, cost, (state[0][1:], previous[1:]))
                least, current = map(jnp.concatenate, zip((least, current), later, strict=True))
            origins = lax.dynamic_update_index_in_dim(origins, current, t, axis=0)
        # The last cluster has only one end to try.
        totals = cost - costs.potential - costs.gain(costs.ends, costs.end(stop))
        totals = materialized(jnp.where(index < stop, totals + costs.potential[stop], np.inf))
        total = totals.min()
        first = jnp.where(totals == total, index, m).min()
        better = total < best[0]
        return (
            least,
            origins,
            (jnp.minimum(total, best[0]), jnp.where(better, first + m * t, best[1])),
        )

    state = (
        jnp.full((k - 1, m), np.inf),
        jnp.zeros((room + 1, k - 1, m), np.int32),
        (jnp.asarray(np.inf, float), jnp.int32(0)),
    )
    if room:
        _, origins, (_, last) = lax.fori_loop(np.int32(0), trimmed + 1, trim_one_more, state)
    else:
        _, origins, (_, last) = trim_one_more(jnp.int32(0), state)

    def back(later: Any, layer: Array) -> tuple[Any, Any]:
        t, j = jnp.divmod(later, m)
        origin = origins[t, layer, j]
        return origin, (origin % m, j - (t - origin // m))

    first, stop = (last % m)[None], (n - trimmed + last // m)[None]
    if k == 1:
        return first, stop
    runs: Any = lax.scan(back, last, jnp.arange(k - 1), reverse=True)[1]
    return jnp.append(runs[0], first), jnp.append(runs[1], stop)


class _Round(NamedTuple):
    cap: Float[Array, ""]
    centers: Float[Array, " k"]
    doubt: Float[Array, ""]
    again: Bool[Array, ""]
    rounds: Int[Array, ""]


def best_centers(
    x: Float[Array, " n"],
    weights: Float[Array, " n"] | None,
    trimmed: Int[Array, ""],
    *,
    k: int,
    power: int,
    room: int,
) -> tuple[Float[Array, " k"], Bool[Array, ""]]:
    """The optimal centres of sorted rows, and whether rounding leaves no doubt of that.

    Prefix sums cancel if some gaps dwarf the clusters. But a gap too wide for any good cluster to
    span can be narrowed without changing the optimum. So if need be, the programme is run again
    with the gaps capped. It needs x64 on, and `trimmed` ≤ `room`.
    """
    n, eps, wide = len(x), np.finfo(np.float64).eps, x.astype(np.float64)
    halves = jnp.diff(wide / 2, prepend=wide[:1] / 2)
    lightest = 1.0 if weights is None else jnp.where(weights > 0, weights, 1).min()

    def solve(state: _Round) -> _Round:
        gaps = jnp.minimum(halves, state.cap)
        unit = 0.5 / power_of_two(gaps.max())
        y = prefix_sums(gaps * unit)
        y = materialized(y - y[n // 2])
        costs = (_Squares if power == 2 else _Distances)(y, weights)
        firsts, stops = _best_runs(costs, n, k, trimmed, room)
        i, j = costs.end(firsts), costs.end(stops)

        gross = (costs.weights[:n] * jnp.abs(y) ** power).sum()
        error = eps * (4 + n**0.5) * gross
        if weights is not None:
            error += eps * costs.ends.mass[n] * (y[-1] - y[0]) ** power
        cost = jnp.maximum(costs.between(firsts, stops).sum(), 0)
        widths = jnp.maximum(wide[stops - 1] / 2 - wide[jnp.minimum(firsts, n - 1)] / 2, 0)
        widest = jnp.where(stops > firsts, widths, 0).max()
        # No cluster spans a gap whose two rows alone would cost more than this whole solution.
        from_cost = ((cost + error) / lightest) ** (1 / power) / unit
        cap = 2 * jnp.minimum(from_cost, widest * (n / lightest) ** (1 / power))
        doubt = jnp.where(widest > 0, error / cost, 0)
        again = (doubt > _SOUGHT) & (cap < gaps.max() / 4) & (state.rounds < _MOST_ROUNDS)
        # An empty cluster is left on its neighbour's row.
        centers = costs.centers(wide, unit / 2, i, j)
        centers = jnp.where(j.mass > i.mass, centers, wide[jnp.minimum(firsts, n - 1)])
        return _Round(cap, centers, doubt, again, state.rounds + 1)

    inf = jnp.asarray(np.inf, np.float64)
    start = _Round(inf, jnp.zeros(k), inf, jnp.array(True), jnp.int32(0))
    end = lax.while_loop(lambda state: state.again, solve, start)
    centers = end.centers.astype(x.dtype)
    return centers, (end.doubt <= _PROOF) & (jnp.diff(centers) > 0).all()
