"""Integrals on the line, with their derivatives right, and a check that they can be trusted.

Nodes move with the breaks, so differentiating an integral also counts the mass that crosses them.
"""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxgkm._numerics.precision import machine_epsilon, working_dtype
from jaxgkm._numerics.quadrature import Mesh
from jaxgkm._numerics.status import Status, first_status
from jaxgkm.distributions.measure import Measure

Integrand = Callable[[Float[Array, " nodes"]], PyTree[Float[Array, "nodes ..."]]]

_PLAIN = Mesh()


def smooth_nodes(
    measure: Measure, breaks: Array, cusps: Array, mesh: Mesh = _PLAIN
) -> tuple[Float[Array, " nodes"], Float[Array, " nodes"]]:
    """Nodes and weights for the part of the measure that has a density."""
    x, weights = [], []
    for shares, stack in measure.stacks:
        nodes, masses = jax.vmap(lambda family: family._nodes(breaks, cusps, mesh))(stack)
        x.append(nodes.ravel())
        weights.append((shares[:, None] * masses).ravel())
    return jnp.concatenate(x), jnp.concatenate(weights)


def _weighted_sum(f: Integrand, x: Array, weights: Array, undefined: float = 0.0) -> PyTree:
    """Σ weights · f(x), with `undefined` for an f that is not finite where the weight is 0."""

    def total(values: Array) -> Array:
        w = weights.reshape(-1, *[1] * (values.ndim - 1))
        return (w * jnp.where((w == 0) & ~jnp.isfinite(values), undefined, values)).sum(axis=0)

    return jax.tree.map(total, f(x))


def over_atoms(measure: Measure, f: Integrand) -> PyTree:
    # An atom of no mass adds nothing, but the derivative in its mass must not look plausible.
    absurd = float(np.finfo(measure.masses.dtype).max)
    return _weighted_sum(f, measure.atoms, measure.masses, absurd)


def integrate(
    measure: Measure, f: Integrand, breaks: Array, cusps: Array, mesh: Mesh = _PLAIN
) -> PyTree:
    """∫ f, where f is smooth but for the `breaks`, and may be singular at those in `cusps`."""
    # Summed apart, so that a batch over an atom's position does not repeat the quadrature.
    sums = []
    if measure.atoms.size:
        sums.append(over_atoms(measure, f))
    if measure.stacks:
        sums.append(_weighted_sum(f, *smooth_nodes(measure, breaks, cusps, mesh)))
    return jax.tree.map(lambda *parts: reduce(jnp.add, parts), *sums)


def integral_status(
    measure: Measure, f: Integrand, breaks: Array, cusps: Array, mesh: Mesh = _PLAIN
) -> Int[Array, ""]:
    """Whether `integrate` can be trusted: the tails die out, and a finer mesh agrees."""

    def flat(x: Array) -> Array:
        leaves = [leaf.reshape(len(x), -1) for leaf in jax.tree.leaves(f(x))]
        return jnp.concatenate(leaves, axis=1).astype(working_dtype())

    def signed_and_absolute(x: Array) -> tuple[Array, Array]:
        return flat(x), jnp.abs(flat(x))

    value = integrate(measure, flat, breaks, cusps, mesh)
    if not measure.stacks:
        return first_status((~jnp.isfinite(value).all(), Status.NOT_FINITE))
    finer = mesh.staggered(4 * mesh.pieces)
    second, size = integrate(measure, signed_and_absolute, breaks, cusps, finer)

    x, densities = measure.each(lambda family: family._edges())
    weights = (densities * measure.weights[:, None]).ravel()
    edges = _weighted_sum(signed_and_absolute, x.ravel(), weights)[1]

    tolerance = 1e-9 if value.dtype == np.float64 else 1e-4
    # Far from 0, the nodes themselves are rounded.
    remoteness = measure.each(lambda family: jnp.abs(family._median) / family._spread).max()
    rounding = 4 * machine_epsilon() * remoteness
    invalid = jnp.isnan(x).any() | jnp.isnan(measure.total)
    return first_status(
        (invalid, Status.NOT_FINITE),
        ((edges > 10 * tolerance * size).any() | jnp.isinf(edges).any(), Status.INFINITE_MEAN),
        (~jnp.isfinite(value + second).all(), Status.NOT_FINITE),
        ((jnp.abs(value - second) > (tolerance + rounding) * size).any(), Status.INACCURATE),
    )
