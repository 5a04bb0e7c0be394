"""Starts for Newton's method: the minima that the search finds on a cloud that stands for a law."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxgkm._numerics.fusion import in_one_kernel
from jaxgkm._numerics.keys import as_keys, value_of
from jaxgkm._numerics.nearest import Targets
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.sorting import ascending
from jaxgkm._numerics.tiles import Tile
from jaxgkm.distributions.cloud import cloud
from jaxgkm.distributions.elliptical import dot
from jaxgkm.methods.criterion import Criterion
from jaxgkm.methods.landscape import Landscape, Sums
from jaxgkm.methods.multistart import Effort, multistart
from jaxgkm.methods.rows import Rows
from jaxgkm.methods.seeding import SAME, CenterSearch, Draws
from jaxgkm.penalties import Absolute

_SEEDS_PER_CENTER = 16
_SHORT, _MOST_STEPS = 6, 40
# Minima are refined if within this share of the losses' mean deviation of the best.
_MARGIN = 0.15


class _Cloud(Landscape):
    """A criterion on such points. A user's method moves by its own score, and is seeded as r is."""

    criterion: Criterion = eqx.field(static=True, kw_only=True)

    @staticmethod
    def of(criterion: Criterion) -> "_Cloud":
        method, measure = criterion.method, criterion.clean
        # More centres have more minima, whose objectives are closer.
        x, weights = cloud(measure, detail=min(math.ceil(method.k**2 / 9), 8))
        rows = Rows.of(x, weights, method.k)
        trimmed = rows.total * method.alpha if method.trims else None
        # Nearer than this, a row would hold a centre that a density does not.
        blur = rows.unit * (measure.scale / 20 if measure.stacks else 0.0)
        penalty = Absolute() if criterion.penalty is None else criterion.penalty
        return _Cloud(rows, penalty, trimmed, blur, criterion=criterion)

    def _kept(self, centers: Array) -> tuple[Float[Array, " n"], Float[Array, " n"], Array]:
        """Each row's square and its share of the kept mass; and the square at the edge."""
        rows, k = self.rows, len(centers)
        trimming = self.trimming(centers, as_keys(jnp.ones(())))
        keys = rows.part(Tile(0, rows.shape[0])).keys(Targets.of(centers))
        weights = rows.masses if trimming is None else rows.masses * trimming.kept(trimming.keys)
        edge = keys[0] if trimming is None else trimming.edge
        return value_of(keys, k), weights / weights.sum(), value_of(edge, k)

    def _packed(self, centers: Array, squares: Array, weights: Array, edge: Array) -> Array:
        distances = jnp.where(weights > 0, jnp.maximum(jnp.sqrt(squares), self.blur), 0.0)
        unit, scale = self.rows.unit, dot(weights, distances) / weights.sum()
        theta = self.criterion.method.initial(centers / unit, scale / unit)
        return self.criterion.pack(theta, jnp.maximum(jnp.sqrt(edge), self.blur) / unit)

    def parameters(self, centers: Float[Array, "k p"]) -> Float[Array, " z"]:
        return self._packed(centers, *self._kept(centers))

    def _terms(self, rows: Rows, z: Array, weights: Array) -> Array:
        x = rows.at(jnp.arange(rows.shape[0], dtype=np.int32)) / self.rows.unit
        terms = self.criterion.terms(z, x)
        return jnp.where((weights[:, None] > 0) & ~jnp.isnan(terms), terms, 0.0)

    def deviation(self, centers: Float[Array, "k p"]) -> Float[Array, ""]:
        """Of the losses, in the units of the objective."""
        squares, weights, edge = self._kept(centers)
        losses = self.losses(squares)
        if self.criterion.penalty is None:
            losses = self._terms(self.rows, self._packed(centers, squares, weights, edge), weights)[
                :, 1
            ]
        return dot(weights, jnp.abs(losses - dot(weights, losses))) * self.rows.total

    def sums(
        self, part: Rows, centers: Array, anchors: Array, keys: Array, labels: Array, weights: Any
    ) -> Sums:
        sums = super().sums(part, centers, anchors, keys, labels, weights)
        if self.criterion.penalty is not None:
            return sums
        weights, squares = (
            jnp.where(labels < len(centers), weights, 0.0),
            value_of(keys, len(centers)),
        )
        terms = self._terms(part, self._packed(centers, squares, weights, squares[0]), weights)
        scores = terms[:, 2 : 2 + centers.size].reshape(-1, *centers.shape)
        strengths = weights[None] * jnp.linalg.norm(scores, axis=2).T
        distances = jnp.maximum(jnp.sqrt(jax.vmap(part.squares)(centers)), self.blur)
        return sums._replace(
            loss=dot(weights, terms[:, 1]),
            force=(weights[:, None, None] * scores).sum(axis=0),
            stiffness=(strengths / distances).sum(axis=1),
            reach=strengths.sum(axis=1),
        )

    @property
    def tile_size(self) -> int:
        # A user's start depends on the mean distance of all the rows, so they make one tile.
        return self.rows.shape[0] if self.criterion.penalty is None else self.rows.tile_size


