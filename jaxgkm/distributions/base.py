"""The interface of every distribution, and `Sample`, which is what drawing from one gives."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import (
    compiled,
    concrete,
    detached,
    is_traced,
    precise,
    prepared,
    working_dtype,
)
from jaxgkm._numerics.printing import Printable
from jaxgkm._numerics.quadrature import Mesh
from jaxgkm._numerics.staging import ScalarFunction, Staged
from jaxgkm._numerics.status import failed, nan_where, report
from jaxgkm.distributions.drawing import draw, uniform
from jaxgkm.distributions.integrals import integral_status, integrate
from jaxgkm.distributions.measure import Measure

NO_GROUP = -1


class Distribution(Printable):
    """A law on the line, whose mass belongs to groups numbered from 0."""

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
    def has_density(self) -> bool:
        """Whether the law has no atoms."""
        return all(child.has_density for child in self._children)

    @property
    def is_discrete(self) -> bool:
        """Whether the law has only atoms."""
        return all(child.is_discrete for child in self._children)

    @property
    def _is_perturbed(self) -> bool:
        """Whether it holds the infinitesimal contamination that `influence` adds."""
        return any(child._is_perturbed for child in self._children)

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
        """P(X ≤ x)."""
        return _cdf(self, _as_positions(x))

    @precise
    def pdf(self, x: Float[ArrayLike, "*batch"]) -> Float[Array, "*batch"]:
        """The density at x."""
        self._require_density("pdf")
        return _pdf(self, _as_positions(x))

    def _require_density(self, user: str) -> None:
        if not self.has_density:
            raise ValueError(f"{user} needs a density, but this distribution has point masses")

    @precise
    def quantile(self, q: Float[ArrayLike, "*batch"]) -> Float[Array, "*batch"]:
        """The least x with P(X ≤ x) ≥ q."""
        q = checks.probabilities("q", checks.as_real("q", q))
        return _quantile(self, q, _find_quantile(*detached((self._unperturbed, q))))

    @precise
    def expect(
        self, f: Callable[[Float[Array, ""]], PyTree], breaks: Sequence[ArrayLike] | ArrayLike = ()
    ) -> PyTree:
        """E f(X), differentiable in the distribution and in whatever f and `breaks` depend on.

        Args:
            f: A JAX function of one point. It may return an array or a pytree.
            breaks: The points where f jumps or kinks. One that is left out raises an error.

        >>> from jaxgkm import Normal
        >>> Normal(0, 1).expect(lambda x: x * (x > 0), breaks=[0.0]).round(6)
        np.float64(0.398942)
        """
        pieces = [checks.as_real("breaks", piece) for piece in jax.tree.leaves(breaks)]
        staged = prepared(ScalarFunction(f))
        status = _expect_status(*detached((self._unperturbed, staged, pieces)))
        report(status, "take this expectation")
        return _expect(self, staged, pieces, status)

    @precise
    def sample(self, key: PRNGKeyArray, n: int) -> "Sample":
        """Draw n independent rows, each with its group."""
        if self._is_perturbed:
            raise ValueError("a random sample has no derivative in ε; use `expect` instead")
        return _sample(self, checks.as_key(key), n=checks.as_count("n", n, 1))


class Sample(Distribution):
    """The empirical distribution of some rows.

    Args:
        x: The values, of shape (n,) or (n, 1).
        weights: Frequencies: an integer weight acts as that many copies of its row.
        groups: Each row's group, counted from 0, or −1 for none.
        n_groups: By default one more than the largest group, or 2 if `groups` is traced.
    """

    x: Float[Array, " n"]
    weights: Float[Array, " n"] | None
    groups: Int[Array, " n"] | None
    _n_groups: int = eqx.field(static=True)

    def __init__(
        self, x: Any, weights: Any = None, groups: Any = None, *, n_groups: int | None = None
    ) -> None:
        self.x = checks.finite("x", checks.as_points("x", x))
        self.weights = None if weights is None else _as_frequencies(weights, len(self.x))
        self.groups = None if groups is None else _as_groups(groups, len(self.x))
        known = np.zeros(1) if groups is None else concrete(self.groups)
        seen = 1 if known is None else max(1, int(known.max()) + 1)
        if n_groups is None:
            n_groups = 2 if known is None else seen
        self._n_groups = checks.as_count("n_groups", n_groups, seen)

    @property
    def n_groups(self) -> int:
        return self._n_groups

    @property
    def has_density(self) -> bool:
        return False

    def _measure(self, group: int | None = None) -> Measure:
        weights = jnp.ones_like(self.x) if self.weights is None else self.weights
        # Dividing by the largest first keeps the total finite.
        weights = weights / jax.lax.stop_gradient(weights.max())
        masses = weights / weights.sum()
        if group is not None:
            masses = masses * ((0 if self.groups is None else self.groups) == group)
        # A traced NaN is not past any cut-off, so it would otherwise go unnoticed.
        return Measure((), self.x, nan_where(jnp.isnan(self.x), masses))


def as_distribution(name: str, data: Any) -> Distribution:
    """`data` itself if it is a distribution, and otherwise the `Sample` of its rows."""
    if isinstance(data, Distribution):
        return data
    return Sample(checks.finite(name, checks.as_points(name, data)))


def require_distribution(name: str, F: Any) -> None:
    if not isinstance(F, Distribution):
        raise ValueError(
            f"{name} must be a distribution such as Normal, Mixture or Sample,"
            f" not {type(F).__name__}"
        )


def _as_positions(x: Any) -> Any:
    return checks.require("x", checks.as_real("x", x), lambda v: v == v, "a number (not NaN)")


def _as_frequencies(weights: Any, n: int) -> Any:
    weights = checks.as_weights(weights, n, "rows")
    known = concrete(weights)
    if known is not None and not known.any():
        raise ValueError("weights are all 0, so the sample is empty")
    return weights


def _as_groups(groups: Any, n: int) -> Any:
    labels = jnp.asarray(groups) if is_traced(groups) else checks.as_real("groups", groups)
    if labels.shape != (n,):
        raise ValueError(f"groups must have shape ({n},), one for each row, not {labels.shape}")
    if concrete(labels) is not None:
        checks.require(
            "groups",
            labels,
            lambda g: (g == g.round()) & (g >= NO_GROUP) & (g < 2**31),
            "a whole number from 0, or −1 for no group",
        )
    return labels.astype(np.int32)


@compiled
def _cdf(F: Distribution, x: Array) -> Array:
    whole, tails = F._measure().cumulative(x.size)(x.ravel())
    return nan_where(jnp.isnan(x), (whole + tails).reshape(x.shape))


@compiled
def _pdf(F: Distribution, x: Array) -> Array:
    return F._measure().density(x.ravel()).reshape(x.shape)


@compiled
def _find_quantile(F: Distribution, q: Array) -> Array:
    return F._measure().find_quantiles(q.ravel())


@compiled
def _quantile(F: Distribution, q: Array, x: Array) -> Array:
    pinned, pins = F._unperturbed._measure().follow_atoms(x)
    return (
        F._measure()
        .differentiable_quantiles(q.ravel(), F._anchored(x), pinned, pins)
        .reshape(q.shape)
    )


def _expectation(F: Distribution, f: Staged, breaks: list[Array]) -> tuple:
    points = jnp.concatenate([jnp.zeros(0, working_dtype()), *map(jnp.ravel, breaks)])
    return F._measure(), jax.vmap(f), points, points, Mesh(pieces=2)


@compiled
def _expect_status(F: Distribution, f: Staged, breaks: list[Array]) -> Array:
    return integral_status(*_expectation(F, f, breaks))


@compiled
def _expect(F: Distribution, f: Staged, breaks: list[Array], status: Array) -> PyTree:
    return nan_where(failed(status), integrate(*_expectation(F, f, breaks)))


@compiled
def _sample(F: Distribution, key: PRNGKeyArray, *, n: int) -> Sample:
    # The leading bits are the same in both precisions, so one key gives one sample.
    coarse, fine, other = jax.random.bits(key, (3, n), np.uint32)
    strata = [F._measure(group) for group in range(NO_GROUP, F.n_groups)]
    labels = jnp.arange(NO_GROUP, F.n_groups, dtype=np.int32)
    x, groups = draw(
        strata, labels, uniform(coarse, uniform(fine)), uniform(other), working_dtype()
    )
    return Sample(x, groups=groups, n_groups=F.n_groups)
