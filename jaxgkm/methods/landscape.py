"""The mean penalty on weighted rows, and the reweighted step that one pass over them gives.

Each row pulls its centre with the weight Ω′(r)/r, which for r² is Lloyd's step and for r
Weiszfeld's. Where Ω may be sharp at 0, the row nearest to each centre, its anchor, is treated
exactly. A centre then neither creeps towards a row nor sticks to the wrong one.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.keys import as_keys, as_values, index_of, mass, tagged, upper_cut, value_of
from jaxgkm._numerics.modules import Module
from jaxgkm._numerics.nearest import Targets
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.tiles import Tile, kernel, over_tiles
from jaxgkm.methods.rows import Rows, by_cluster, members
from jaxgkm.penalties import Penalty, Squared


class Sums(NamedTuple):
    """Over the rows that are kept. Anchors count only in the first three."""

    loss: Float[Array, ""]
    signature: Int[Array, ""]  # of the labels, to tell when they repeat
    mass: Float[Array, " k"]
    force: Float[Array, "k p"]  # Σ pull · (x − centre)
    stiffness: Float[Array, " k"]  # Σ pull
    reach: Float[Array, " k"]  # Σ pull · r, or for r², Σ r²
    held: Float[Array, " k"] | None  # the mass at each anchor


class Marks(NamedTuple):
    """The farthest row that is kept; and, with anchors, the nearest to each centre."""

    scores: Int[Array, " marks"]
    rows: Int[Array, " marks"]


class Point(NamedTuple):
    """Centres, and the step from them."""

    centers: Float[Array, "k p"]
    objective: Float[Array, ""]  # Σ weight · (Ω(r) − Ω(0)), in the landscape's units
    step: Float[Array, "k p"]
    spreads: Float[Array, " k"]
    anchors: Float[Array, "k p"]
    jumps: Bool[Array, " k"]  # whether the step ends exactly on the anchor
    signature: Int[Array, ""]
    edge: Int[Array, ""]  # the key at which trimming starts
    farthest: Float[Array, ""]  # the largest squared distance that is kept
    has_empty: Bool[Array, ""]


class Landscape(Module):
    """The objective on some rows. Centres are in the rows' units.

    Attributes:
        trimmed: The mass to trim, in the rows' weights; or None.
        blur: For rows that stand for a density, a distance within which none pulls harder.
    """

    rows: Rows
    penalty: Penalty
    trimmed: Float[Array, ""] | None = None
    blur: Any = None

    @property
    def is_lloyd(self) -> bool:
        return type(self.penalty) is Squared

    @property
    def tile_size(self) -> int:
        return self.rows.tile_size

    @property
    def is_anchored(self) -> bool:
        return self.blur is None and not self.penalty.smooth_at_zero

    @property
    def length(self) -> Any:
        """The distance that the penalty is given for one unit. A power needs no true one."""
        return 1.0 if self.penalty.homogeneous else 1 / self.rows.unit

    @property
    def horizon(self) -> Float[Array, ""]:
        """Squares are capped here, short of overflow. Losses beyond are thus too low."""
        most = np.finfo(self.rows.x.dtype).max / 4 / self.rows.shape[0]
        return most / jnp.maximum(1, 2**10 * self.length * (not self.penalty.homogeneous)) ** 2

    def losses(self, squares: Float[Array, " m"]) -> Float[Array, " m"]:
        squares = jnp.minimum(squares, self.horizon.astype(squares.dtype))
        if self.is_lloyd:
            return squares
        values = jnp.vectorize(self.penalty.value)(jnp.sqrt(squares) * self.length)
        return (values - self.at_zero).astype(squares.dtype)

    @property
    def at_zero(self) -> Array:
        return self.penalty.value(jnp.zeros((), self.rows.x.dtype))

    def _distances(self, squares: Array) -> Array:
        least = np.finfo(squares.dtype).tiny ** 0.25 if self.blur is None else self.blur
        return jnp.maximum(jnp.sqrt(jnp.minimum(squares, self.horizon)), least).astype(
            squares.dtype
        )

    def _slopes(self, r: Array) -> Array:
        return (self.penalty.slope(r * self.length) * self.length).astype(r.dtype)

    def sums(
        self, part: Rows, centers: Array, anchors: Array, keys: Array, labels: Array, weights: Any
    ) -> Sums:
        """Over one tile, where rows that do not count have the label k."""
        k = len(centers)
        squares, one = value_of(keys, k), jnp.ones(len(keys), centers.dtype)
        weight = one if weights is None else weights
        masses, losses = by_cluster(weight, labels, k), weight * self.losses(squares)
        if self.is_lloyd:
            reach = by_cluster(losses, labels, k)
            force = part.force_of_weights(centers, labels, weights, masses, reach)
            return Sums(reach.sum(), jnp.int32(0), masses, force, masses, reach, None)
        r, held = materialized(self._distances(squares)), None
        pulls = weight * self._slopes(r) / r
        if self.is_anchored:
            anchored = materialized(jnp.where(part.equal(anchors, index_of(keys, k)), weight, 0))
            pulls, held = jnp.where(anchored > 0, 0, pulls), by_cluster(anchored, labels, k)
        pulls, loss = materialized(pulls), jnp.where(labels < k, losses, 0).sum()
        stiffness, reach = by_cluster(pulls, labels, k), by_cluster(pulls * r, labels, k)
        force = part.force(centers, labels, pulls)
        return Sums(loss, jnp.int32(0), masses, force, stiffness, reach, held)

    def trimming(self, centers: Array, edge: Array) -> "Trimming | None":
        if self.trimmed is None:
            return None
        n, shared = self.rows.shape[0], (self.rows, _targets(centers))
        keys = over_tiles(keys_of_tile, shared, n, self.tile_size)[1]
        return _cut(self, keys, edge, k=len(centers))

    def examine(self, centers: Array, anchors: Array, edge: Array) -> Point:
        n, trimming = self.rows.shape[0], self.trimming(centers, edge)
        shared = self, _targets(centers), anchors, trimming
        (sums, marks), _ = over_tiles(_survey, shared, n, self.tile_size, _merge)
        edge = edge if trimming is None else trimming.edge
        return _point(self, centers, anchors, edge, sums, marks)

    def _anchored_step(self, offsets: Array, sums: Sums) -> tuple[Array, Array]:
        """Minimise the other rows' parabola plus the anchor's own Ω; and whether that is at it.

        `offsets` lead from the anchors to the centres.
        """
        assert sums.held is not None
        r = self._distances((offsets**2).sum(axis=1))
        # Near r, Ω′(s) is cone + bend · s.
        slope, curvature = self._slopes(r), self.penalty.curvature(r * self.length)
        bend = jnp.clip(curvature * self.length**2, 0, slope / r)
        cone = jnp.maximum(slope - bend * r, 0)
        draw = sums.force + sums.stiffness[:, None] * offsets
        strength = jnp.sqrt((draw**2).sum(axis=1))
        resisted = jnp.where(sums.held * cone > 0, sums.held * cone / strength, 0)
        spring, caught = jnp.where(sums.held > 0, sums.held * bend, 0), resisted >= 1
        net = sums.force - resisted[:, None] * draw - spring[:, None] * offsets
        step = ratio(net, (sums.stiffness + spring)[:, None])
        return jnp.where(caught[:, None], -offsets, step), caught


class Trimming(NamedTuple):
    keys: Int[Array, " n"]
    edge: Int[Array, ""]
    share: Float[Array, ""]  # that is kept of the rows on the edge

    def kept(self, keys: Array) -> Array:
        return jnp.where(keys == self.edge, self.share, keys < self.edge)


_targets = kernel(Targets.of)


def ratio(a: ArrayLike, b: Array) -> Array:
    return jnp.where(b > 0, a / b, 0)


def keys_of_tile(shared: tuple[Rows, Targets], tile: Tile) -> tuple[None, Array]:
    part = shared[0].part(tile)
    keys = part.keys(shared[1])
    return None, materialized(jnp.where(shared[0].counted(tile), keys, 0))


@kernel
def _cut(landscape: Landscape, keys: Array, guess: Array, *, k: int) -> Trimming:
    assert landscape.trimmed is not None
    weights = landscape.rows.weights
    edge, spare = upper_cut(keys, weights, landscape.trimmed, guess)
    share = 1 - ratio(spare, mass(keys == edge, weights))
    # If rows that lie on their centres are enough, all of them count, so that no cluster is lost.
    free = value_of(edge, k) == 0
    edge, share = jnp.where(free, k, edge), jnp.where(free, 1, share)
    return Trimming(keys, edge, share.astype(landscape.rows.x.dtype))


def _survey(shared: tuple, tile: Tile) -> tuple[tuple[Sums, Marks], None]:
    landscape, targets, anchors, trimming = shared
    part, k = landscape.rows.part(tile), len(anchors)
    weights, counts = part.weights, tile.fresh & landscape.rows.counted(tile)
    if trimming is None:
        keys = materialized(part.keys(targets))
    else:
        keys = tile.of(trimming.keys)
        weights = materialized(trimming.kept(keys) * (1 if weights is None else weights))
        counts &= weights > 0
    labels = jnp.where(counts, index_of(keys, k), k)
    labels = labels if counts is True else materialized(labels)

    sums = landscape.sums(part, targets.centers, anchors, keys, labels, weights)
    # A checksum that stands for the labels. The multiplier is Knuth's, for hashing.
    salt = tile.rows * (tile.rows * np.int32(-1640531535) + 40503)
    signature = ((labels.astype(np.int32) - k) * (salt | 1)).sum(dtype=np.int32)
    wide = jax.tree.map(lambda a: a.astype(working_dtype()), sums)

    place = jnp.arange(tile.size, dtype=keys.dtype)
    squares = jnp.where(labels < k, value_of(keys, k), 0)
    if trimming is not None:
        # A trimmed row will do, if every other is on a centre.
        squares = jnp.where(keys > trimming.edge, np.finfo(squares.dtype).tiny, squares)
    scores = tagged(squares, place, tile.size).max(keepdims=True)
    if landscape.is_anchored:
        closeness = tagged(as_values(np.iinfo(keys.dtype).max - keys), place, tile.size)
        scores = jnp.append(scores, jnp.where(members(labels, k), closeness[None], 0).max(axis=1))
    rows = tile.start + index_of(scores, tile.size).astype(np.int32)
    marks = Marks(as_keys(value_of(scores, tile.size)), rows)
    return (wide._replace(signature=signature), marks), None


def _merge(a: tuple[Sums, Marks], b: tuple[Sums, Marks]) -> tuple[Sums, Marks]:
    marks = jax.tree.map(partial(jnp.where, b[1].scores > a[1].scores), b[1], a[1])
    return jax.tree.map(jnp.add, a[0], b[0]), marks


@kernel
def _point(
    landscape: Landscape, centers: Array, anchors: Array, edge: Array, sums: Sums, marks: Marks
) -> Point:
    marked, k = landscape.rows.at(marks.rows), len(centers)
    step, jumps = ratio(sums.force, sums.stiffness[:, None]), jnp.zeros(k, bool)
    if landscape.is_anchored:
        step, jumps = landscape._anchored_step(centers - anchors, sums)
        anchors = jnp.where(jumps[:, None], anchors, marked[1:])
    spreads = ratio(sums.reach, sums.stiffness)
    spreads = jnp.sqrt(spreads) if landscape.is_lloyd else spreads

    # An empty cluster takes the farthest row, which cannot raise the objective.
    empty, farthest = sums.mass == 0, as_values(marks.scores[0])
    order = jnp.arange(k, dtype=np.int32)
    moved = (order == jnp.where(empty, order, k).min()) & (marks.scores[0] > 0)
    anchors = jnp.where(moved[:, None], marked[:1], anchors)
    step = jnp.where(moved[:, None], anchors - centers, step.astype(centers.dtype))
    spreads = spreads.astype(centers.dtype)
    # A slope that is not a number must fail the run, not end it as if it had converged.
    objective = jnp.where(jnp.isnan(step + sums.stiffness[:, None]).any(), np.nan, sums.loss)
    return Point(
        centers,
        objective,
        step,
        spreads,
        anchors,
        jumps | moved,
        sums.signature,
        edge,
        farthest,
        empty.any(),
    )
