"""Reweighted steps, which take centres to a local minimum of the mean penalty on weighted rows.

Each row pulls its centre with the weight Ω′(r)/r, which for r² is Lloyd's step and for r
Weiszfeld's. A step is stretched or shortened by the secant rule, and taken back if the objective
rises. Where Ω may be sharp at 0, the row nearest to each centre, its anchor, is treated exactly. A
centre then neither creeps towards a row nor sticks to the wrong one.
"""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.keys import as_keys, as_values, index_of, mass, tagged, upper_cut, value_of
from jaxgkm._numerics.nearest import Targets
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.tiles import Tile, kernel, over_tiles, repeat_while
from jaxgkm.methods.rows import Rows, by_cluster, members
from jaxgkm.penalties import Penalty, Squared

_LONGEST_RATE = 16.0
# A run is given up if this many steps like its last would not take it below the bar.
_HOPE = 20.0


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
    starved: Bool[Array, ""]  # whether a cluster is empty, with no row left to give it


class Run(NamedTuple):
    point: Point
    trial: Float[Array, "k p"]
    rate: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    going: Bool[Array, ""]


class Limits(NamedTuple):
    """When a run stops."""

    steps: Int[ArrayLike, ""]
    tol: Float[ArrayLike, ""]
    bar: Float[ArrayLike, ""] = np.inf


class Landscape(eqx.Module):
    """The objective on some rows. Centres are in the rows' units.

    Attributes:
        trimmed: The mass to trim, in the rows' weights; or None.
        blur: For rows that stand for a density, a distance within which none pulls harder.
    """

    rows: Rows
    penalty: Penalty
    trimmed: Float[Array, ""] | None = None
    blur: Float[Array, ""] | None = None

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
        return (values - self._at_zero).astype(squares.dtype)

    @property
    def _at_zero(self) -> Array:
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
        return _cut(self, over_tiles(keys_of_tile, shared, n, self.tile_size)[1], edge)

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
        resisted = jnp.where(sums.held > 0, sums.held * cone / strength, 0)
        stiffness = sums.stiffness + jnp.where(sums.held > 0, sums.held * bend, 0)
        net = (
            sums.force - resisted[:, None] * draw - (stiffness - sums.stiffness)[:, None] * offsets
        )
        caught = (sums.held > 0) & ~(resisted < 1) & (cone > 0)
        return jnp.where(caught[:, None], -offsets, _ratio(net, stiffness[:, None])), caught

    def start(self, centers: Array, edge: Array | None = None) -> Run:
        """A run that has yet to examine its centres. `edge` is a guess at the trimming's."""
        return _start(centers, edge)

    def descend(self, run: Run, limits: Limits, accelerated: ArrayLike = True) -> Run:
        def advance(run: Run) -> Run:
            found = self.examine(run.trial, run.point.anchors, run.point.edge)
            return _judged(self, run, found, limits, accelerated)

        return repeat_while(lambda run: run.going, advance, run)


class Trimming(NamedTuple):
    keys: Int[Array, " n"]
    edge: Int[Array, ""]
    share: Float[Array, ""]  # that is kept of the rows on the edge

    def kept(self, keys: Array) -> Array:
        return jnp.where(keys == self.edge, self.share, keys < self.edge)


_targets = kernel(Targets.of)


def _ratio(a: Array, b: Array) -> Array:
    return jnp.where(b > 0, a / b, 0)


def keys_of_tile(shared: tuple[Rows, Targets], tile: Tile) -> tuple[None, Array]:
    part = shared[0].part(tile)
    keys = part.keys(shared[1])
    return None, materialized(jnp.where(shared[0].counted(tile), keys, 0))


