"""The radial law of a user's generator g, found by quadrature."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxgkm._numerics.derivatives import derivative
from jaxgkm._numerics.kinks import switch_points
from jaxgkm._numerics.precision import machine_epsilon, working_dtype
from jaxgkm._numerics.quadrature import Mesh, panel_ends, panels
from jaxgkm._numerics.roots import bisect
from jaxgkm._numerics.staging import Staged
from jaxgkm.distributions.radial import Radial, longest_radius

_KNOTS = 32


class GeneratedRadial(Radial):
    """`generated` builds one. Its integrals are taken in s = asinh(R / typical)."""

    generator: Staged
    log_constant: Float[Array, ""]
    typical: Float[Array, ""]
    farthest: Float[Array, ""]
    kinks: Float[Array, " s"]
    core = 0.3

    def log_generator(self, q: Array) -> Array:
        return _log(self.generator, q) + self.log_constant

    @property
    def reach(self) -> Array:
        return self.farthest

    @property
    def unit(self) -> Array:
        return self.typical / self.p**0.5

    @property
    def has_cusp(self) -> Bool[Array, ""]:
        bend = derivative(derivative(lax.stop_gradient(self).log_generator))
        nearer, near = bend(lax.stop_gradient(self.typical) ** 2 * jnp.array([1e-6, 1e-4]))
        return jnp.abs(nearer) > 2 * jnp.abs(near) + 1e-3 / self.typical**4

    @property
    def shells(self) -> Array:
        return self.kinks

    @property
    def knots(self) -> Float[Array, " knots"]:
        """From 0 to the reach, and graded towards 0, where a generator such as exp(−√q) kinks."""
        top = jnp.arcsinh(jnp.arcsinh(self.reach / self.typical))
        even = jnp.sinh(top * jnp.arange(1, _KNOTS + 1) / _KNOTS)
        return jnp.concatenate([jnp.zeros(1), even[0] / 6.0 ** jnp.arange(7, 0, -1), even])

    def latent_log_density(self, s: Array) -> Array:
        r = self.typical * jnp.sinh(s)
        volume = (self.p - 1) * jnp.log(r) if self.p > 1 else 0.0
        return self.log_generator(r**2) + volume + jnp.log(self.typical * jnp.cosh(s))

    def latent_tail(self, pieces: int = 1) -> Callable[[Float[Array, " m"]], Float[Array, " m"]]:
        """Return s ↦ the mass beyond it, from a table and one more panel."""
        shells = jnp.arcsinh(self.shells / self.typical)
        ends = panel_ends(self.knots, shells, shells, Mesh(pieces))

        def between(low: Array, high: Array) -> Array:
            empty = low == high
            s, widths = panels(jnp.where(empty, ends[-1], low), jnp.where(empty, ends[-1], high))
            return (widths * jnp.exp(self.latent_log_density(s))).sum(axis=1)

        beyond = jnp.append(between(ends[:-1], ends[1:])[::-1].cumsum()[::-1], 0.0)

        def tail(s: Array) -> Array:
            s = jnp.where(s > ends[-1], ends[-1], s)
            following = jnp.minimum(jnp.searchsorted(ends, s, side="right"), len(ends) - 1)
            return beyond[following] + between(s, ends[following])

        return tail

    def quantiles(self, tails: Float[Array, " n"]) -> Float[Array, " n"]:
        """The radii with those tail probabilities, without derivatives."""
        tail, zero = self.latent_tail(), jnp.zeros(tails.shape, working_dtype())
        return self.typical * jnp.sinh(bisect(lambda s: tail(s) <= tails, zero, zero + np.inf))

    def lengthened(self, normals: Array, key: PRNGKeyArray) -> Array:
        radii = self.quantiles(1 - jax.random.uniform(key, (len(normals),)))
        return normals * (radii / jnp.linalg.norm(normals, axis=1))[:, None]


def _log(generator: Staged, q: Array) -> Array:
    g = jnp.vectorize(generator)(q).astype(q.dtype)
    # Divided by its own value first, so that the derivatives of a tiny g do not overflow.
    positive = g > np.finfo(g.dtype).tiny ** 0.97
    g = jnp.where(positive, g, 1.0)
    size = lax.stop_gradient(g)
    return jnp.where(positive, jnp.log(g / size) + jnp.log(size), -np.inf)


@eqx.filter_jit
def generated(generator: Staged, p: int) -> tuple[GeneratedRadial, Bool[Array, ""]]:
    """The law, and whether g is non-negative with a finite integral; if not, it is all NaN."""
    frozen = lax.stop_gradient(generator)
    r = jnp.asarray(np.geomspace(longest_radius() ** -1, longest_radius(), 2000))
    g, log_masses = jax.vmap(frozen)(r**2), _log(frozen, r**2) + p * jnp.log(r)
    masses = jnp.exp(log_masses - log_masses.max())
    typical = r[jnp.argmax(masses.cumsum() >= masses.sum() / 2)]
    # Far enough for a fourth moment.
    matters = log_masses - log_masses.max() + 4 * jnp.log1p(r / typical) > -36
    farthest = r[jnp.minimum(len(r) - jnp.argmax(matters[::-1]), len(r) - 1)]
    shells = jnp.asarray(switch_points(generator), r.dtype)
    shells = jnp.where(shells > 0, jnp.sqrt(jnp.where(shells > 0, shells, 1.0)), 0.0)
    law = GeneratedRadial(p, generator, -log_masses.max(), typical, farthest, shells)
    total, check = (law.latent_tail(pieces)(jnp.zeros(1))[0] for pieces in (2, 1))

    # Where g overflows to NaN, or underflows to 0, the mass must have died out, or end at a kink.
    index, tolerance = jnp.arange(len(r)), machine_epsilon() ** 0.55
    first, last = (
        jnp.argmax(log_masses > -np.inf),
        len(r) - 1 - jnp.argmax(log_masses[::-1] > -np.inf),
    )
    cut_off = (last < len(r) - 1) & (g[last] > np.finfo(r.dtype).tiny ** 0.5)
    valid = (
        ~(g < 0).any()
        & ~(jnp.isnan(g) & (index > first) & (index < last)).any()
        & (masses[0] < tolerance)
        & ((masses[last] < tolerance) | cut_off)
        & (jnp.abs(check / total - 1) < tolerance)
    )
    log_constant = jnp.where(valid, law.log_constant - jnp.log(total), np.nan)
    return eqx.tree_at(lambda law: law.log_constant, law, log_constant), valid