def start_at(criterion: Criterion, centers: Float[Array, "k p"]) -> Float[Array, " z"]:
    """Those centres, with a start for the other parameters and the radius."""
    landscape = _Cloud.of(criterion)
    return landscape.parameters(centers * landscape.rows.unit)


def _tidied(criterion: Criterion, z: Array, spreads: Array) -> Array:
    """Put centres back on the span of a spherical model's means, if only the cloud took them off.

    Integrals there are exact in any dimension. Newton's method leaves again unless it is a minimum.
    """
    measure, centers = criterion.clean, criterion.centers(z)
    spherical = (
        all(laws.root.ndim == 1 for _, laws in measure.stacks) if centers.shape[1] > 3 else False
    )
    if not spherical or criterion.penalty is None or len(measure.masses) > centers.shape[1]:
        return z
    points = jnp.concatenate(
        [measure.each(lambda law: law.loc), measure.atoms.reshape(-1, centers.shape[1])]
    )
    _, extents, frame = jnp.linalg.svd(points - points[:1], full_matrices=False)
    frame = jnp.where((extents > machine_epsilon() ** 0.6 * extents[0])[:, None], frame, 0.0)
    inside = points[:1] + dot(dot(centers - points[:1], frame.T), frame)
    close = (jnp.linalg.norm(centers - inside, axis=1) <= SAME * spreads).all()
    return criterion.with_centers(z, jnp.where(close, inside, centers))


def rough_minima(
    criterion: Criterion, key: PRNGKeyArray
) -> tuple[Float[Array, "starts z"], Int[Array, ""]]:
    """The distinct minima that might be the best, best first; and how many there are."""
    method, landscape = criterion.method, _Cloud.of(criterion)
    seeds = max(2 * method._refined, _SEEDS_PER_CENTER * method.k)
    effort = Effort(seeds, _SHORT, method._refined, _MOST_STEPS)
    draws = Draws.of(key, effort, landscape.rows.shape[0], method.k)
    search = CenterSearch(landscape, method.k, draws, _MOST_STEPS, accelerated=method.has_loss)
    pool = in_one_kernel(lambda: multistart(search, effort))
    found, objectives = pool.at(ascending(pool.minima.objective))
    bound = objectives[0] + _MARGIN * landscape.deviation(found.centers[0])
    # Parameters other than centres have not moved yet, so their objectives say little.
    bound = bound if criterion.free == np.prod(criterion.shape) else np.finfo(bound.dtype).max
    count = jnp.maximum((objectives <= bound).sum(), 1)

    def finish(i: Array, starts: Array) -> Array:
        order = jnp.argsort(found.centers[i, :, 0])
        z = landscape.parameters(found.centers[i, order])
        return starts.at[i].set(
            _tidied(criterion, z, found.spreads[i, order] / landscape.rows.unit)
        )

    blank = jnp.zeros((effort.kept, criterion.free + method.trims))
    return jax.lax.fori_loop(0, count, finish, blank), count
