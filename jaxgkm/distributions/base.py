"""The interface of every distribution, and `Sample`, which is what drawing from one gives."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from jaxgkm._numerics import checks, frames
from jaxgkm._numerics.batching import map_points
from jaxgkm._numerics.derivatives import with_value
from jaxgkm._numerics.precision import (
    compiled,
    compiled_quadrature,
    concrete,
    detached,
    is_traced,
    machine_epsilon,
    precise,
    prepared,
    transforming,
    working_dtype,
)
from jaxgkm._numerics.printing import Printable
from jaxgkm._numerics.quadrature import Mesh
from jaxgkm._numerics.quasi_random import current_scramble, with_error
from jaxgkm._numerics.sorting import sort
from jaxgkm._numerics.staging import Staged, number_like
from jaxgkm._numerics.status import failed, nan_where, report
from jaxgkm.distributions.cells import Cells
from jaxgkm.distributions.drawing import draw, draw_in_space, uniform
from jaxgkm.distributions.integrals import integral_status, integrate
from jaxgkm.distributions.labels import NO_GROUP, as_groups, count_groups
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.space import expectation


class Distribution(Printable):
    """A law whose mass belongs to groups numbered from 0.

    A point is a number on the line, and otherwise a vector of length `dimension`.
    """

    @property
    @abstractmethod
    def n_groups(self) -> int: ...

    @abstractmethod
    def _measure(self, group: int | None = None) -> Measure:
        """The whole law, or the part of it in one group, which may be `NO_GROUP`."""

    @property
    def _children(self) -> tuple["Distribution", ...]:
        return ()

    @property
    def dimension(self) -> int:
        """The p of its space."""
        return self._children[0].dimension

    @property
    def columns(self) -> frames.Names | None:
        """The coordinates' names, if it comes from a data frame."""
        return next((child.columns for child in self._children if child.columns), None)

    @property
    def group_names(self) -> frames.Names | None:
        """In the order of the groups' numbers, if they were given as text or categories."""
        return None

    def _in_terms_of(
        self, name: str, columns: frames.Names | None, group_names: frames.Names | None = None
    ) -> "Distribution":
        """With its columns and groups in the order of those names, where both have names."""
        for own, wanted in (self.columns, columns), (self.group_names, group_names):
            if own and wanted and own != wanted:
                raise ValueError(f"{name} has {list(own)} where {list(wanted)} are needed")
        return self

    def _locations(self, name: str, x: Any) -> Any:
        """A user's point or points in its space."""
        return checks.as_locations(name, x, self.dimension, self.columns)

    @property
    def _is_spherical(self) -> bool:
        """Whether every component with a density is."""
        return all(child._is_spherical for child in self._children)

    def _scramble(self, reducible: bool = False) -> np.int32 | None:
        """For an integral that may need quasi-random directions.

        A `reducible` one never does under spherical components.
        """
        exact = self.dimension <= 3 or self.is_discrete or (reducible and self._is_spherical)
        return None if exact else current_scramble()

    @property
    def has_density(self) -> bool:
        """Whether the law has no atoms."""
        return all(child.has_density for child in self._children)

    @property
    def is_discrete(self) -> bool:
        """Whether the law has only atoms."""
        return all(child.is_discrete for child in self._children)

    @property
    def _order(self) -> int:
        """How many derivatives `influence` takes in the contamination that it has added."""
        return sum(child._order for child in self._children)

    @property
    def _is_perturbed(self) -> bool:
        return self._order > 0

    @property
    def _is_transformed(self) -> bool:
        """Whether a caller may differentiate the influence function in turn."""
        return any(child._is_transformed for child in self._children)

    def _valued(self, result: PyTree, value: PyTree) -> PyTree:
        """A result under this law, whose `value` is known from the unperturbed one."""
        return (
            with_value(result, value) if self._is_perturbed and not self._is_transformed else result
        )

    def _anchored(self, root: Array) -> Array:
        """A root of the unperturbed law, made ready to take this law's derivatives."""
        for child in self._children:
            root = child._anchored(root)
        return root

    @property
    def _unperturbed(self) -> "Distribution":
        """The law without that contamination: equal to it in value, but free of ε and x."""
        return self

    @property
    def _uncontaminated(self) -> "Distribution":
        return self

    @precise
    def cdf(self, x: Float[ArrayLike, "*batch"]) -> Float[Array, "*batch"]:
        """P(X ≤ x), on the line."""
        self._require_line("cdf")
        return self._at_each(_cdf, _as_positions(x))

    @precise
    def pdf(self, x: Float[ArrayLike, "..."]) -> Float[Array, "*batch"]:
        """The density at x. Beyond the line, the last axis of x holds the coordinates."""
        self._require_density("pdf")
        x, p = _as_positions(frames.by_name("x", x, self.columns)), self.dimension
        if p > 1 and x.shape[-1:] != (p,):
            raise ValueError(f"x has shape {x.shape}, but its last axis must have length p = {p}")
        return self._at_each(_pdf, x)

    def _at_each(self, function: Any, x: Any) -> Any:
        """A `compiled` function of points. Chunks would each have to sort any atoms."""
        if transforming() or not self.has_density or not x.size:
            return function(self, x)
        point = checks.point_shape(self.dimension)
        values = map_points(function.__wrapped__, self, prepared(x).reshape(-1, *point))
        return values.reshape(x.shape[: x.ndim - len(point)])

    def _require_line(self, user: str) -> None:
        if self.dimension > 1:
            raise ValueError(f"{user} needs a distribution on the line, but p = {self.dimension}")

    def _require_density(self, user: str) -> None:
        if not self.has_density:
            raise ValueError(f"{user} needs a density, but this distribution has point masses")

    @precise
    def quantile(self, q: Float[ArrayLike, "*batch"]) -> Float[Array, "*batch"]:
        """The least x with P(X ≤ x) ≥ q, on the line."""
        self._require_line("quantile")
        q = checks.probabilities("q", checks.as_real("q", q))
        F, still = detached((self._unperturbed, q))
        x = F._at_each(_find_quantile, still)
        return _quantile(self, q, x) if transforming() else x

    @precise
    def expect(
        self,
        f: Callable[[Float[Array, "*p"]], PyTree],
        breaks: Sequence[ArrayLike] | ArrayLike | Cells = (),
        *,
        return_error: bool = False,
    ) -> PyTree:
        """E f(X), differentiable in the distribution and in whatever f and `breaks` depend on.

        Args:
            f: A JAX function of one point. It may return an array or a pytree.
            breaks: Where f jumps or kinks: points on the line, or `Cells` in any dimension. A
                break that is left out raises an error.
            return_error: Also return a bound on the error of quasi-Monte Carlo, which is used
                beyond three dimensions.

        >>> from jaxgkm import Normal
        >>> Normal(0, 1).expect(lambda x: x * (x > 0), breaks=[0.0]).round(6)
        np.float64(0.398942)
        """
        p, edges = self.dimension, _as_breaks(breaks, self.dimension)
        staged = Staged(f, number_like(*checks.point_shape(p)))

        def compute() -> PyTree:
            scramble = self._scramble()
            problem = self._unperturbed, staged, edges, scramble
            value, status = _checked_expectation(*detached(problem))
            report(status, "take this expectation")
            moves = self._is_perturbed or is_traced(prepared(problem))
            return _expect(self, staged, edges, scramble, value, status) if moves else value

        return with_error(compute, return_error)

    @precise
    def sample(self, key: PRNGKeyArray, n: int) -> "Sample":
        """Draw n independent rows, each with its group."""
        if self._is_perturbed:
            raise ValueError("a random sample has no derivative in ε; use `expect` instead")
        return _sample(self, checks.as_key(key), n=checks.as_count("n", n, 1))


