"""Integrals against a spherical component, at a cost that does not grow with the dimension.

An integrand that is built from some points, and turns with them, sees only their span and one
radius. The span's frame has no derivative where the points are nearly dependent, as they are on
symmetric models, so it is held still. A move B out of it matters only through B B′ = Σᵢ bᵢ bᵢ′,
a sum over the coordinates; so one more dimension, the probe, gives two orders of derivative.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.fans import Fan
from jaxgkm.distributions.rays import Cell, Integrand, Rays
from jaxgkm.distributions.tuning import Effort, Integral, over_cell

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

    frame, centred, fan = span(law, points, scramble)
    inside = dot(points, frame.T)
    outside = points - dot(inside, frame)

    def probed(probe: Float[Array, " n"]) -> tuple[Elliptical, Cell, Integrand]:
        cell, integrand = setup(jnp.column_stack([inside, probe, jnp.zeros_like(probe)]))

        def judged_in_span(rays: Rays) -> tuple[Array, Array]:
            # The vector's last two coordinates cancel, so their errors do not count.
            sums, sizes = integrand(rays)
            return sums, sizes.at[-2:].set(np.inf) if vector else sizes

        return centred, cell, judged_in_span

    offsets = jnp.concatenate([jnp.zeros((1, len(points))), outside.T, -outside.T])
    integral = over_cell(probed, fan, effort, offsets)
    plain, (ahead, behind) = integral.value[0], jnp.split(integral.value[1:], 2)
    value = plain + ((ahead + behind) / 2 - plain[None]).sum(axis=0)
    if not vector:
        return integral._replace(value=value)

    count = len(value) - len(frame) - 2
    across = (ahead - behind)[:, -2] / 2
    value = jnp.append(value[:count], dot(value[count:-2], frame) + across)
    size, lost = jax.tree.map(
        lambda a: jnp.append(a[:count], jnp.full(len(across), a[count])),
        (integral.size, integral.lost),
    )
    return integral._replace(value=value, size=size, lost=lost)
