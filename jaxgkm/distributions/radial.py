"""Laws of the length R = |Z| of a spherical vector Z, whose density is K g(|z|²)."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import erfc, gammaln
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxgkm._numerics import student
from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.modules import Module
from jaxgkm._numerics.precision import working_dtype
from jaxgkm._numerics.quadrature import stretched

# A normal density is below 1e-13 of its peak beyond this many standard deviations.
_NORMAL_REACH = 7.7


def longest_radius() -> float:
    """The longest radius: a fourth power of it, and derivatives of that, do not overflow."""
    return 1e30 if working_dtype() == np.float64 else 1e7


class Window(NamedTuple):
    """Where the mass along each ray lies, as `stretched` takes it."""

    low: Float[Array, " rays"]
    high: Float[Array, " rays"]
    peak: Float[Array, " rays"]
    width: Float[Array, " rays"]


class Radial(Module):
    """R has the density r^(p−1) exp(log_generator(r²))."""

    p: int = eqx.field(static=True)

    # Whether the density is smooth and has thin tails, so that plain rules do.
    is_normal: ClassVar[bool] = False
    # The smallest feature that is expected about the centre, in units.
    core: ClassVar[float] = 1.0

    @abstractmethod
    def log_generator(self, q: Array) -> Array: ...

    @property
    @abstractmethod
    def reach(self) -> Array:
        """The radius beyond which nothing is integrated."""

    @property
    def unit(self) -> Array:
        """The typical size of a coordinate."""
        return jnp.ones(())

    @property
    def has_cusp(self) -> Bool[Array, ""] | bool:
        """Whether the density has a point at its centre, as exp(−|z|) has."""
        return False

    @property
    def shells(self) -> Float[Array, " s"]:
        """The radii at which the density jumps or kinks."""
        return jnp.zeros(0)

    @abstractmethod
    def lengthened(self, normals: Float[Array, "n p"], key: PRNGKeyArray) -> Float[Array, "n p"]:
        """Draws of Z, from standard normal ones."""

    def coordinate_tail(self, z: Array) -> Array | None:
        """P(Z₁ > z) for z ≥ 0, or None if it has no closed form."""
        return None

    def window(self, along: Array, miss_squared: Array) -> Window:
        """For rays that pass closest to the centre, and miss it by so much, at `along`."""
        width = jnp.sqrt(miss_squared + (self.core * self.unit) ** 2 * (self.p - 1))
        high = lax.stop_gradient(jnp.abs(along)) + self.reach
        return Window(jnp.zeros_like(along), high, along, width)

    def density(self, r: Array, q: Array, near: Array | None = None) -> Array:
        """r^(p−1) times the generator at q. `near` is the peak of the window that holds r."""
        if self.p <= 3:
            return r ** (self.p - 1) * jnp.exp(self.log_generator(q))
        return jnp.exp((self.p - 1) * jnp.log(r) + self.log_generator(q))

    def cdf(self, r: Array) -> Array:
        """To some six digits, from a table."""
        last = jnp.minimum(4 * self.rough_quantiles(jnp.full(1, 1e-9))[0], self.reach)
        grid = self.unit * jnp.sinh(jnp.linspace(0, jnp.arcsinh(last / self.unit), 4096))
        grid = jnp.sort(jnp.append(grid, self.shells)) if self.shells.size else grid
        middles = (grid[1:] + grid[:-1]) / 2
        masses = jnp.diff(grid) * self.density(middles, middles**2)
        return jnp.interp(r, grid, jnp.append(0, masses.cumsum() / masses.sum()))

    def rough_quantiles(self, tails: Float[Array, " n"]) -> Float[Array, " n"]:
        """The radii with those tail probabilities, to some three digits."""
        x, zero = (jnp.arange(512) + 0.5) / 512, jnp.zeros(())
        r, widths = stretched(zero, self.reach, zero, self.unit * self.p**0.5 / 2, x, x[0], True)
        masses = (widths * self.density(r, r**2))[::-1]
        return jnp.interp(tails * masses.sum(), masses.cumsum() - masses / 2, r[::-1])


class NormalRadial(Radial):
    is_normal = True
    core = 3.0

    def log_generator(self, q: Array) -> Array:
        return -q / 2 - (self.p / 2 - 1) * np.log(2).item() - gammaln(self.p / 2)

    @property
    def reach(self) -> Array:
        return jnp.array(self.p**0.5 + _NORMAL_REACH)

    def lengthened(self, normals: Array, key: PRNGKeyArray) -> Array:
        return normals

    def coordinate_tail(self, z: Array) -> Array:
        return erfc(z / 2**0.5) / 2

    def density(self, r: Array, q: Array, near: Array | None = None) -> Array:
        if near is None or not 3 < self.p < 1000:
            return super().density(r, q)
        # One logarithm for each ray is much cheaper than one for each node.
        log_power = materialized((self.p - 1) * jnp.log(near))
        return (r * (1 / near)) ** (self.p - 1) * jnp.exp(log_power + self.log_generator(q))

    def window(self, along: Array, miss_squared: Array) -> Window:
        # The mode of r^(p−1) exp(−(r − along)²/2), which falls off at least as fast as a normal.
        peak = (along + jnp.sqrt(along**2 + 4 * (self.p - 1))) / 2
        low = jnp.where(peak > _NORMAL_REACH, peak - _NORMAL_REACH, 0.0)
        return Window(low, peak + _NORMAL_REACH, peak, jnp.full_like(peak, self.core))


class StudentRadial(Radial):
    df: Float[Array, ""]

    def log_generator(self, q: Array) -> Array:
        a, b = self.df / 2, self.p / 2
        # For large df the difference of log-gammas cancels, and Stirling's series does not.
        stirling = (a + b - 0.5) * jnp.log1p(b / a) - b - b / (12 * a * (a + b))
        ratio = jnp.where(a > 1e3, stirling, gammaln(a + b) - gammaln(a) - b * jnp.log(a))
        constant = ratio - (b - 1) * np.log(2).item() - gammaln(b)
        return constant - (a + b) * jnp.log1p(q / self.df)

    @property
    def reach(self) -> Array:
        df = lax.stop_gradient(self.df)
        depth = (self.p**0.5 + _NORMAL_REACH) ** 2 / jnp.maximum(df - 4, 1e-3)
        return jnp.minimum(jnp.sqrt(df * jnp.expm1(depth)), longest_radius())

    def lengthened(self, normals: Array, key: PRNGKeyArray) -> Array:
        gamma = jax.random.gamma(key, self.df / 2, (len(normals), 1))
        return normals * jnp.sqrt(self.df / 2 / gamma)

    def coordinate_tail(self, z: Array) -> Array:
        return student.tail(jnp.arcsinh(z), self.df)