class Sample(Distribution):
    """The empirical distribution of some rows.

    Args:
        x: The values: an array, frame or series of shape (n,) or (n, p).
        weights: Frequencies: an integer weight acts as that many copies of its row.
        groups: Each row's group: a number from 0, or −1 for none; or text, or a category. Either
            this or `weights` may be the name of a column of x.
        n_groups: By default one more than the largest group, or 2 if `groups` is traced.

    >>> Sample([1.0, 2.0, 3.0], groups=["b", "a", "b"]).groups
    array([1, 0, 1], dtype=int32)
    """

    x: Float[Array, "n *p"]
    weights: Float[Array, " n"] | None
    groups: Int[Array, " n"] | None
    _n_groups: int = eqx.field(static=True)
    columns: frames.Names | None = eqx.field(static=True, default=None)
    group_names: frames.Names | None = eqx.field(static=True, default=None)

    def __init__(
        self, x: Any, weights: Any = None, groups: Any = None, *, n_groups: int | None = None
    ) -> None:
        x, weights = frames.split_off(x, "weights", weights)
        x, groups = frames.split_off(x, "groups", groups)
        self.x, self.columns = checks.finite("x", checks.as_points("x", x)), frames.column_names(x)
        self.weights = None if weights is None else _as_frequencies(weights, len(self.x))
        self.groups, self.group_names = (None, None) if groups is None else as_groups(groups)
        if self.groups is not None and self.groups.shape != (len(self.x),):
            raise ValueError(
                f"groups must have shape ({len(self.x)},), one for each row, not {np.shape(groups)}"
            )
        self._n_groups = count_groups(self.groups, n_groups)

    @property
    def n_groups(self) -> int:
        return self._n_groups

    @property
    def dimension(self) -> int:
        return self.x.shape[1] if self.x.ndim > 1 else 1

    @property
    def has_density(self) -> bool:
        return False

    def _with(self, **changes: Any) -> "Sample":
        """Unchecked."""
        sample = object.__new__(Sample)
        vars(sample).update(vars(self) | changes)
        return sample

    def _in_terms_of(
        self, name: str, columns: frames.Names | None, group_names: frames.Names | None = None
    ) -> "Sample":
        sample, own = self, self.group_names
        if self.columns and columns and self.columns != columns and len(self.columns) > 1:
            places = frames.places_of(name, self.columns, columns)
            sample = self._with(x=checks.as_points(name, self.x[:, places]), columns=columns)
        if own and group_names and own != group_names:
            if unknown := [group for group in own if group not in group_names]:
                raise ValueError(f"{name} has the groups {unknown}, but the fit has {group_names}")
            numbers = np.array([group_names.index(group) for group in own], np.int32)
            groups = (jnp if is_traced(self.groups) else np).take(numbers, self.groups)
            sample = sample._with(
                groups=groups, group_names=group_names, _n_groups=len(group_names)
            )
        return sample

    def _measure(self, group: int | None = None) -> Measure:
        weights = jnp.ones(len(self.x), self.x.dtype) if self.weights is None else self.weights
        # Dividing by the largest first keeps the total finite.
        weights = weights / jax.lax.stop_gradient(weights.max())
        masses = weights / weights.sum()
        if group is not None:
            masses = masses * ((0 if self.groups is None else self.groups) == group)
        # A traced NaN is not past any cut-off, so it would otherwise go unnoticed.
        unknown = jnp.isnan(self.x).reshape(len(masses), -1).any(axis=1)
        return Measure((), self.x, nan_where(unknown, masses))


