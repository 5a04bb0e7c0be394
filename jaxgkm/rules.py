"""Classification rules on the line: nearest centre, given cut-offs, and Bayes."""

from abc import abstractmethod
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxgkm._numerics import checks
from jaxgkm._numerics.derivatives import implicit_roots
from jaxgkm._numerics.precision import compiled, concrete, is_traced, machine_epsilon, precise
from jaxgkm._numerics.printing import Printable
from jaxgkm._numerics.quadrature import Mesh
from jaxgkm._numerics.roots import bisect
from jaxgkm._numerics.sorting import sort
from jaxgkm._numerics.status import nan_where
from jaxgkm.distributions.base import Distribution, require_distribution
from jaxgkm.distributions.integrals import smooth_nodes
from jaxgkm.distributions.measure import Measure

__all__ = ["Cutoffs", "NearestCenter", "Rule", "bayes_rule"]


class Rule(Printable):
    """Labels the intervals between sorted cut-offs. A point on a cut-off goes to the left."""

    @abstractmethod
    def _intervals(self) -> tuple[Float[Array, " c"], Int[Array, " c+1"]]:
        """The cut-offs, and the label of each interval."""

    @property
    def names_groups(self) -> bool:
        """Whether the labels are groups, rather than clusters that must be matched to groups."""
        return False

    @precise
    def predict(self, x: Float[ArrayLike, " m"]) -> Int[Array, " m"]:
        """The label of one point, or of each of m points; −1 for a traced NaN."""
        return _predict(self, checks.as_locations("x", x))


def midpoints(centers: Float[Array, "k *batch"]) -> Float[Array, "k-1 *batch"]:
    """The cut-offs between sorted centres."""
    left, right = centers[:-1], centers[1:]
    middle = left / 2 + right / 2
    # A point midway between two centres goes left, even after rounding in a change of units.
    slack = 3 * 2.0**-52 * jnp.maximum(jnp.abs(left), jnp.abs(right))
    # Between nearly equal centres that would take the right one along.
    nudge = jnp.where(middle + slack < right, slack, left - middle)
    return middle + jax.lax.stop_gradient(nudge)


def interval_index(cutoffs: Float[Array, "c *batch"], x: Array) -> Int[Array, "..."]:
    """Which interval holds x."""
    return sum(((x > cutoff).astype(np.int32) for cutoff in cutoffs), jnp.zeros(x.shape, np.int32))


class NearestCenter(Rule):
    """Cluster j is the points nearest to `centers[j]`. The centres have shape (k,) or (k, 1)."""

    centers: Float[Array, "k 1"]

    def __init__(self, centers: Any) -> None:
        self.centers = checks.finite("centers", checks.as_points("centers", centers))[:, None]

    def _intervals(self) -> tuple[Float[Array, " c"], Int[Array, " c+1"]]:
        order = jnp.argsort(self.centers[:, 0])
        return midpoints(self.centers[order, 0]), order.astype(np.int32)


class Cutoffs(Rule):
    """Cuts the line at increasing `cutoffs`.

    With `labels`, interval i is given to group `labels[i]`. Without, the intervals are clusters.

    >>> Cutoffs([-1.0, 1.0], labels=[1, 0, 1]).predict([-2.0, 0.0, 2.0])
    array([1, 0, 1], dtype=int32)
    """

    cutoffs: Float[Array, " c"]
    labels: Int[Array, " c+1"] | None

    def __init__(self, cutoffs: Any, labels: Any = None) -> None:
        cutoffs = checks.as_real("cutoffs", cutoffs)
        if cutoffs.ndim > 1:
            raise ValueError(f"cutoffs must be a number or a vector, not shape {cutoffs.shape}")
        cutoffs = cutoffs.reshape(-1)
        ordered = lambda c: c >= c[np.maximum(np.arange(len(c)) - 1, 0)]  # noqa: E731
        self.cutoffs = checks.require("cutoffs", cutoffs, ordered, "in increasing order")
        if labels is not None:
            labels = jnp.asarray(labels) if is_traced(labels) else np.asarray(labels)
            if labels.shape != (len(cutoffs) + 1,) or labels.dtype.kind not in "iu":
                raise ValueError(
                    f"labels must be {len(cutoffs) + 1} integers, one for each interval,"
                    f" but is {labels}"
                )
            labels = labels.astype(np.int32)
        self.labels = labels

    @property
    def names_groups(self) -> bool:
        return self.labels is not None

    def _intervals(self) -> tuple[Float[Array, " c"], Int[Array, " c+1"]]:
        clusters = jnp.arange(len(self.cutoffs) + 1, dtype=np.int32)
        return self.cutoffs, clusters if self.labels is None else self.labels


