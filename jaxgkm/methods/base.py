"""What a method must provide, and what fitting one returns."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxgkm._numerics import checks, frames
from jaxgkm._numerics.modules import Module
from jaxgkm._numerics.precision import eager_float64, is_traced, precise, run_now
from jaxgkm._numerics.printing import Report, Table
from jaxgkm._numerics.status import Status
from jaxgkm._numerics.tiles import kernel
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.methods.batch import Batch
from jaxgkm.methods.distances import to_each_center, to_nearest_center
from jaxgkm.methods.limit import Limit
from jaxgkm.methods.summary import summary
from jaxgkm.rules import NearestCenter, Rule
from jaxgkm.rules.base import at_points, require_room_at


class Fit(Report, Module):
    """A fitted method. From `fit_batch`, every field has a leading axis of replicates.

    Attributes:
        centers: Sorted by first coordinate, unless `init` gave an order. NaN if the fit failed.
        objective: The mean penalty at these centres, over the mass that is kept. None for a method
            that has only an estimating equation.
        labels: For data, each row's nearest centre; or −1 if it is trimmed, or the fit failed.
        status: A `Status` code, 0 for success.
        radius: The distance beyond which points are trimmed; None without trimming.
        parameters: Those of a user's method other than its centres.
        error: A bound on the error of each coordinate of the centres if quasi-Monte Carlo was used,
            and otherwise None.
        proven: For data, whether an exact solver has shown this to be the global optimum.
        n_best: For data, how many of the search's starts led to this minimum.
        n_iter: For data, the steps of the last run: with `init`, the only one.
        columns: The names of a data frame's columns, by which those of new points are matched.
        group_names: For a discriminant rule, the names that its labels stand for, if any.
    """

    centers: Float[Array, "*replicates k p"]
    objective: Float[Array, "*replicates"]
    labels: Int[Array, "*replicates n"] | None
    status: Int[Array, "*replicates"]
    radius: Float[Array, "*replicates"] | None = None
    parameters: dict[str, PyTree] | None = None
    error: Float[Array, "k p"] | None = None
    proven: Bool[Array, "*replicates"] | None = None
    n_best: Int[Array, "*replicates"] | None = None
    n_iter: Int[Array, "*replicates"] | None = None
    columns: frames.Names | None = eqx.field(static=True, default=None)
    group_names: frames.Names | None = eqx.field(static=True, default=None)

    @property
    def converged(self) -> Bool[Array, "*replicates"]:
        """Whether the centres are an optimum, unique or not."""
        return (self.status != int(Status.NOT_CONVERGED)) & (self.status < int(Status.NOT_FINITE))

    @property
    def rule(self) -> Rule:
        """What gives a point its label."""
        return NearestCenter._unchecked(self.centers)

    @property
    def is_batch(self) -> bool:
        return self.centers.ndim > 2

    @precise
    def predict(self, x: Float[ArrayLike, "m *p"]) -> Int[Array, "*replicates m"]:
        """The cluster of each point, even of one that would be trimmed."""
        if self.is_batch:
            return jax.vmap(lambda fit: fit.predict(x))(self)
        return self.rule.predict(frames.by_name("x", x, self.columns))

    @precise
    def distances(self, x: Float[ArrayLike, "m *p"]) -> Float[Array, "*replicates m k"]:
        """From each point to each centre."""
        return self._for_each_center(to_each_center, self.centers, x)

    def _for_each_center(self, function: Callable[[Any, Array], Array], shared: Any, x: Any) -> Any:
        """`function(shared, rows)` at a user's points; `shared` is batched as the fit is."""
        p = self.centers.shape[-1]
        x = checks.as_real("x", frames.by_name("x", x, self.columns))
        require_room_at(x.size // p * self.centers[..., 0].size)
        at = partial(at_points, function, x=x, p=p)
        for _ in self.centers.shape[2:]:
            at = jax.vmap(at)
        return at(shared)

    @precise
    def is_trimmed(self, x: Float[ArrayLike, "m *p"]) -> Bool[Array, "*replicates m"]:
        """Whether each point is beyond `radius` from every centre."""
        if self.is_batch:
            return jax.vmap(lambda fit: fit.is_trimmed(x))(self)
        # The row that set the radius must not fall outside it by rounding.
        slack = 1 + 8 * np.finfo(self.centers.dtype).eps
        radius = np.inf if self.radius is None else self.radius * slack
        x = frames.by_name("x", x, self.columns)
        return at_points(to_nearest_center, self.centers, x, self.centers.shape[1]) > radius

    def _shifted(self, by: Float[Array, " p"]) -> Self:
        """The fit to data that is moved by so much."""
        return replace(self, centers=self.centers + by[None])

    def _with(self, **changes: Any) -> Self:
        """With new values for those of the fields that it has."""
        return replace(self, **{name: changes[name] for name in changes.keys() & vars(self)})

    def _named(self, columns: frames.Names | None, group_names: frames.Names | None = None) -> Self:
        """Names are added last, so that no compiled code depends on them."""
        if not (columns or group_names):
            return self
        return self._with(
            columns=columns, group_names=group_names if self.rule.names_groups else None
        )

    def _remarks(self) -> Iterator[str]:
        """For the printed summary."""
        if self.radius is not None:
            count = "" if self.labels is None else f" {np.sum(self.labels < 0):,} of the rows,"
            yield f"Trimmed:{count} beyond a distance of {self.radius:.6g}"

    def _blocks(self) -> Iterator[str | Table]:
        # An influence function has a fit's form, but no status.
        if self.status is None or is_traced(self):
            return iter([eqx.tree_pformat(self, short_arrays=False)])
        return summary(self)


class Solver(Module):
    """A method made ready for samples of one shape."""

    @abstractmethod
    def fit_batch(self, batch: Batch, key: PRNGKeyArray, init: Any = None) -> Fit:
        """It is called from compiled code."""

    @abstractmethod
    def chunk_size(self, n: int, p: int) -> int:
        """How many samples a core should take at a time."""

    def fit_sample(
        self, x: Any, weights: Any, key: PRNGKeyArray, init: Any, groups: Any = None
    ) -> Fit:
        return _batch_of_one(self, (x, weights, groups), key, init)


@kernel
def _batch_of_one(solver: Solver, sample: tuple, key: PRNGKeyArray, init: Any) -> Fit:
    sample, init = jax.tree.map(lambda a: a[None], (sample, init))
    return jax.tree.map(lambda leaf: leaf[0], solver.fit_batch(Batch(*sample), key, init))


class Method(Module):
    """A statistical functional that `fit` can apply to a distribution or to data."""

    # Whether it learns from the rows' groups. It then has a centre for each, and no k of its own.
    supervised: ClassVar[bool] = False
    k: eqx.AbstractVar[int]

    def _objective(self, centers: Float[Array, "k p"], F: Distribution) -> Float[Array, ""]:
        raise ValueError("objective needs a method with a loss of its centres alone")

    @abstractmethod
    def _fit_distribution(self, F: Distribution, key: PRNGKeyArray | None, init: Any) -> Fit: ...

    @abstractmethod
    def _limit(self, F: Distribution, key: PRNGKeyArray | None) -> Limit: ...

    def _sample_limit(self, F: Sample, fit: Fit, key: PRNGKeyArray | None) -> Limit:
        """An estimate of the limit under the model behind a sample, whose fit that is."""
        return self._limit(F, key)

    def _counting(self, n: int, p: int) -> "Method":
        """The same method for n rows, even if they come as weights."""
        return self

    def _fit_sample(self, F: Sample, key: PRNGKeyArray | None, init: Any = None) -> Fit:
        solver = self._solver(len(F.x), F.dimension, F.weights, F.n_groups)
        groups, key = F.groups if self.supervised else None, key_or_default(key)
        return run_now(type(solver).fit_sample, solver, F.x, F.weights, key, init, groups)

    def _solver(self, n: int, p: int, weights: Any = None, n_groups: int = 1) -> Solver:
        """Raise, with the reason, if the method cannot be fitted to such data."""
        raise NotImplementedError(f"{type(self).__name__} can only be fitted to a distribution")

    def _shapes_of(self, fit: Fit) -> tuple:
        """What a start takes from an earlier fit, besides its centres."""
        return ()


def require_method(name: str, method: Any) -> None:
    if not isinstance(method, Method):
        raise ValueError(f"{name} must be a method such as GeneralizedKMeans(2), not {method!r}")


def key_or_default(key: Any) -> PRNGKeyArray:
    if key is not None:
        return checks.as_key(key)
    with eager_float64():
        return _default_key()


@cache
def _default_key() -> PRNGKeyArray:
    return jax.random.key(0)
