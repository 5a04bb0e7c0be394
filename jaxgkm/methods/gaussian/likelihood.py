"""The trimmed likelihood of k normal densities, and the moments that one pass over the rows gives.

A row's cost is −2 log w_j φ_j(x) for its best cluster j, or −2 log of the sum for a mixture.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.keys import as_keys, as_values, index_of, mass, tagged, upper_cut
from jaxgkm._numerics.matrices import SMALL, Factors, inner, whitened_squares
from jaxgkm._numerics.modules import Module
from jaxgkm._numerics.nearest import UNROLLED
from jaxgkm._numerics.sorting import entry, take_rows, with_entry
from jaxgkm._numerics.spans import into_span, over_span
from jaxgkm.methods.gaussian.restriction import Restriction
from jaxgkm.methods.gaussian.sheets import Sheets


class Moments(NamedTuple):
    """Each cluster's scatter, bordered by its mean and its share, so that one array holds all."""

    table: Float[Array, "k p+1 p+1"]

    @staticmethod
    def of(shares: Array, means: Array, scatters: Array) -> "Moments":
        border = jnp.concatenate([means, shares[:, None]], axis=1)
        top = jnp.concatenate([scatters, means[..., None]], axis=2)
        return Moments(jnp.concatenate([top, border[:, None]], axis=1))

    @property
    def shares(self) -> Float[Array, " k"]:
        return jnp.maximum(self.table[:, -1, -1], 0)

    @property
    def means(self) -> Float[Array, "k p"]:
        return self.table[:, -1, :-1]

    @property
    def scatters(self) -> Float[Array, "k p p"]:
        return self.table[:, :-1, :-1]


class Normals(NamedTuple):
    """The likeliest densities for some moments."""

    moments: Moments
    weights: Float[Array, " k"]
    factors: Factors
    free: Float[Array, "k p"]  # the variances without the restriction
    offsets: Float[Array, " k"]  # the cost at each centre, less p log 2π

    @property
    def covariances(self) -> Float[Array, "k p p"]:
        return inner(self.factors.root, self.factors.root)


class Model(Module):
    """Arrays have `room` for clusters, of which k are used, so that one program serves every k."""

    k: Any
    restriction: Restriction
    room: int = eqx.field(static=True)
    mixture: bool = eqx.field(static=True, default=False)
    equal_weights: bool = eqx.field(static=True, default=False)

    @property
    def used(self) -> Array:
        return jnp.arange(self.room, dtype=np.int32) < self.k

    def normals(self, moments: Moments, guess: tuple) -> Normals:
        shares = materialized(jnp.where(self.used, moments.shares, 0))
        factors, free = self.restriction.factors(moments.scatters, shares, guess)
        weights = self.used.astype(shares.dtype) if self.equal_weights else shares
        weights = weights / weights.sum()
        offsets = jnp.log(factors.variances).sum(axis=1) - 2 * jnp.log(weights)
        return materialized(Normals(moments, weights, factors, free, offsets))


class Scratch(NamedTuple):
    """What a pass knows of each row."""

    keys: Int[Array, "tiles size"]  # its cost, tagged with its cluster
    roots: Float[Array, "tiles k size"] | None  # for a mixture, of its posteriors
    edge: Int[Array, ""]  # the key at which trimming starts


def _folded(merge: Any, rows: Float[Array, "k size"]) -> Float[Array, " size"]:
    return merge.reduce(rows) if len(rows) > UNROLLED else reduce(merge, lax.unstack(rows))


