"""Classification rules: nearest centre, cut-offs, linear, quadratic and Bayes."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgkm._numerics import checks
from jaxgkm._numerics.batching import map_points
from jaxgkm._numerics.checks import Parameter
from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.matrices import inner, whitened_squares, whitening_of
from jaxgkm._numerics.nearest import Targets, unit_for
from jaxgkm._numerics.parabolas import Parabolas
from jaxgkm._numerics.precision import (
    compiled,
    concrete,
    is_traced,
    precise,
    working_dtype,
)
from jaxgkm._numerics.printing import Printable
from jaxgkm._numerics.sorting import ascending, first_least, take_rows
from jaxgkm._numerics.status import nan_where
from jaxgkm._numerics.tiles import Tile, over_tiles, tile_rows
from jaxgkm.distributions import Cells, Mixture, Normal, StudentT
from jaxgkm.distributions.base import Distribution, require_distribution
from jaxgkm.distributions.crossings import leading_groups
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.families import as_positive_definite
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.regions import Groups

__all__ = [
    "Bayes",
    "Cutoffs",
    "Discriminant",
    "Linear",
    "NearestCenter",
    "Quadratic",
    "Rule",
    "bayes_rule",
]

# Up to this many numbers in the centres, each comparison is written out.
_FEW_COORDINATES = 32


class Rule(Printable):
    """Gives each point a label. On the line, a point on a cut-off goes to the left."""

    @classmethod
    def _unchecked(cls, *values: Any) -> Self:
        """For a fit's values. Checks would be slow under tracing, and would refuse a failed fit."""
        rule = object.__new__(cls)
        for field, value in zip(fields(cls), values, strict=True):
            object.__setattr__(rule, field.name, value)
        return rule

    @property
    @abstractmethod
    def dimension(self) -> int: ...

    @property
    def names_groups(self) -> bool:
        """Whether the labels are groups, rather than clusters that must be matched to groups."""
        return False

    def _intervals(self) -> tuple[Float[Array, " c"], Int[Array, " c+1"]]:
        """On the line: the sorted cut-offs, and the label of each interval."""
        raise NotImplementedError

    def _cells(self, near: Measure) -> Cells:
        """In space: cell j has label j. Where there is a choice, its centre is near the mass."""
        raise NotImplementedError

    def _labels(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        """In space."""
        raise NotImplementedError

    @precise
    def predict(self, x: Float[ArrayLike, "m *p"]) -> Int[Array, " m"]:
        """The label of one point, or of each of m points; −1 for a traced NaN."""
        return at_points(_predict, self, x, self.dimension)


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
    if cutoffs.ndim == 1 and len(cutoffs) > _FEW_COORDINATES:
        return jnp.searchsorted(cutoffs, x).astype(np.int32)
    return sum(((x > cutoff).astype(np.int32) for cutoff in cutoffs), jnp.zeros(x.shape, np.int32))


class Labeller(NamedTuple):
    """Centres made ready to label a tile of rows; the first of equally near ones wins."""

    targets: Targets
    unit: Float[Array, ""]
    intervals: tuple[Float[Array, " k-1"], Int[Array, " k"]] | None

    @staticmethod
    def of(centers: Float[Array, "k p"]) -> "Labeller":
        centers = jax.lax.stop_gradient(centers)
        if centers.shape[1] == 1:
            return Labeller(Targets(centers), jnp.ones(()), materialized(_intervals(centers[:, 0])))
        gaps = jnp.abs(centers[:, None] / 2 - centers[None] / 2).max(axis=2)
        largest = jnp.abs(centers).max()
        unit = unit_for(jnp.where(gaps > 0, gaps, jnp.maximum(largest, gaps.max())).min(), largest)
        return Labeller(Targets.of(centers * unit), unit, None)

    def __call__(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        centers, x = self.targets.centers, jax.lax.stop_gradient(x).astype(working_dtype())
        if self.intervals is not None:
            return take_rows(self.intervals[1], interval_index(self.intervals[0], x[:, 0]))
        if centers.size <= _FEW_COORDINATES:
            return jax.vmap(Cells(centers).index)(x * self.unit)
        return self.targets.labels(materialized(x * self.unit))


def _intervals(centers: Float[Array, " k"]) -> tuple[Float[Array, " k-1"], Int[Array, " k"]]:
    order = ascending(centers)
    return midpoints(centers[order]), order


def _label_tile(shared: tuple[Labeller, Array], tile: Tile) -> tuple[None, Array]:
    return None, shared[0](tile.of(shared[1]))


class NearestCenter(Rule):
    """Cluster j is the points nearest to `centers[j]`. They have shape (k, p), or (k,)."""

    centers: Float[Array, "k p"]

    def __init__(self, centers: Any) -> None:
        centers = checks.finite("centers", checks.as_points("centers", centers))
        self.centers = centers.reshape(len(centers), -1)

    @property
    def dimension(self) -> int:
        return self.centers.shape[-1]

    def _cells(self, near: Measure) -> Cells:
        return Cells(self.centers)

    def _intervals(self) -> tuple[Float[Array, " c"], Int[Array, " c+1"]]:
        return _intervals(jnp.asarray(self.centers)[:, 0])

    def _labels(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        shared = Labeller.of(jnp.asarray(self.centers)), x
        return over_tiles(_label_tile, shared, len(x), tile_rows(2 * sum(self.centers.shape)))[1]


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
    def dimension(self) -> int:
        return 1

    @property
    def names_groups(self) -> bool:
        return self.labels is not None

    def _intervals(self) -> tuple[Float[Array, " c"], Int[Array, " c+1"]]:
        clusters = jnp.arange(len(self.cutoffs) + 1, dtype=np.int32)
        return self.cutoffs, clusters if self.labels is None else self.labels


class Linear(Rule):
    """Gives x to group 1 if `normal`·x + `offset` > 0, and otherwise to group 0."""

    normal: Float[Array, " p"]
    offset: Parameter

    def __init__(self, normal: Any, offset: Any = 0.0) -> None:
        normal = checks.finite("normal", checks.as_real("normal", normal))
        if normal.ndim > 1:
            raise ValueError(f"normal must be a vector, but has shape {normal.shape}")
        checks.require("the length of normal", abs(normal).max(), lambda n: n > 0, "positive")
        self.normal, self.offset = normal.reshape(-1), checks.as_number("offset", offset)

    @property
    def dimension(self) -> int:
        return len(self.normal)

    @property
    def names_groups(self) -> bool:
        return True

    def _intervals(self) -> tuple[Float[Array, " c"], Int[Array, " c+1"]]:
        rising = (self.normal > 0).astype(np.int32)
        return -self.offset / self.normal, jnp.append(1 - rising, rising)

    def _cells(self, near: Measure) -> Cells:
        length = jnp.linalg.norm(self.normal)
        unit, anchor, scale = self.normal / length, jnp.zeros_like(self.normal), jnp.ones(())
        if near.stacks:
            anchor, scale = jax.lax.stop_gradient((near.stacks[0][1].loc[0], near.scale))
        foot = anchor - (dot(unit, anchor) + self.offset / length) * unit
        return Cells(jnp.stack([foot - scale * unit, foot + scale * unit]))

    def _labels(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        return (dot(x, self.normal) + self.offset > 0).astype(np.int32)


class Scoring(Rule):
    """Gives x the label of least cost, the first if several tie. Costs are at most quadratic."""

    @property
    @abstractmethod
    def k(self) -> int: ...

    @abstractmethod
    def _costs(self, x: Float[Array, "m p"]) -> Float[Array, "k m"]:
        """−2 log of the posteriors, but for a term that is the same for every label."""

    @abstractmethod
    def _along(self, origin: Float[Array, " p"], steps: Float[Array, "m p"]) -> Parabolas:
        """The costs at origin + t · step."""

    @abstractmethod
    def _quadrics(self, origin: Float[Array, " p"]) -> Float[Array, "k p+1 p+1"]:
        """The costs as y′Cy, with y = (1, x − origin)."""

    @property
    @abstractmethod
    def _frame(self) -> tuple[Float[Array, " 1"], Float[Array, " 1"]]:
        """On the line, a typical place and length."""

    def _labels(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        return first_least(jax.lax.stop_gradient(self._costs(x)))

    def _posteriors(self, x: Float[Array, "m p"]) -> Float[Array, "m k"]:
        return jax.nn.softmax(-self._costs(x) / 2, axis=0).T

    def _intervals(self) -> tuple[Float[Array, " c"], Int[Array, " c+1"]]:
        origin, step = jax.lax.stop_gradient(self._frame)
        cutoffs, labels = self._along(origin, step[None]).lowest()
        return nan_where(_has_nan(self), origin + step * cutoffs[:, 0]), labels[:, 0]


class Discriminant(Scoring):
    """Gives x to the group g with the largest `coefficients[g]`·x + `intercepts[g]`."""

    coefficients: Float[Array, "k p"]
    intercepts: Float[Array, " k"]

    def __init__(self, coefficients: Any, intercepts: Any) -> None:
        coefficients = checks.finite("coefficients", checks.as_points("coefficients", coefficients))
        self.coefficients = coefficients.reshape(len(coefficients), -1)
        self.intercepts = checks.finite("intercepts", checks.as_real("intercepts", intercepts))
        if self.intercepts.shape != (self.k,):
            raise ValueError(f"intercepts must have shape ({self.k},), not {self.intercepts.shape}")

    @property
    def dimension(self) -> int:
        return self.coefficients.shape[-1]

    @property
    def k(self) -> int:
        return len(self.coefficients)

    @property
    def names_groups(self) -> bool:
        return True

    def _costs(self, x: Float[Array, "m p"]) -> Float[Array, "k m"]:
        return materialized(-2 * (inner(self.coefficients, x) + self.intercepts[:, None]))

    def _along(self, origin: Array, steps: Array) -> Parabolas:
        slopes = -2 * inner(self.coefficients, steps)
        return Parabolas(0 * slopes, slopes, 0 * slopes + self._costs(origin[None]))

    def _quadrics(self, origin: Array) -> Array:
        first = jnp.column_stack([self._costs(origin[None]) / 2, -self.coefficients])
        half = jnp.pad(first[:, None], [(0, 0), (0, self.dimension), (0, 0)])
        return half + half.mT

    @property
    def _frame(self) -> tuple[Array, Array]:
        steepest = jnp.abs(self.coefficients).max(axis=0)
        return jnp.zeros(1), 1 / jnp.where(steepest > 0, steepest, 1)

    def _cells(self, near: Measure) -> Cells:
        """For two groups."""
        normal, offset = (a[1] - a[0] for a in (self.coefficients, self.intercepts))
        return Linear._unchecked(normal, offset)._cells(near)


class Quadratic(Scoring):
    """Cluster j is where `weights[j]` times the density of N(`centers[j]`, `covariances[j]`) is
    largest. By default the weights are equal.

    >>> Quadratic([0.0, 0.0], [1.0, 4.0]).predict([-2.0, 0.0, 2.0])
    array([1, 0, 1], dtype=int32)
    """

    centers: Float[Array, "k p"]
    covariances: Float[Array, "k p p"]
    weights: Float[Array, " k"]

    def __init__(self, centers: Any, covariances: Any, weights: Any = None) -> None:
        self.centers = NearestCenter(centers).centers
        (k, p), covariances = self.centers.shape, checks.as_real("covariances", covariances)
        if covariances.shape != (k, p, p) and (p, covariances.shape) != (1, (k,)):
            raise ValueError(f"covariances must have shape {k, p, p}, not {covariances.shape}")
        for j, covariance in enumerate(covariances):
            as_positive_definite(f"covariances[{j}]", covariance)
        self.covariances = covariances.reshape(k, p, p)
        weights = np.ones(k, self.centers.dtype) if weights is None else weights
        self.weights = checks.as_weights(weights, k, "clusters")
        checks.require("the largest weight", self.weights.max(), lambda w: w > 0, "positive")

    @property
    def dimension(self) -> int:
        return self.centers.shape[-1]

    @property
    def k(self) -> int:
        return len(self.centers)

    def _whitened(self) -> tuple[Float[Array, "k p p"], Float[Array, " k"]]:
        """Each cluster's whitening, and −2 log w_j φ_j at its centre."""
        whitening, log_dets = whitening_of(jnp.asarray(self.covariances))
        constant = self.dimension * np.log(2 * np.pi).item()
        return whitening, constant + log_dets - 2 * jnp.log(self.weights)

    def _squares(self, x: Float[Array, "m p"]) -> tuple[Float[Array, "k m"], Float[Array, " k"]]:
        """The squared Mahalanobis distances, and the cost at each centre."""
        (whitening, offsets), columns = self._whitened(), materialized(x.T.astype(working_dtype()))
        squares = jax.lax.map(
            lambda own: whitened_squares(columns, own[0], own[1], lower=True),
            (self.centers, whitening),
        )
        known = ~jnp.isnan(columns).any(axis=0, keepdims=True) & ~_has_nan(self)
        # A remote row overflows, even to NaN.
        return materialized(jnp.where(known & jnp.isnan(squares), np.inf, squares)), offsets

    def _costs(self, x: Float[Array, "m p"]) -> Float[Array, "k m"]:
        return costs_from(*self._squares(x))

    def _along(self, origin: Array, steps: Array) -> Parabolas:
        whitening, offsets = self._whitened()
        start, moves = (
            inner(whitening, (origin[None] - self.centers)[:, None]),
            inner(whitening, steps[None]),
        )
        a, b = (moves**2).sum(axis=1), 2 * (start * moves).sum(axis=1)
        return Parabolas(a, b, jnp.broadcast_to((start**2).sum(axis=1) + offsets[:, None], a.shape))

    def _quadrics(self, origin: Array) -> Array:
        whitening, offsets = self._whitened()
        start = inner(whitening, (origin[None] - self.centers)[:, None])
        rows = jnp.concatenate([start, whitening], axis=2).mT
        # A cluster of no weight must still have finite costs.
        offsets = jnp.where(offsets == np.inf, np.finfo(offsets.dtype).max ** 0.1, offsets)
        return inner(rows, rows).at[:, 0, 0].add(offsets)

    @property
    def _frame(self) -> tuple[Array, Array]:
        j = jnp.argmax(self.weights)
        return jnp.asarray(self.centers)[j], jnp.sqrt(self.covariances)[j, 0]


def costs_from(squares: Float[Array, "k m"], offsets: Float[Array, " k"]) -> Float[Array, "k m"]:
    """−2 log w_j φ_j, which is finite unless the weight is 0."""
    return jnp.minimum(squares, np.finfo(squares.dtype).max / 2) + offsets[:, None]


class Bayes(Rule):
    """Gives x to the group of F with the largest π_g f_g(x). `bayes_rule` builds one."""

    F: Distribution

    @property
    def dimension(self) -> int:
        return self.F.dimension

    @property
    def names_groups(self) -> bool:
        return True

    @property
    def _groups(self) -> Groups:
        return Groups.of([self.F._measure(group) for group in range(self.F.n_groups)])

    def _intervals(self) -> tuple[Float[Array, " c"], Int[Array, " c+1"]]:
        return _bayes_intervals(self.F)

    def _labels(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        return self._groups.likeliest(x.astype(working_dtype()))


def at_points(function: Callable[[Any, Array], Array], shared: Any, x: Any, p: int) -> Any:
    """`function(shared, rows)` at a user's point or points, a chunk at a time on every core."""
    x = checks.as_locations("x", x, p)
    result = map_points(function, shared, x.reshape(-1, p))
    return result if x.ndim > (p > 1) else result[0]


def _has_nan(rule: Rule) -> Array:
    return jnp.stack([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(rule)]).any()


def _predict(rule: Rule, x: Float[Array, "m p"]) -> Int[Array, " m"]:
    if rule.dimension > 1 or isinstance(rule, Scoring):
        labels = rule._labels(x)
    else:
        cutoffs, labels = rule._intervals()
        labels = labels[interval_index(cutoffs, x[:, 0])]
    return jnp.where(_has_nan(rule) | jnp.isnan(x).any(axis=1), -1, labels)


@precise
def bayes_rule(F: Distribution) -> Cutoffs | Linear | Bayes:
    """The rule that gives x to the group with the largest π_g f_g(x).

    On the line it has a cut-off wherever that group changes, within a million scales of the
    components. Under `jit` or `vmap` their number must be fixed, so spare ones are +∞ or change no
    label. In space it is `Linear` for two groups that are known to have a plane between them.

    >>> from jaxgkm import Mixture, Normal
    >>> bayes_rule(Mixture([Normal(0, 1), Normal(0, 2)])).cutoffs.round(4)
    array([-1.3596,  1.3596])
    """
    require_distribution("F", F)
    F._require_density("the Bayes rule")
    if F.dimension > 1:
        return _linear_bayes_rule(F) if _has_linear_bayes_rule(F) else Bayes(F)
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
    return leading_groups([F._measure(group) for group in range(F.n_groups)])


def _has_linear_bayes_rule(F: Distribution) -> bool:
    """Whether F is two normals, or two t's in equal parts, that differ by a shift alone."""
    if not isinstance(F, Mixture) or is_traced(F):
        return False
    kinds = list(map(type, F.components))
    if kinds != [Normal] * 2 and (kinds != [StudentT] * 2 or F.weights[0] != F.weights[1]):
        return False
    first, second = map(vars, F.components)
    differences = [name for name in first if not np.array_equal(first[name], second[name])]
    return differences == ["loc"] and bool(F.weights.all())


@compiled
def _linear_bayes_rule(F: Distribution) -> Linear:
    ((weights, laws),) = F._measure().stacks
    law = jax.tree.map(lambda leaf: leaf[0], laws)
    whitening = law.whitened(jnp.eye(F.dimension))
    normal = dot(whitening, law.whitened(laws.loc[1] - laws.loc[0]))
    return Linear(normal, jnp.log(weights[1] / weights[0]) - dot(normal, laws.loc.mean(axis=0)))
