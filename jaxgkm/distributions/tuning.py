"""An integral over a cell, on the coarsest rules that finer ones agree with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgkm._numerics.derivatives import by_jacobian, without_derivatives
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.quadrature import BLOCKS
from jaxgkm._numerics.status import Status, first_status
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.fans import TOP_LEVEL, Fan
from jaxgkm.distributions.rays import Cell, Integrand, Quadrature, Rays

# The accuracy to tune the rules to; or the levels that were found before, and then only the value
# is computed.
type Effort = Float[ArrayLike, ""] | Int[Array, " 3"]

_UNDER_NOISE = 1e-6


def full_accuracy() -> float:
    """1e-10 in float64. Two derivatives of an integral lose some three digits more."""
    return machine_epsilon() ** 0.64


class Integral(NamedTuple):
    """The mass comes first among the terms. Errors are shares of the size."""

    value: Float[Array, "*batch terms"]
    size: Float[Array, "*batch terms"]  # the integral of the absolute value
    error: Float[Array, "*batch"]  # of the Gauss rules
    noise: Float[Array, "*batch"]  # of quasi-random directions
    lost: Float[Array, "*batch terms"]  # about what lies beyond the reach
    levels: Int[Array, "*batch 3"]

    def status(self, whole: bool, accuracy: ArrayLike) -> Int[Array, ""]:
        """For a batch of components by cells, which cover the `whole` of space or not."""
        tolerance = jnp.minimum(100 * accuracy, 1e-2)
        lost, size = (self.lost * self.size[..., :1]).sum(axis=1), self.size.sum(axis=1)
        missed = jnp.abs(self.value[..., 0].sum(axis=1) - 1) > tolerance + 10 * self.noise.max()
        return first_status(
            (jnp.isnan(self.value[..., 0]).any(), Status.NOT_FINITE),
            (whole & ((lost > tolerance * size) | jnp.isinf(lost)).any(), Status.INFINITE_MEAN),
            (~jnp.isfinite(self.value).all(), Status.NOT_FINITE),
            ((self.error > tolerance).any() | (whole & missed.any()), Status.INACCURATE),
        )


def finer(levels: Int[Array, "*batch 3"], p: int) -> Int[Array, "*batch 3"]:
    """One rung up on every axis, and two in the plane, where they are cheap."""
    tops = jnp.broadcast_to(jnp.array([len(BLOCKS) - 1] * 2 + [TOP_LEVEL]), levels.shape)
    return jnp.minimum(levels + 1 + (p == 2), tops)


class _Climb(NamedTuple):
    levels: Int[Array, " 3"]
    axis: Int[Array, ""]  # the one being refined, from −1 before any
    sums: Float[Array, "2 terms"]
    gaps: Float[Array, " 3"]


def _tune(quadrature: Quadrature, integrand: Integrand, accuracy: Array) -> Integral:
    fan, plane = quadrature.fan, quadrature.law.radial.p == 2
    # Under a table's noise, more digits along the rays would be wasted.
    if quadrature.cell.faces.size or quadrature.cell.radius is not None:
        accuracy = jnp.where(fan.exact, accuracy, jnp.maximum(accuracy, _UNDER_NOISE))
    tops = jnp.stack([7, 10 if plane else 7, fan.top_level])

    def climb(state: _Climb) -> _Climb:
        this = jnp.arange(3) == state.axis
        levels = state.levels + this
        sums = quadrature.sums(integrand, levels, sizes=True)
        value, size = sums
        # A cell that holds little of the component needs fewer digits of its own.
        shares = jnp.abs(value - state.sums[0]) / jnp.maximum(size, state.sums[1])
        gap = jnp.nan_to_num(shares).max() * jnp.sqrt(size[0])
        # A few slices of a table may agree by symmetry, where their derivatives would not.
        too_few = ~fan.exact & (state.axis == 2) & (state.levels[2] == 0)
        agree = (state.axis >= 0) & (gap <= accuracy) & ~too_few
        done = agree | (state.axis < 0) | (this & (levels >= tops)).any()
        return _Climb(
            jnp.where(agree, state.levels, levels),
            state.axis + done,
            jnp.where(agree, state.sums, sums),
            jnp.where(this, gap, state.gaps),
        )

    lost = jnp.append(0.0, integrand(quadrature.outermost())[1])
    # In many dimensions a face cuts through the mass within a narrow angle.
    first = jnp.array([0, 2 * (quadrature.law.radial.p > 8 and len(quadrature.faces) > 0), 0])
    start = _Climb(first, jnp.array(-1), jnp.zeros((2, len(lost))), jnp.zeros(3))
    levels, _, sums, gaps = lax.while_loop(lambda state: state.axis < 3 - plane, climb, start)
    # With a table, what the Gauss rules were allowed to miss is part of the noise.
    error = jnp.where(
        fan.exact, gaps.max(), jnp.where(gaps[:2].max() > accuracy, gaps[:2].max(), 0.0)
    )
    noise = jnp.where(fan.exact, 0.0, gaps.max())
    return Integral(sums[0], sums[1], error, noise, lost, levels)


def over_cell(
    setup: Callable[..., tuple[Elliptical, Cell, Integrand]],
    fan: Fan,
    effort: Effort,
    offsets: Float[Array, "rows z"] | None = None,
) -> Integral:
    """The integral that `setup` describes, with two orders of derivative in what it closes over.

    With `offsets`, `setup` takes one of them, and the value has a row for each: see `by_jacobian`.
    """
    zero = [] if offsets is None else [jnp.zeros(offsets.shape[1])]

    def tune() -> Integral:
        law, cell, integrand = setup(*zero)
        return _tune(Quadrature(law, cell, fan), integrand, jnp.asarray(effort))

    unknown: list[Any] = [None] * 5
    integral = Integral._make([*unknown, effort]) if np.ndim(effort) else without_derivatives(tune)

    def value(*offset: Array) -> Array:
        law, cell, integrand = setup(*offset)
        return Quadrature(law, cell, fan).sums(integrand, integral.levels, sizes=False)[0]

    return integral._replace(value=by_jacobian(value, offsets, integral.value, sequential=True))


def at_points(f: Callable[[Float[Array, " d"]], Float[Array, " terms"]]) -> Integrand:
    """The integrand that evaluates f at every node."""

    def integrand(rays: Rays) -> tuple[Array, Array]:
        x = rays.pole[None, None] + rays.distances[..., None] * rays.directions[None]
        values, weights = jax.vmap(f)(x.reshape(-1, x.shape[-1])), rays.weights.reshape(-1, 1)
        values = jnp.where((weights == 0) & ~jnp.isfinite(values), 0.0, values)
        return dot(rays.weights.ravel(), values), dot(rays.gauges.ravel(), jnp.abs(values))

    return integrand