def as_distribution(name: str, data: Any) -> Distribution:
    """`data` itself if it is a distribution, and otherwise the `Sample` of its rows."""
    if isinstance(data, Distribution):
        return data
    x = checks.finite(name, checks.as_points(name, data))
    return Sample(x)._with(columns=frames.column_names(data))


def require_distribution(name: str, F: Any) -> None:
    if not isinstance(F, Distribution):
        raise ValueError(
            f"{name} must be a distribution such as Normal, Mixture or Sample,"
            f" not {type(F).__name__}"
        )


def _as_positions(x: Any) -> Any:
    return checks.require("x", checks.as_real("x", x), lambda v: v == v, "a number (not NaN)")


def _as_breaks(breaks: Any, p: int) -> Cells | list | None:
    if isinstance(breaks, Cells):
        checks.require_same_dimension(breaks=breaks.centers.shape[1], F=p)
        return breaks
    pieces = [checks.as_real("breaks", piece) for piece in jax.tree.leaves(breaks)]
    if p > 1 and pieces:
        raise ValueError(f"breaks must be Cells, since the dimension is p = {p}")
    return pieces if p == 1 else None


def _as_frequencies(weights: Any, n: int) -> Any:
    weights = checks.as_weights(weights, n, "rows")
    known = concrete(weights)
    if known is not None and not known.any():
        raise ValueError("weights are all 0, so the sample is empty")
    return weights


