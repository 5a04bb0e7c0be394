"""The moments of whole components, up to the fourth."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.quadrature import Mesh, panel_ends, panels
from jaxgkm._numerics.status import Status
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.integrals import integral_status, integrate
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.radial import Radial

_PANELS = 64


def quadratic_terms(x: Float[Array, "*batch p"]) -> Float[Array, "*batch terms"]:
    """The upper triangle of y y′, with y = (1, x). So 1 comes first, and then x."""
    y = jnp.concatenate([jnp.ones_like(x[..., :1]), x], axis=-1)
    a, b = np.triu_indices(y.shape[-1])
    return y[..., a] * y[..., b]


def symmetric(upper: Float[Array, "*batch terms"]) -> Float[Array, "*batch p p"]:
    p = int((2 * upper.shape[-1]) ** 0.5)
    places, (a, b) = np.zeros((p, p), np.int32), np.triu_indices(p)
    places[a, b] = places[b, a] = np.arange(len(a))
    return upper[..., places]


def mean_and_scatter(sums: Float[Array, "*batch terms"]) -> tuple[Array, Array]:
    """From the sums of `quadratic_terms`."""
    table = symmetric(sums / sums[..., :1])
    mean = table[..., 0, 1:]
    return mean, table[..., 1:, 1:] - mean[..., None] * mean[..., None, :]


def _radial_moment(radial: Radial, power: int) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """E Rᵖᵒʷᵉʳ, and whether its tail dies out."""
    unit, reach = lax.stop_gradient((radial.unit, radial.reach))
    knots = jnp.sinh(jnp.linspace(0, 1, _PANELS) * jnp.arcsinh(jnp.arcsinh(reach / unit)))
    shells = jnp.arcsinh(radial.shells / unit)
    ends = panel_ends(knots, shells, shells, Mesh())
    s, widths = panels(ends[:-1], ends[1:])
    r = unit * jnp.sinh(s)
    total = (widths * unit * jnp.cosh(s) * r**power * radial.density(r, r**2)).sum()
    lost = reach * radial.density(reach, reach**2) * reach**power
    return total, lost <= machine_epsilon() ** 0.45 * total


def has_moments(measure: Measure, power: int) -> Bool[Array, ""]:
    """Whether they are finite, with tails that are not too heavy to integrate."""
    if not measure.stacks:
        return jnp.array(True)
    if measure.dimension > 1:
        finite = measure.each(lambda law: _radial_moment(law.radial, power)[1])
        return (finite | (measure.weights == 0)).all()
    none = jnp.zeros(0)
    return integral_status(measure, lambda x: x**power, none, none) != Status.INFINITE_MEAN


def whole_moments(
    measure: Measure, anchor: Float[Array, " p"], unit: Float[Array, " p"], degree: int
) -> Float[Array, "components *terms"]:
    """Of `quadratic_terms` in (x − anchor) / unit; or for degree 4, of the products of two."""

    def on_line(law: Any) -> Array:
        def integrand(x: Array) -> Array:
            terms = quadratic_terms(((x - anchor) / unit)[:, None])
            return terms if degree == 2 else terms[:, None] * terms[..., None]

        return integrate(Measure.of(law), integrand, jnp.zeros(0), jnp.zeros(0))

    def in_space(law: Elliptical) -> Array:
        p = law.radial.p
        mean, root = (
            jnp.append(1.0, (law.loc - anchor) / unit),
            law.colored(jnp.eye(p)) / unit[None],
        )
        square, shape = jnp.outer(mean, mean), jnp.pad(dot(root.T, root), [(1, 0), (1, 0)])
        variance, (a, b) = _radial_moment(law.radial, 2)[0] / p, np.triu_indices(p + 1)
        if degree == 2:
            return (square + variance * shape)[a, b]

        def paired(m: Array, n: Array) -> Array:
            """Isserlis's sum, over the three ways to pair four indices."""
            crossed = m[a][:, a] * n[b][:, b] + m[a][:, b] * n[b][:, a]
            return jnp.outer(m[a, b], n[a, b]) + crossed

        fourth = _radial_moment(law.radial, 4)[0] / (p * (p + 2))
        mixed = variance * (paired(square, shape) + paired(shape, square))
        return paired(square, square) / 3 + mixed + fourth * paired(shape, shape)

    return measure.each(on_line if measure.dimension == 1 else in_space)
