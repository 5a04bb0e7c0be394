"""One component of a measure in two dimensions or more."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from jaxgkm._numerics.modules import Module
from jaxgkm.distributions.radial import Radial


def dot(a: Array, b: Array) -> Array:
    """A matrix product that a GPU does not round to TF32."""
    return jnp.matmul(a, b, precision="highest")


class Elliptical(Module):
    """X = loc + root · Z, with Z spherical. `root` is lower triangular, or a number.

    `loc` may have fewer coordinates than `radial.p`, in the frame that `reduction` chooses.
    """

    radial: Radial
    loc: Float[Array, " p"]
    root: Float[Array, "p p"] | Float[Array, ""]

    @property
    def is_spherical(self) -> bool:
        return self.root.ndim == 0

    def colored(self, z: Float[Array, "*batch p"]) -> Float[Array, "*batch p"]:
        """A displacement of Z as one of X."""
        return z * self.root if self.is_spherical else dot(z, self.root.T)

    def whitened(self, x: Float[Array, "*batch p"]) -> Float[Array, "*batch p"]:
        """A displacement of X as one of Z."""
        if self.is_spherical:
            return x / self.root
        return dot(x, solve_triangular(self.root, jnp.eye(len(self.root)), lower=True).T)

    def whitened_normal(self, a: Float[Array, "*batch p"]) -> Float[Array, "*batch p"]:
        """The coefficients in Z of the linear function a·X."""
        return a * self.root if self.is_spherical else dot(a, self.root)

    @property
    def centred(self) -> Self:
        return eqx.tree_at(lambda law: law.loc, self, jnp.zeros_like(self.loc))

    @property
    def _median(self) -> Array:
        return self.loc

    @property
    def _spread(self) -> Array:
        return self.radial.unit * (self.root if self.is_spherical else jnp.diag(self.root).min())

    def _shifted(self, by: Array) -> Self:
        return eqx.tree_at(lambda law: law.loc, self, self.loc + by)

    def _log_density(self, x: Float[Array, "m p"]) -> Float[Array, " m"]:
        p, z = self.radial.p, self.whitened(x - self.loc[None])
        volume = p * jnp.log(self.root) if self.is_spherical else jnp.log(jnp.diag(self.root)).sum()
        sphere = np.log(2).item() + p / 2 * np.log(np.pi).item() - gammaln(p / 2)
        return self.radial.log_generator((z**2).sum(axis=1)) - volume - sphere