@kernel
def _cut(landscape: Landscape, keys: Array, guess: Array) -> Trimming:
    assert landscape.trimmed is not None
    weights = landscape.rows.weights
    edge, spare = upper_cut(keys, weights, landscape.trimmed, guess)
    share = 1 - _ratio(spare, mass(keys == edge, weights))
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
    salt = tile.rows * (tile.rows * np.int32(-1640531535) + 40503)
    signature = ((labels.astype(np.int32) - k) * (salt | 1)).sum(dtype=np.int32)
    wide = jax.tree.map(lambda a: a.astype(working_dtype()), sums)

    place = jnp.arange(tile.size, dtype=keys.dtype)
    ranks = tagged(as_values(keys), place, tile.size)
    scores = jnp.where(labels < k, ranks, 0).max(keepdims=True)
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
    step, jumps = _ratio(sums.force, sums.stiffness[:, None]), jnp.zeros(k, bool)
    if landscape.is_anchored:
        step, jumps = landscape._anchored_step(centers - anchors, sums)
        anchors = jnp.where(jumps[:, None], anchors, marked[1:])
    spreads = _ratio(sums.reach, sums.stiffness)
    spreads = jnp.sqrt(spreads) if landscape.is_lloyd else spreads

    # An empty cluster takes the farthest row, which cannot raise the objective.
    empty, has_spare_row = sums.mass == 0, marks.scores[0] > 0
    order = jnp.arange(k, dtype=np.int32)
    moved = (order == jnp.where(empty, order, k).min()) & has_spare_row
    anchors = jnp.where(moved[:, None], marked[:1], anchors)
    step = jnp.where(moved[:, None], anchors - centers, step.astype(centers.dtype))
    starved = empty.any() & ~has_spare_row
    spreads = spreads.astype(centers.dtype)
    return Point(
        centers, sums.loss, step, spreads, anchors, jumps | moved, sums.signature, edge, starved
    )


@kernel
def _start(centers: Array, edge: Array | None) -> Run:
    zeros, one, no = jnp.zeros_like(centers), jnp.ones((), centers.dtype), jnp.array(False)
    edge = as_keys(one) if edge is None else edge
    worst, still = jnp.asarray(np.inf, working_dtype()), jnp.zeros(len(centers), bool)
    point = Point(centers, worst, zeros, zeros[:, 0], centers, still, jnp.int32(0), edge, no)
    return Run(point, centers, one, jnp.int32(-1), no, ~no)


@kernel
def _judged(landscape: Landscape, run: Run, found: Point, limits: Limits, accelerated: Any) -> Run:
    """Accept the trial or not, and choose the next."""
    old, steps, eps = run.point, run.steps + 1, np.finfo(found.centers.dtype).eps
    gain = old.objective - found.objective
    offset = jnp.abs(landscape._at_zero) * landscape.rows.shape[0]
    # Lloyd's own step needs no test, which rounding could fail.
    accepted = (gain >= -4 * eps * (jnp.abs(old.objective) + offset)) | (steps == 0)
    accepted |= landscape.is_lloyd & (run.rate == 1) & (found.objective < np.inf)
    point = jax.tree.map(partial(jnp.where, accepted), found, old)
    repeated = (found.signature == old.signature) & (steps > 0)

    # The rate at which the steps, changing as they just did, would vanish (Barzilai and Borwein).
    scales = jnp.where(old.jumps | found.jumps, 0, _ratio(1, found.spreads))[:, None]
    before, change = old.step * scales, (old.step - found.step) * scales
    secant = (before * change).sum() / (change**2).sum()
    rate = jnp.minimum(run.rate * jnp.where(secant > 0, jnp.clip(secant, 0.1, 3), 2), _LONGEST_RATE)
    plain = (steps == 0) | (landscape.is_lloyd & repeated) | ~jnp.asarray(accelerated)
    rate = jnp.where(plain, 1, jnp.maximum(rate, 1) if landscape.is_lloyd else rate)
    rate = jnp.where(accepted, rate, jnp.where(run.rate > 1.5, 1, run.rate / 3))

    size = jnp.abs(point.step) * jnp.where(accepted, 1, rate) - eps * jnp.abs(point.centers)
    size = size.max(axis=1)
    within = ~(size > limits.tol * point.spreads).any() & repeated
    converged = within | ~(size > 4 * eps * point.spreads).any()
    converged &= ~(accepted & (point.jumps[:, None] & (point.anchors != point.centers)).any())
    hopeless = accepted & (steps > 1) & (point.objective - limits.bar > _HOPE * gain)
    going = ~converged & ~hopeless & (steps < limits.steps) & ~jnp.isnan(point.objective)
    lands = (point.jumps & accepted)[:, None]
    trial = jnp.where(lands, point.anchors, point.centers + rate * point.step)
    return Run(point, trial, rate, steps, converged, going)
