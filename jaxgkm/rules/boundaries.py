"""Rules that are given by their boundaries: cut-offs on the line, or one plane."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgkm._numerics import checks
from jaxgkm._numerics.checks import Parameter
from jaxgkm._numerics.precision import (
    is_traced,
)
from jaxgkm.distributions import Cells
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.measure import Measure
from jaxgkm.rules.base import Rule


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
