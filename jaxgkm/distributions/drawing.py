"""Turning random bits into draws from a measure."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.normal import LEAST_TAIL
from jaxgkm._numerics.precision import machine_epsilon, working_dtype
from jaxgkm.distributions.elliptical import Elliptical
from jaxgkm.distributions.line import Family
from jaxgkm.distributions.measure import Measure

# Up to this many entries, a chain of selections is faster than a gather.
_FEW = 12


def uniform(
    words: UInt32[Array, "*batch"], fraction: Array | float = 0.5
) -> Float[Array, "*batch"]:
    """Uniform numbers in (0, 1) from 32 random bits each, plus any finer `fraction`."""
    return (words.astype(working_dtype()) + fraction) / 2.0**32


def _lookup(edges: Array, u: Array) -> Callable[[Array], Array]:
    """Return table ↦ its entry for the interval [edges[i], edges[i + 1]) that holds each u."""
    if edges.size > _FEW:
        index = jnp.searchsorted(edges[1:-1], u, side="right")
        return lambda table: table[index]

    def select(table: Array) -> Array:
        result = jnp.broadcast_to(table[0], u.shape)
        for i in range(1, len(table)):
            result = jnp.where(u >= edges[i], table[i], result)
        return result

    return select


def _blocks(strata: Sequence[Measure]) -> list[tuple[int, Array, Any]]:
    """Each stack of one family, or set of atoms, with its stratum and its weights."""
    return [
        (index, jax.lax.stop_gradient(weights), law)
        for index, stratum in enumerate(strata)
        for weights, law in (*stratum.stacks, (stratum.masses, stratum.atoms))
        if weights.size
    ]


def _edges(blocks: list) -> Float[Array, " components+1"]:
    """The components share out (0, 1) in order."""
    widths = jnp.concatenate([weights for _, weights, _ in blocks])
    edges = jnp.cumulative_sum(widths, include_initial=True)
    return edges / edges[-1]


def _closed(edges: Array) -> Array:
    """u may round up to 1, and must not then pick a last component of weight 0."""
    return jnp.where(edges < 1, edges, 2)


def _in_turn(
    blocks: list, component: Array, x: Array, draws: Callable[[Any], Array | None]
) -> Array:
    """Fill in the rows of x that belong to each component, for which `draws` makes all rows."""
    first = 0
    for _, weights, stack in blocks:
        for i in range(len(weights)) if not isinstance(stack, jax.Array) else ():
            own = draws(jax.tree.map(itemgetter(i), stack))
            x = x if own is None else jnp.where(component == first + i, own, x)
        first += len(weights)
    return x


def draw_in_space(
    strata: Sequence[Measure],
    labels: Int[Array, " strata"],
    u: Float[Array, " n"],
    key: PRNGKeyArray,
) -> tuple[Float[Array, "n p"], Int[Array, " n"]]:
    """As `draw`, in two dimensions or more, where u only picks the component."""
    blocks, (direction, length) = _blocks(strata), jax.random.split(key)
    centers = jnp.concatenate([getattr(law, "loc", law) for _, _, law in blocks])
    component = _lookup(_closed(_edges(blocks)), u)(jnp.arange(len(centers)))
    shape = len(u), centers.shape[1]
    normals = jax.random.normal(direction, shape)

    def spread(law: Elliptical) -> Array:
        return law.colored(law.radial.lengthened(normals, length))

    x = centers[component] + _in_turn(blocks, component[:, None], jnp.zeros(shape), spread)
    stratum = np.repeat([i for i, _, _ in blocks], [len(w) for _, w, _ in blocks])
    return x, labels[stratum][component]


def draw(
    strata: Sequence[Measure],
    labels: Int[Array, " strata"],
    u: Float[Array, "*batch"],
    v: Float[Array, "*batch"],
    standard: DTypeLike,
) -> tuple[Float[Array, "*batch"], Int[Array, "*batch"]]:
    """Draws from the sum of the `strata`, and their strata's labels, from uniform u and v.

    The interval that holds u picks a component, and the place of u within it gives the draw, so
    one random number does both; only Student's t needs v.
    Standardised draws are made in the type `standard`.
    """
    blocks = _blocks(strata)
    edges = _edges(blocks)
    middles, stretch = (edges[1:] + edges[:-1]) / 2, 2 / jnp.diff(edges)
    edges, middles, stretch = materialized((_closed(edges), middles, stretch))
    entry = _lookup(edges, u)
    signed = (u - entry(middles)) * entry(stretch)
    # Taken as a tail probability, the place keeps its digits where they matter.
    least = LEAST_TAIL if standard == np.float32 else machine_epsilon()
    tail = jnp.maximum((1 - jnp.abs(signed)).astype(standard), least)
    tail = materialized(jnp.where(signed < 0, -tail, tail))

    def table(kind: type, *columns: Array) -> Array:
        # Other kinds' entries are never used, but must be valid parameters.
        own = iter(columns)
        filler = columns[0][0]
        parts = [
            next(own) if type(law) is kind else jnp.full(w.shape, filler) for _, w, law in blocks
        ]
        return entry(jnp.concatenate(parts))

    def per_component(values: list) -> np.ndarray:
        return np.repeat(values, [weights.size for _, weights, _ in blocks])

    x = jnp.zeros(u.shape)
    kinds = dict.fromkeys(type(law) for _, _, law in blocks)
    for i, kind in enumerate(kind for kind in kinds if getattr(kind, "is_tabular", True)):
        law = jax.tree.map(
            partial(table, kind), *(law for _, _, law in blocks if type(law) is kind)
        )
        draws = law if isinstance(law, jax.Array) else law._draw(tail, v.astype(standard))
        chosen = entry(jnp.asarray(per_component([type(law) is kind for _, _, law in blocks])))
        x = jnp.where(chosen, draws, x) if i else draws

    def untabulated(law: Family) -> Array | None:
        return None if law.is_tabular else law._draw(tail, v)

    x = _in_turn(blocks, entry(jnp.arange(len(middles))), x, untabulated)
    return x, entry(labels[per_component([index for index, _, _ in blocks])])