@compiled
def _cdf(F: Distribution, x: Array) -> Array:
    whole, tails = F._measure().cumulative(x.size)(x.ravel())
    return nan_where(jnp.isnan(x), (whole + tails).reshape(x.shape))


@compiled
def _pdf(F: Distribution, x: Array) -> Array:
    point = checks.point_shape(F.dimension)
    return F._measure().density(x.reshape(-1, *point)).reshape(x.shape[: x.ndim - len(point)])


@compiled
def _find_quantile(F: Distribution, q: Array) -> Array:
    if isinstance(F, Sample) and F.weights is None:
        rows = sort(F.x)
        rank = jnp.ceil(q * len(rows) * (1 - 8 * machine_epsilon())).astype(np.int32)
        return nan_where(jnp.isnan(rows[-1] + q), rows[jnp.maximum(rank - 1, 0)])
    return F._measure().find_quantiles(q.ravel()).reshape(q.shape)


@compiled
def _quantile(F: Distribution, q: Array, x: Array) -> Array:
    x = x.ravel()
    pinned, pins = F._unperturbed._measure().follow_atoms(x)
    return (
        F._measure()
        .differentiable_quantiles(q.ravel(), F._anchored(x), pinned, pins)
        .reshape(q.shape)
    )


def _on_line(F: Distribution, f: Staged, breaks: Cells | list[Array]) -> tuple:
    pieces = breaks.on_line()[:1] if isinstance(breaks, Cells) else breaks
    points = jnp.concatenate([jnp.zeros(0, working_dtype()), *map(jnp.ravel, pieces)])
    return F._measure(), jax.vmap(f), points, points, Mesh(pieces=2)


@compiled_quadrature
def _checked_expectation(
    F: Distribution, f: Staged, breaks: Any, scramble: Array | None
) -> tuple[PyTree, Array]:
    if F.dimension == 1:
        value, status = integrate(*_on_line(F, f, breaks)), integral_status(*_on_line(F, f, breaks))
    else:
        value, status = expectation(F._measure(), f, breaks, scramble)
    return nan_where(failed(status), value), status


@compiled
def _expect(
    F: Distribution, f: Staged, breaks: Any, scramble: Array | None, value: PyTree, status: Array
) -> PyTree:
    """Give the value its derivatives."""
    if F.dimension == 1:
        moving = integrate(*_on_line(F, f, breaks))
    else:
        moving = expectation(F._measure(), f, breaks, scramble)[0]
    return F._valued(nan_where(failed(status), moving), value)


@compiled
def _sample(F: Distribution, key: PRNGKeyArray, *, n: int) -> Sample:
    strata = [F._measure(group) for group in range(NO_GROUP, F.n_groups)]
    labels = jnp.arange(NO_GROUP, F.n_groups, dtype=np.int32)
    if F.dimension > 1:
        pick, key = jax.random.split(key)
        x, groups = draw_in_space(strata, labels, jax.random.uniform(pick, (n,)), key)
        return Sample(x, groups=groups, n_groups=F.n_groups)
    # The leading bits are the same in both precisions, so one key gives one sample.
    coarse, fine, other = jax.random.bits(key, (3, n), np.uint32)
    x, groups = draw(
        strata, labels, uniform(coarse, uniform(fine)), uniform(other), working_dtype()
    )
    return Sample(x, groups=groups, n_groups=F.n_groups)
