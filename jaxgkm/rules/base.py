"""What every rule provides."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import fields
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgkm._numerics import checks
from jaxgkm._numerics.batching import map_points
from jaxgkm._numerics.precision import precise
from jaxgkm._numerics.printing import Printable
from jaxgkm.distributions import Cells
from jaxgkm.distributions.measure import Measure

# Up to this many, each comparison is written out.
_FEW_CUTOFFS = 32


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

    def _predicted(self, x: Float[Array, "m p"]) -> Int[Array, " m"]:
        if self.dimension > 1:
            return self._labels(x)
        cutoffs, labels = self._intervals()
        return labels[interval_index(cutoffs, x[:, 0])]

    @precise
    def predict(self, x: Float[ArrayLike, "m *p"]) -> Int[Array, " m"]:
        """The label of one point, or of each of m points; −1 for a traced NaN."""
        return at_points(_predict, self, x, self.dimension)


def interval_index(cutoffs: Float[Array, "c *batch"], x: Array) -> Int[Array, "..."]:
    """Which interval holds x."""
    if cutoffs.ndim == 1 and len(cutoffs) > _FEW_CUTOFFS:
        return jnp.searchsorted(cutoffs, x).astype(np.int32)
    return sum(((x > cutoff).astype(np.int32) for cutoff in cutoffs), jnp.zeros(x.shape, np.int32))


def require_room_at(count: int) -> None:
    """For so many numbers at a user's points, before anything reads those."""
    checks.require_memory("the result", 8 * count, "pass fewer points at a time")


def at_points(function: Callable[[Any, Array], Array], shared: Any, x: Any, p: int) -> Any:
    """`function(shared, rows)` at a user's point or points, a chunk at a time on every core."""
    require_room_at(math.prod(getattr(x, "shape", ())) // p)
    x = checks.as_locations("x", x, p)
    result = map_points(function, shared, x.reshape(-1, p))
    return result if x.ndim > (p > 1) else result[0]


def has_nan(rule: Rule) -> Array:
    return jnp.stack([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(rule)]).any()


def _predict(rule: Rule, x: Float[Array, "m p"]) -> Int[Array, " m"]:
    return jnp.where(has_nan(rule) | jnp.isnan(x).any(axis=1), -1, rule._predicted(x))
