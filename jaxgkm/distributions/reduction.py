"""Integrals against a spherical component, at a cost that does not grow with the dimension.

An integrand that is built from some points, and turns with them, sees only their span and one
radius. The span's frame has no derivative where the points are nearly dependent, as they are on
symmetric models, so it is held still. A move B out of it matters only through B B′ = Σᵢ bᵢ bᵢ′,
a sum over the coordinates; so one more dimension, the probe, gives two orders of derivative.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxgkm._numerics.derivatives import up_to_order
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.fans import Fan
from jaxgkm.distributions.rays import Cell, Integrand, Rays
from jaxgkm.distributions.tuning import Effort, Integral, full_accuracy, over_cell

Setup = Callable[[Float[Array, "n d"]], tuple[Cell, Integrand]]


def is_reducible(law: Elliptical) -> bool:
    return law.radial.p > 3 and law.is_spherical


def span(
    law: Elliptical, points: Float[Array, "n p"], scramble: ArrayLike | None
) -> tuple[Float[Array, "span p"], Elliptical, Fan]:
    """A frame for points measured from the mean; and the law and the fan in its coordinates."""
    still = jnp.pad(lax.stop_gradient(points), [(0, int(len(points) < 2)), (0, 0)])
    _, extents, frame = jnp.linalg.svd(still, full_matrices=False)
    planar = (extents[2:] <= machine_epsilon() ** 0.6 * extents[0]).all()
    frame = jnp.where((planar & (jnp.arange(len(frame)) >= 2))[:, None], 0.0, frame)
    centred = eqx.tree_at(lambda law: law.loc, law, jnp.zeros(len(frame) + 2))
    return frame, centred, Fan.reduced(law.radial.p, len(frame), planar, scramble)


def _in_span(
    law: Elliptical, points: Array, setup: Setup, scramble: Any, effort: Effort, cancels: Callable
) -> tuple[Float[Array, "span p"], Integral, Float[Array, "p terms"]]:
    """The frame; the integral there, with what is even in a move out of it; and what is odd in the
    move along each coordinate. `cancels` marks the terms whose errors do not count."""
    frame, centred, fan = span(law, points, scramble)
    inside = dot(points, frame.T)
    outside = points - dot(inside, frame)

    def probed(probe: Float[Array, " n"]) -> tuple[Elliptical, Cell, Integrand]:
        cell, integrand = setup(jnp.column_stack([inside, probe, jnp.zeros_like(probe)]))

        def judged_in_span(rays: Rays) -> tuple[Array, Array]:
            sums, sizes = integrand(rays)
            return sums, jnp.where(cancels(len(sizes), len(frame)), np.inf, sizes)

        return centred, cell, judged_in_span

    offsets = jnp.concatenate([jnp.zeros((1, len(points))), outside.T, -outside.T])
    integral = over_cell(probed, fan, effort, offsets)
    plain, (ahead, behind) = integral.value[0], jnp.split(integral.value[1:], 2)
    value = plain + ((ahead + behind) / 2 - plain[None]).sum(axis=0)
    return frame, integral._replace(value=value), (ahead - behind) / 2


def over_cell_of_points(
    law: Elliptical,
    points: Float[Array, "n p"],
    setup: Setup,
    scramble: ArrayLike | None,
    effort: Effort,
    vector: bool = False,
    reducible: bool = True,
) -> Integral:
    """The integral that `setup` makes of the points, which are measured from the law's mean.

    Its terms must be numbers that no rotation of the points changes; then, with `vector`, the
    coordinates of a vector that turns with them.
    """
    if not (reducible and is_reducible(law)):
        fan = Fan.whole(law.radial.p, scramble)
        return over_cell(lambda: (law.centred, *setup(points)), fan, effort)

    def cancels(terms: int, _: int) -> np.ndarray:
        return vector & (np.arange(terms) >= terms - 2)

    frame, integral, odd = _in_span(law, points, setup, scramble, effort, cancels)
    if not vector:
        return integral

    count, across = len(integral.value) - len(frame) - 2, odd[:, -2]
    value = jnp.append(integral.value[:count], dot(integral.value[count:-2], frame) + across)
    size, lost = jax.tree.map(
        lambda a: jnp.append(a[:count], jnp.full(len(across), a[count])),
        (integral.size, integral.lost),
    )
    return integral._replace(value=value, size=size, lost=lost)


def moments_of_points(
    law: Elliptical,
    points: Float[Array, "n p"],
    setup: Callable[[Array], tuple[Cell, Callable[[Rays], tuple[Array, Array]]]],
    scramble: ArrayLike | None,
    degree: int,
) -> tuple[Float[Array, "factors rows p+1"], Integral]:
    """As above, where `setup` gives some factors and a length at each node. With y = (1, the
    length times the ray's direction), the integral of each factor times y′, or for degree 2 y y′.
    """

    def matrices(points: Array) -> tuple[Cell, Integrand]:
        cell, at = setup(points)

        def integrand(rays: Rays) -> tuple[Array, Array]:
            u, (factors, lengths) = (
                jnp.pad(rays.directions, [(0, 0), (1, 0)], constant_values=1),
                at(rays),
            )
            powers = np.arange(u.shape[1]).clip(max=1)
            rows = len(powers) if degree == 2 else 1
            terms = jnp.stack([factors * lengths[None] ** power for power in range(degree + 1)], 1)
            terms = jnp.where(rays.weights[None, None] == 0, 0.0, terms)
            sums = (rays.weights[None, None] * terms).sum(axis=2)
            sizes = (rays.gauges[None, None] * jnp.abs(terms)).sum(axis=(2, 3))
            power = powers[:rows, None] + powers[None]
            tables = dot(u.T[None, None, :rows] * sums[:, :, None], u)
            return tables[
                :, power, np.arange(rows)[:, None], np.arange(len(powers))[None]
            ].ravel(), sizes[:, power].ravel()

        return cell, integrand

    p = law.radial.p
    if not is_reducible(law):
        integral = over_cell_of_points(law, points, matrices, scramble, full_accuracy())
        return integral.value[1:].reshape(-1, p + 1 if degree == 2 else 1, p + 1), integral

    def cancels(terms: int, span: int) -> np.ndarray:
        out = np.arange(span + 3) > span
        table = out[:, None] != out[None] if degree == 2 else out[None]
        return np.resize(table, terms)

    if degree == 2:
        points = up_to_order(1, points, "beyond three dimensions, a covariance has one derivative")
    frame, integral, odd = _in_span(law, points, matrices, scramble, full_accuracy(), cancels)
    integral = integral._replace(lost=jnp.where(jnp.isinf(integral.size), 0.0, integral.lost))
    lift = jnp.pad(frame, [(1, 2), (1, 0)]).at[0, 0].set(1.0)
    shape = -1, len(lift) if degree == 2 else 1, len(lift)
    tables, across = integral.value[1:].reshape(shape), odd[:, 1:].reshape(p, *shape)[..., -2]
    across = jnp.pad(jnp.moveaxis(across, 0, -1), [(0, 0), (0, 0), (1, 0)])
    if degree == 1:
        return dot(tables, lift) + across, integral
    # Every direction out of the span is like the probe.
    across, outside = dot(lift.T, across), jnp.eye(p + 1) - dot(lift.T, lift)
    inside = dot(dot(lift.T, tables), lift) + tables[:, -2:-1, -2:-1] * outside[None]
    return inside + across + across.mT, integral