@compiled
def _predict(rule: Rule, x: Array) -> Array:
    cutoffs, labels = rule._intervals()
    unknown = jnp.isnan(x) | jnp.isnan(cutoffs).any()
    return jnp.where(unknown, -1, labels[interval_index(cutoffs, x)])


@precise
def bayes_rule(F: Distribution) -> Cutoffs:
    """The rule that gives x to the group with the largest π_g f_g(x).

    It has a cut-off wherever that group changes, within a million scales of the components. Under
    `jit` or `vmap` their number must be fixed, so spare ones are +∞ or change no label.

    >>> from jaxgkm import Mixture, Normal
    >>> bayes_rule(Mixture([Normal(0, 1), Normal(0, 2)])).cutoffs.round(4)
    array([-1.3596,  1.3596])
    """
    require_distribution("F", F)
    F._require_density("the Bayes rule")
    cutoffs, labels = _bayes_intervals(F)
    known, winners = concrete(cutoffs), concrete(labels)
    if known is None or winners is None:
        return Cutoffs(cutoffs, labels)
    if np.isnan(known).any():
        raise ValueError("the groups' densities cross too often to find the Bayes rule")
    used = np.flatnonzero(np.isfinite(known) & (winners[1:] != winners[:-1]))
    return Cutoffs(
        (cutoffs if is_traced(cutoffs) else known)[used], winners[np.append(0, used + 1)]
    )


@compiled
def _bayes_intervals(F: Distribution) -> tuple[Array, Array]:
    groups = [F._measure(group) for group in range(F.n_groups)]
    pairs = list(combinations(range(len(groups)), 2))
    if not pairs:
        return jnp.zeros(0), jnp.zeros(1, np.int32)
    crossings = [_crossings(groups[g], groups[h]) for g, h in pairs]
    cutoffs = jnp.sort(jnp.concatenate([points for points, _ in crossings]))
    left_ends = jnp.append(-np.inf, cutoffs)
    wins = [jnp.zeros(left_ends.shape, np.int32)] * len(groups)
    for (g, h), (points, h_starts_ahead) in zip(pairs, crossings, strict=True):
        passed = ((points[None] <= left_ends[:, None]) & jnp.isfinite(points)[None]).sum(axis=1)
        h_ahead = h_starts_ahead ^ (passed % 2 == 1)
        wins[g], wins[h] = wins[g] + ~h_ahead, wins[h] + h_ahead
    return nan_where(jnp.isnan(cutoffs).any(), cutoffs), jnp.argmax(jnp.stack(wins), axis=0)


def _crossings(first: Measure, second: Measure) -> tuple[Float[Array, " c"], Bool[Array, ""]]:
    """Where two densities cross, padded with +∞, and whether the second leads on the far left."""
    both = Measure.mix([(1.0, first), (1.0, second)])
    none, far = jnp.zeros(0), np.geomspace(30, 1e-10 / machine_epsilon() + 1e3, 32)
    remote = both.each(lambda family: family._median + family._spread * np.append(-far, far))
    grid = sort(jnp.append(smooth_nodes(both, none, none, Mesh(pieces=8))[0], remote))

    def lead(x: Array) -> Array:
        """+1 where the second density is larger, −1 where the first is, and 0 within rounding."""
        a, b = first.log_density(x), second.log_density(x)
        rounding = 8 * machine_epsilon() * jnp.minimum(jnp.abs(a), jnp.abs(b))
        return jnp.where(jnp.abs(b - a) > rounding, jnp.sign(b - a), 0.0)

    signs, index = lead(grid), jnp.arange(len(grid))
    last_decided = jax.lax.cummax(jnp.where(signs != 0, index, 0))[:-1]
    flips = signs[1:] * signs[last_decided] < 0
    room = 2 * both.weights.size + 2
    (cells,) = jnp.nonzero(flips, size=room, fill_value=0)
    found = jnp.arange(room) < flips.sum()
    roots = bisect(
        lambda x: lead(x) == signs[cells + 1], grid[last_decided[cells]], grid[cells + 1]
    )

    def equations(x: Array) -> Array:
        # Where one support ends the densities do not cross, and no mass is at stake.
        regular = found & jnp.isfinite(first.log_density(roots) + second.log_density(roots))
        inside = jnp.where(regular, x, jnp.maximum(first.median, second.median))
        return jnp.where(regular, second.log_density(inside) - first.log_density(inside), x)

    points = jnp.where(found, implicit_roots(equations, roots), np.inf)
    invalid = (flips.sum() > room) | jnp.isnan(grid[-1] + both.total)
    return nan_where(invalid, points), signs[jnp.argmax(signs != 0)] > 0
