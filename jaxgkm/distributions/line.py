"""Components on the line. Each is an increasing map of a latent variable, symmetric about 0."""

from abc import abstractmethod
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array, Bool, Float

from jaxgkm._numerics import student
from jaxgkm._numerics.checks import Parameter
from jaxgkm._numerics.modules import Module
from jaxgkm._numerics.normal import LEAST_TAIL, normal_deviate
from jaxgkm._numerics.precision import machine_epsilon, working_dtype
from jaxgkm._numerics.quadrature import Mesh, panel_ends, panels
from jaxgkm.distributions.generator import GeneratedRadial

_NORMAL_KNOTS = (1.5, 3, 4.5, 6.5, 9, 12, 16, 24, 36)
_STUDENT_KNOTS = (0.3, 0.8, 1.4, 2, 2.6, 3.3, 4.5, 7, 12, 22, 42, 80, 130, 170)


def _log_of_largest() -> float:
    return float(np.log(np.finfo(working_dtype()).max))


def _symmetric(knots: Array) -> Array:
    return jnp.concatenate([-knots[::-1], jnp.zeros(1, knots.dtype), knots])


class Family(Module):
    """X = position(S), where the latent S is standard normal unless a subclass says otherwise."""

    # Whether every parameter is one number, so that a table can hold them.
    is_tabular: ClassVar[bool] = True

    @abstractmethod
    def _position(self, s: Array) -> Array: ...

    @abstractmethod
    def _latent(self, x: Array) -> Array:
        """The inverse of `_position`."""

    @abstractmethod
    def _shifted(self, by: Array) -> Self: ...

    def _log_latent_density(self, s: Array) -> Array:
        return -(s**2 + np.log(2 * np.pi).item()) / 2

    def _latent_tail(self, s: Array) -> Array:
        """P(S > s), for s ≥ 0."""
        return special.erfc(s / 2**0.5) / 2

    def _latent_quantile(self, q: Array) -> Array | None:
        """The quantile of S, or None if it has no closed form."""
        return special.ndtri(q)

    def _knots(self) -> Array:
        """Panel ends for S, out to where its density is about to underflow."""
        reach = (1.85 * _log_of_largest()) ** 0.5
        return _symmetric(jnp.array([knot for knot in _NORMAL_KNOTS if knot < reach]))

    def _draw(self, tail: Array, v: Array) -> Array:
        """A draw from `tail`, uniform on (−1, 1) and extreme near 0, and v, uniform on (0, 1)."""
        return self._position(normal_deviate(tail).astype(working_dtype()))

    @property
    def _farthest_draws(self) -> Float[Array, " 2"]:
        """Bounds on a draw from 32 random bits."""
        return self._draw(jnp.array([-LEAST_TAIL, LEAST_TAIL], np.float32), jnp.ones(2, np.float32))

    @property
    def _median(self) -> Array:
        return self._position(jnp.zeros(()))

    @property
    def _spread(self) -> Array:
        return jax.grad(self._position)(jnp.zeros(()))

    def _log_density(self, x: Array) -> Array:
        s, stretch = jax.jvp(self._latent, (x,), (jnp.ones_like(x),))
        outside = stretch == 0
        log_density = self._log_latent_density(s) + jnp.log(jnp.where(outside, 1.0, stretch))
        return jnp.where(outside, -np.inf, log_density)

    def _tail(self, x: Array) -> tuple[Bool[Array, " m"], Float[Array, " m"]]:
        """Whether x is past the median, and what must be added to that to give P(X ≤ x)."""
        s = self._latent(x)
        sign = jnp.where(s > 0, 1.0, -1.0)
        return s > 0, -sign * self._latent_tail(sign * s)

    def _nodes(self, breaks: Array, cusps: Array, mesh: Mesh) -> tuple[Array, Array]:
        def latent(x: Array) -> Array:
            # An infinite break is no break, and would give NaN derivatives.
            return jnp.where(jnp.isinf(x), x, self._latent(jnp.where(jnp.isinf(x), 0.0, x)))

        ends = panel_ends(self._knots(), latent(breaks), latent(cusps), mesh)
        s, widths = map(jnp.ravel, panels(ends[:-1], ends[1:]))
        # The nodes of an empty panel may be on a cusp, where an integrand has no derivative.
        s += jnp.where(widths == 0, machine_epsilon() ** 0.5, 0.0)
        return self._position(s), widths * jnp.exp(self._log_latent_density(s))

    def _edges(self) -> tuple[Float[Array, " 2"], Float[Array, " 2"]]:
        """The two points beyond which nothing is integrated, and the latent density there."""
        s = self._knots()[np.array([0, -1])]
        return self._position(s), jnp.exp(self._log_latent_density(s))