class Likelihood(NamedTuple):
    """On the tiles from `span[0]` up to `span[1]`, less the mass `trimmed`."""

    model: Model
    sheets: Sheets
    span: tuple[Any, Any]
    trimmed: Float[Array, ""]
    rows: Float[ArrayLike, ""]  # about how many have weight

    def scratch(self, edge: Int[Array, ""]) -> Scratch:
        (tiles, size), dtype = self.sheets.weights.shape, self.sheets.x.dtype
        roots = jnp.zeros((tiles, self.model.room, size), dtype) if self.model.mixture else None
        return Scratch(jnp.zeros((tiles, size), edge.dtype), roots, edge)

    def examine(self, normals: Normals, scratch: Scratch) -> tuple[Array, Moments, Scratch]:
        """The mean cost of the rows that are kept, less p log 2π; and their moments."""
        # Keys need costs that are not negative.
        least = normals.offsets.min() - (2 * np.log(self.model.room) if self.model.mixture else 0)
        offsets = materialized(normals.offsets - least)
        assign = partial(self._assign, normals, offsets)
        keys, roots = into_span(assign, self.sheets[:2], self.span, scratch[:2])
        guess = jnp.where(self.trimmed > 0, scratch.edge, np.iinfo(keys.dtype).max)
        edge, spare = upper_cut(keys, self.sheets.weights, self.trimmed, guess, self.span)
        span = self.span[0], jnp.where(spare > 0, self.span[1], 0)
        tied = over_span(
            lambda keys, w: mass(keys == edge, w), (keys, self.sheets.weights), span, jnp.add, 0.0
        )
        # Rows that tie at the edge each keep the same share.
        share = materialized(jnp.where(spare > 0, 1 - spare / tied, 1))
        scratch = Scratch(keys, roots, edge)
        cost, sums = self._sums(normals.moments.means, scratch, share)
        masses = sums[:, -1, -1]
        means = materialized(sums / jnp.where(masses > 0, masses, 1)[:, None, None])
        shifts = means[:, -1, :-1]
        scatters = means[:, :-1, :-1] - shifts[:, None] * shifts[..., None]
        moments = Moments.of(masses / masses.sum(), normals.moments.means + shifts, scatters)
        return cost / masses.sum() + least, materialized(moments), scratch

    def _assign(
        self, normals: Normals, offsets: Array, x: Array, weights: Array
    ) -> tuple[Array, Array | None]:
        x, room, roots = materialized(x), self.model.room, None
        lower = type(self.model.restriction) is Restriction

        def cost(j: Any) -> Array:
            own = materialized(
                (entry(normals.moments.means, j), entry(normals.factors.whitening, j))
            )
            return whitened_squares(x[:-1], own[0], own[1], lower) + entry(offsets, j)

        if not self.model.mixture:
            integer = np.iinfo(f"i{x.dtype.itemsize}")
            last = jnp.full(x.shape[1], integer.max, integer.dtype)
            best = self._each_cluster(
                lambda j, best: jnp.minimum(best, tagged(cost(j), j, room)), last
            )
        else:
            costs = jnp.full((room, x.shape[1]), np.inf, x.dtype)
            costs = self._each_cluster(lambda j, costs: with_entry(costs, cost(j), j), costs)
            lowest = materialized(_folded(jnp.minimum, costs))
            odds = materialized(jnp.exp((lowest[None] - costs) / 4))
            whole = materialized(_folded(jnp.add, odds**2))
            best = as_keys(jnp.maximum(lowest - 2 * jnp.log(whole), 0))
            roots = odds * materialized(1 / jnp.sqrt(whole))[None]
        return jnp.where(weights > 0, best, 0), roots

    def _each_cluster(self, update: Any, start: Any) -> Any:
        if self.model.room == 1:
            return update(np.int32(0), start)
        return lax.fori_loop(np.int32(0), self.model.k, update, start)

    def _sums(self, centers: Array, scratch: Scratch, share: Array) -> tuple[Array, Array]:
        """Of the costs; and for each cluster, of z z′ with z = (x − centre, 1)."""
        (room, p), dtype = centers.shape, centers.dtype
        centers = materialized(jnp.pad(centers, [(0, 0), (0, 1)]))
        first, second = (index.astype(np.int32) for index in np.tril_indices(p + 1))

        zeros = jnp.zeros((), dtype), jnp.zeros((room, len(first)), dtype)

        def of_tile(x: Array, weights: Array, keys: Array, shared: Any) -> tuple[Array, Array]:
            kept = jnp.where(keys < scratch.edge, 1, jnp.where(keys == scratch.edge, share, 0))
            kept = materialized(kept * weights)
            roots = materialized(jnp.sqrt(kept))

            def add_cluster(j: Array, table: Array) -> Array:
                if shared is None:
                    own = jnp.where(index_of(keys, room) == j, roots, 0)
                else:
                    own = roots * entry(shared, j)
                own, center = materialized((own, entry(centers, j)))
                z = materialized(own[None] * (x - center[:, None]))
                if p > SMALL:
                    products = inner(z, z)[first, second]
                else:
                    products = (take_rows(z, first) * take_rows(z, second)).sum(axis=1)
                return with_entry(table, materialized(products), j)

            cost = (kept * as_values(jnp.minimum(keys, scratch.edge))).sum()
            return cost, self._each_cluster(add_cluster, zeros[1])

        arrays = *self.sheets[:2], *scratch[:2]
        cost, table = over_span(of_tile, arrays, self.span, jnp.add, zeros)
        places = np.zeros((p + 1, p + 1), np.int32)
        places[first, second] = places[second, first] = np.arange(len(first))
        return cost, materialized(take_rows(table.T, places).transpose(2, 0, 1))
