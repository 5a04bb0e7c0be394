"""The interface of every distribution."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from jaxgkm._numerics import checks, frames
from jaxgkm._numerics.batching import map_points
from jaxgkm._numerics.derivatives import with_value
from jaxgkm._numerics.precision import (
    compiled,
    compiled_quadrature,
    detached,
    is_traced,
    precise,
    prepared,
    transforming,
    working_dtype,
)
from jaxgkm._numerics.printing import Printable
from jaxgkm._numerics.quadrature import Mesh
from jaxgkm._numerics.quasi_random import current_scramble, with_error
from jaxgkm._numerics.staging import Staged, number_like
from jaxgkm._numerics.status import failed, nan_where, report
from jaxgkm.distributions.cells import Cells
from jaxgkm.distributions.integrals import integral_status, integrate
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.space import expectation

# A sample is a distribution, and is what drawing from one gives.
lazy from jaxgkm.distributions.sample import Sample, drawn_from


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

    def _quantiles(self, q: Float[Array, " m"]) -> Float[Array, " m"]:
        """Without derivatives."""
        return self._measure().find_quantiles(q)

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
        return drawn_from(self, checks.as_key(key), n=checks.as_count("n", n, 1))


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
    return F._quantiles(q.ravel()).reshape(q.shape)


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