class NormalLine(Family):
    """N(loc, scale²)."""

    loc: Parameter
    scale: Parameter

    def _position(self, s: Array) -> Array:
        return self.loc + self.scale * s

    def _latent(self, x: Array) -> Array:
        return (x - self.loc) / self.scale

    def _shifted(self, by: Array) -> Self:
        return eqx.tree_at(lambda F: F.loc, self, self.loc + by)


class LogNormalLine(Family):
    """shift + exp(meanlog + sdlog · Z), with Z standard normal."""

    meanlog: Parameter
    sdlog: Parameter
    shift: Parameter

    def _position(self, s: Array) -> Array:
        # Rounding must not put a node on the edge of the support, where f may be singular.
        least = jnp.where(s == -np.inf, 0.0, machine_epsilon() * jnp.abs(self.shift))
        return self.shift + jnp.maximum(jnp.exp(self.meanlog + self.sdlog * s), least)

    def _latent(self, x: Array) -> Array:
        outside = x <= self.shift
        s = (jnp.log(jnp.where(outside, 1.0, x - self.shift)) - self.meanlog) / self.sdlog
        # Beyond the last knot, yet finite, so that derivatives are 0 and not NaN.
        return jnp.where(outside, -1e3, s)

    def _shifted(self, by: Array) -> Self:
        return eqx.tree_at(lambda F: F.shift, self, self.shift + by)


class StudentLine(Family):
    """loc + scale · T, where T has Student's t distribution with `df` degrees of freedom.

    The latent variable is asinh T, in which the power tails decay exponentially.
    """

    df: Parameter
    loc: Parameter
    scale: Parameter

    def _position(self, s: Array) -> Array:
        return self.loc + self.scale * jnp.sinh(s)

    def _latent(self, x: Array) -> Array:
        return jnp.arcsinh((x - self.loc) / self.scale)

    def _shifted(self, by: Array) -> Self:
        return eqx.tree_at(lambda F: F.loc, self, self.loc + by)

    def _log_latent_density(self, s: Array) -> Array:
        return student.log_density(s, self.df)

    def _latent_tail(self, s: Array) -> Array:
        return student.tail(s, self.df)

    def _knots(self) -> Array:
        # Stop before the density underflows, and before a fourth power of T overflows.
        df, room = jax.lax.stop_gradient(self.df), _log_of_largest()
        underflow = jnp.arcsinh(jnp.sqrt(df * jnp.expm1(jnp.minimum(1.7 / df, 0.8) * room)))
        reach = jnp.minimum(underflow, 0.239 * room)
        return _symmetric(jnp.minimum(jnp.array(_STUDENT_KNOTS), reach))

    def _latent_quantile(self, q: Array) -> None:
        return None

    def _draw(self, tail: Array, v: Array) -> Array:
        # Bailey's (1994) polar method, which needs no rejection when the angle is drawn itself.
        log_u = jnp.log(jnp.abs(tail))
        radius = jnp.sqrt(self.df * jnp.expm1(-2 / self.df * log_u))
        return self.loc + self.scale * radius * jnp.copysign(jnp.sin(np.pi / 2 * v), tail)


class GeneratedLine(Family):
    """loc + scale · Z, where Z has a user's generator. The latent variable is that law's own."""

    radial: GeneratedRadial
    loc: Parameter
    scale: Parameter
    is_tabular = False

    def _position(self, s: Array) -> Array:
        return self.loc + self.scale * self.radial.typical * jnp.sinh(s)

    def _latent(self, x: Array) -> Array:
        return jnp.arcsinh((x - self.loc) / (self.scale * self.radial.typical))

    def _shifted(self, by: Array) -> Self:
        return eqx.tree_at(lambda F: F.loc, self, self.loc + by)

    def _log_latent_density(self, s: Array) -> Array:
        return self.radial.latent_log_density(s) - np.log(2).item()

    def _latent_tail(self, s: Array) -> Array:
        return self.radial.latent_tail()(s) / 2

    def _latent_quantile(self, q: Array) -> None:
        return None

    def _knots(self) -> Array:
        return _symmetric(self.radial.knots[1:])

    def _nodes(self, breaks: Array, cusps: Array, mesh: Mesh) -> tuple[Array, Array]:
        shells = self.scale * self.radial.shells
        own = self.loc + jnp.concatenate([-shells, shells])
        return super()._nodes(
            jnp.concatenate([breaks, own, self.loc[None]]), jnp.append(cusps, own), mesh
        )

    def _draw(self, tail: Array, v: Array) -> Array:
        radii = self.radial.quantiles(jnp.abs(tail).ravel()).reshape(tail.shape)
        return self.loc + self.scale * jnp.copysign(radii, tail)
