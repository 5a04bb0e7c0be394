"""The radius that keeps a given mass, where atoms may lie on either side of it or on it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.sorting import argsort

_MOST_STEPS = 200


def _hair() -> float:
    """A mass that quadrature cannot tell from none."""
    return machine_epsilon() ** 0.58


def kept_shares(
    distances: Float[Array, " a"],
    masses: Float[Array, " a"],
    radius: Array,
    room: Array,
    pinned: Array,
) -> tuple[Float[Array, " a"], Float[Array, ""]]:
    """The share of each atom that is kept, and the equation of the radius.

    `room` is the mass that the atoms must bring. If the radius is `pinned` to some, they make up
    the rest of it.
    """
    on_edge = jnp.abs(distances - radius) <= machine_epsilon() ** 0.5 * radius
    on_edge &= pinned & (masses > 0)
    inside = (distances <= radius) & ~on_edge
    missing, edge_mass = room - (inside * masses).sum(), (on_edge * masses).sum()
    edge_mass = jnp.where(on_edge.any(), edge_mass, 1.0)
    # Where α is just the outliers' mass, rounding must not keep a speck of a remote one.
    share = missing - lax.stop_gradient(jnp.where(missing < 2 * _hair(), missing, 0.0))
    edge = jnp.where(on_edge, masses * distances, 0.0).sum() / edge_mass
    return jnp.where(on_edge, share / edge_mass, inside), jnp.where(pinned, radius - edge, -missing)


def _linear_solution(
    distances: Array, masses: Array, radius: Array, room: Array, density: Array
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """The radius if the smooth mass grew in a straight line; and whether it ends on an atom."""
    order = argsort(distances) if distances.size else jnp.zeros(0, int)
    distances, masses = jnp.append(distances[order], np.inf), jnp.append(masses[order], 1.0)
    before = masses.cumsum() - masses
    grown = jnp.where(density > 0, density * (distances - radius), 0.0)
    # A smooth tail never ends, though its mass may seem to. Between atoms alone, a tie is exact.
    margin = jnp.where(density > 0, _hair(), -_hair())
    first = jnp.argmax((before + masses + grown >= room + margin) & (masses > 0))
    pinned = (before[first] + grown[first] < room + jnp.abs(margin)) & (distances[first] < np.inf)
    return jnp.where(pinned, distances[first], radius + (room - before[first]) / density), pinned


class _Search(NamedTuple):
    radius: Array
    low: Array
    high: Array
    steps: Array
    settled: Array
    found: Any


def settle(
    evaluate: Callable[[Array], tuple[Array, Array, Any]],
    distances: Float[Array, " a"],
    masses: Float[Array, " a"],
    radius: Array,
    tolerance: Array,
) -> tuple[Float[Array, ""], Bool[Array, ""], Any]:
    """Newton's method in a bracket, for the radius; whether it is pinned; and the last details.

    `evaluate(radius)` gives the mass that atoms must bring, the smooth density there, and details.
    The details belong to a radius within `tolerance`, as a share, of the result.
    """
    evaluate = jax.jit(evaluate)

    def step(state: _Search) -> _Search:
        room, density, details = evaluate(state.radius)
        target, pinned = _linear_solution(distances, masses, state.radius, room, density)
        settled = ~(jnp.abs(target - state.radius) > tolerance * state.radius)
        low = jnp.where(target > state.radius, state.radius, state.low)
        high = jnp.where(target > state.radius, state.high, state.radius)
        halfway = jnp.where(high < np.inf, (low + high) / 2, 2 * low)
        trusted = (target > low) & (target < high) & (pinned | (target < 4 * state.radius))
        following = jnp.where(settled | trusted, target, halfway)
        return _Search(following, low, high, state.steps + 1, settled, (pinned, details))

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, radius)[2])
    no, zero = jnp.array(False), jnp.zeros_like(radius)
    start = _Search(radius, zero, zero + np.inf, jnp.array(0), no, (no, blank))
    end = lax.while_loop(lambda state: ~state.settled & (state.steps < _MOST_STEPS), step, start)
    pinned, details = end.found
    return jnp.where(end.settled, end.radius, np.nan), pinned, details
