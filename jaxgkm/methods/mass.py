"""A sample's weights, scaled so that their sums are safe."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxgkm._numerics.fusion import materialized


class Mass(NamedTuple):
    """A sample's weights, of which the largest is 1."""

    weights: Float[Array, " n"] | None
    total: Float[Array, ""]
    scale: Float[Array, ""]  # what the weights were divided by

    @staticmethod
    def of(weights: Float[Array, " n"] | None, n: int) -> "Mass":
        if weights is None:
            return Mass(None, jnp.asarray(n, float), jnp.ones(()))
        scale = lax.stop_gradient(weights.max()).astype(float)
        weights = materialized(weights.astype(float) / scale)
        return Mass(weights, weights.sum(), scale)

    @property
    def lightest(self) -> Float[Array, ""]:
        """The weight that counts as one row, wherever a formula needs their number."""
        if self.weights is None:
            return jnp.ones(())
        return lax.stop_gradient(jnp.where(self.weights > 0, self.weights, 1).min())
