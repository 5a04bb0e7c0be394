"""The rule of the nearest centre."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxgkm._numerics import checks
from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.nearest import Targets, unit_for
from jaxgkm._numerics.precision import (
    working_dtype,
)
from jaxgkm._numerics.sorting import ascending, take_rows
from jaxgkm._numerics.tiles import Tile, over_tiles, tile_rows
from jaxgkm.distributions import Cells
from jaxgkm.distributions.measure import Measure
from jaxgkm.rules.base import Rule, interval_index

# Up to this many numbers in the centres, each comparison is written out.
_FEW_COORDINATES = 32


def midpoints(centers: Float[Array, "k *batch"]) -> Float[Array, "k-1 *batch"]:
    """The cut-offs between sorted centres."""
    left, right = centers[:-1], centers[1:]
    middle = left / 2 + right / 2
    # A point midway between two centres goes left, even after rounding in a change of units.
    slack = 3 * 2.0**-52 * jnp.maximum(jnp.abs(left), jnp.abs(right))
    # Between nearly equal centres that would take the right one along.
    nudge = jnp.where(middle + slack < right, slack, left - middle)
    return middle + jax.lax.stop_gradient(nudge)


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
