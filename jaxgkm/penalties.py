"""Penalties Ω(r) on the distance r ≥ 0 from a point to its centre."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgkm._numerics.checks import as_positive
from jaxgkm._numerics.derivatives import derivative
from jaxgkm._numerics.kinks import switch_points
from jaxgkm._numerics.modules import Module
from jaxgkm._numerics.precision import machine_epsilon, precise, working_dtype
from jaxgkm._numerics.staging import ScalarFunction, Staged

__all__ = ["Absolute", "Cauchy", "Custom", "Huber", "Penalty", "Power", "Squared", "Tukey"]


def _tiny() -> Float[Array, ""]:
    """A distance that stands for 0+, and whose square does not underflow."""
    return jnp.asarray(np.finfo(working_dtype()).tiny ** 0.25)


class Penalty(Module):
    """A continuous, non-decreasing function Ω(r).

    A subclass defines `value`. Its fields are leaves, so they can be swept and differentiated.
    """

    # Otherwise Ω may change fast or be singular near 0, and panels shrink towards each centre.
    piecewise_polynomial: ClassVar[bool] = False
    # Whether Ω is known to be a power, and to be a parabola at 0. Each spares a fit to data work.
    homogeneous: ClassVar[bool] = False
    smooth_at_zero: ClassVar[bool] = False

    @abstractmethod
    def value(self, r: Float[Array, ""]) -> Float[Array, ""]:
        """Ω(r) for one distance."""

    @precise
    def __call__(self, r: Float[ArrayLike, "*batch"]) -> Float[Array, "*batch"]:
        return jnp.vectorize(self.value)(jnp.asarray(r, working_dtype()))

    @property
    def kinks(self) -> tuple[Float[ArrayLike, ""], ...]:
        """The distances at which Ω′ or Ω″ jumps, where a quadrature panel must end.

        By default they are read from the comparisons that `value` makes.
        """
        return switch_points(self.value)

    @property
    def _users_code(self) -> ScalarFunction | None:
        """A user's subclass may be edited between runs, so its name does not identify it."""
        return None if type(self).__module__ == __name__ else ScalarFunction(self.value)

    def slope(self, r: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Ω′(r), for r > 0."""
        return jnp.vectorize(derivative(self.value))(r)

    def curvature(self, r: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Ω″(r), for r > 0."""
        return jnp.vectorize(derivative(derivative(self.value)))(r)

    @property
    def is_sharp(self) -> Bool[Array, ""]:
        """Whether Ω(|z|) is sharper than a parabola at 0, so that a centre can stick to an atom."""
        return self.slope(2 * _tiny()) < 1.999 * self.slope(_tiny())

    def is_invalid(self, scale: Array) -> Bool[Array, ""]:
        """Whether Ω is infinite at 0, falls, or jumps, over distances about that scale."""
        kinks, size = jnp.asarray(self.kinks), jnp.abs(self(scale))
        values = self(scale * np.append(0, np.geomspace(1e-4, 1e6, 200)))
        falls = jnp.diff(values) < -1e3 * machine_epsilon() * (jnp.abs(values[1:]) + size)
        below, above = (self(kinks * (1 + side * machine_epsilon())) for side in (-4, 4))
        jumps = above - below > machine_epsilon() ** 0.3 * (jnp.abs(self(2 * kinks)) + size)
        return jnp.isinf(values[0]) | falls.any() | jumps.any()

    def loss(self, z: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Ω(|z|) for a signed residual z, safe to differentiate at 0."""
        at_zero = self.value(jnp.zeros((), z.dtype)) + self._parabola_slope(z) * z / 2
        return jnp.where(z == 0, at_zero, jnp.vectorize(self.value)(_distance(z)))

    def score(self, z: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """ω(z) = Ω′(|z|) sign z, safe to differentiate at 0."""
        return jnp.where(z == 0, self._parabola_slope(z), jnp.sign(z) * self.slope(_distance(z)))

    def vector_loss(self, z: Float[Array, " p"]) -> Float[Array, ""]:
        """Ω(|z|) for one vector."""
        if len(z) == 1:
            return self.loss(z[0])
        at_zero = self.value(jnp.zeros((), z.dtype)) + (self._parabola_slope(z) * z).sum() / 2
        return jnp.where(z.any(), self.value(_length(z)), at_zero)

    def vector_score(self, z: Float[Array, " p"]) -> Float[Array, " p"]:
        """ω(z) = Ω′(|z|) z/|z| for one vector."""
        if len(z) == 1:
            return self.score(z)
        r = _length(z)
        return jnp.where(z.any(), self.slope(r) / r * z, self._parabola_slope(z))

    def _parabola_slope(self, z: Array) -> Array:
        curvature = jnp.where(self.is_sharp, 0.0, self.curvature(_tiny()))
        return curvature * jnp.where(z == 0, z, 0.0)


def _distance(z: Array) -> Array:
    return jnp.where(z == 0, 1.0, jnp.abs(z))


def _length(z: Array) -> Array:
    z = jnp.where(z.any(), z, 1.0)
    # Scaled, so that the square of a remote point does not overflow.
    size = jax.lax.stop_gradient(jnp.abs(z).max())
    return size * jnp.linalg.norm(z / size)


class Squared(Penalty):
    """Ω(r) = r², which gives k-means."""

    piecewise_polynomial = homogeneous = smooth_at_zero = True

    def value(self, r: Float[Array, ""]) -> Float[Array, ""]:
        return r**2


class Absolute(Penalty):
    """Ω(r) = r, which gives the papers' k-medoids: free centres, that is k-medians, not PAM."""

    piecewise_polynomial = homogeneous = True

    def value(self, r: Float[Array, ""]) -> Float[Array, ""]:
        return r


class Power(Penalty):
    """Ω(r) = r^q for q > 0."""

    q: Float[ArrayLike, ""]
    homogeneous = True

    def __init__(self, q: Float[ArrayLike, ""]) -> None:
        self.q = as_positive("q", q)

    def value(self, r: Float[Array, ""]) -> Float[Array, ""]:
        # The derivatives in q are NaN at r = 0.
        return jnp.where(r == 0, 0.0, _distance(r) ** self.q)

    @property
    def kinks(self) -> tuple[Float[ArrayLike, ""], ...]:
        return ()


class Huber(Penalty):
    """Quadratic up to `delta` and linear beyond, so the influence function is bounded.

    Ω(r) = r²/2 for r ≤ δ, and δ(r − δ/2) otherwise (Huber, 1964).

    >>> Huber(1.0)([0.5, 3.0])
    array([0.125, 2.5  ])
    """

    delta: Float[ArrayLike, ""]
    piecewise_polynomial = smooth_at_zero = True

    def __init__(self, delta: Float[ArrayLike, ""]) -> None:
        self.delta = as_positive("delta", delta)

    def value(self, r: Float[Array, ""]) -> Float[Array, ""]:
        capped = jnp.where(r <= self.delta, r, self.delta)
        return capped * (r - capped / 2)

    @property
    def kinks(self) -> tuple[Float[ArrayLike, ""], ...]:
        return (self.delta,)


class Cauchy(Penalty):
    """Ω(r) = log(1 + (r/c)²), whose pull on a centre fades with distance."""

    c: Float[ArrayLike, ""]
    smooth_at_zero = True

    def __init__(self, c: Float[ArrayLike, ""]) -> None:
        self.c = as_positive("c", c)

    def value(self, r: Float[Array, ""]) -> Float[Array, ""]:
        return jnp.log1p((r / self.c) ** 2)


class Tukey(Penalty):
    """The biweight: Ω(r) = c²/6 · (1 − (1 − (r/c)²)³) for r ≤ c, and flat beyond."""

    c: Float[ArrayLike, ""]
    piecewise_polynomial = smooth_at_zero = True

    def __init__(self, c: Float[ArrayLike, ""]) -> None:
        self.c = as_positive("c", c)

    def value(self, r: Float[Array, ""]) -> Float[Array, ""]:
        # Expanded, so that it does not cancel for r ≪ c.
        capped = jnp.where(r <= self.c, r, self.c)
        u = (capped / self.c) ** 2
        return capped**2 / 2 * (1 - u + u**2 / 3)

    @property
    def kinks(self) -> tuple[Float[ArrayLike, ""], ...]:
        return (self.c,)


class Custom(Penalty):
    """Any JAX function of one distance. Methods wrap a plain function in this themselves."""

    function: ScalarFunction | Staged

    def __init__(self, function: Callable[[Array], Array]) -> None:
        if not callable(function) or isinstance(function, type):
            raise ValueError(
                f"penalty must be a function of r or an instance such as Huber(1.0),"
                f" but is {function!r}"
            )
        self.function = ScalarFunction(function)

    def value(self, r: Float[Array, ""]) -> Float[Array, ""]:
        value = self.function(r)
        if jnp.shape(value) != ():
            raise ValueError(f"penalty must return one number, not shape {jnp.shape(value)}")
        return jnp.asarray(value, r.dtype)
