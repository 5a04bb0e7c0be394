"""Which of k parabolas is the lowest, along the whole of a line."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxgkm._numerics.sorting import first_least, sort


class Parabolas(NamedTuple):
    """a t² + b t + c, on each of m lines. A length of 1 is a typical one."""

    a: Float[Array, "k m"]
    b: Float[Array, "k m"]
    c: Float[Array, "k m"]

    def at(self, t: Float[Array, "n m"]) -> Float[Array, "k n m"]:
        a, b, c = (term[:, None] for term in self)
        return (a * t[None] + b) * t[None] + c

    def _crossings(self) -> Float[Array, "k*(k-1) m"]:
        """Those that do not exist are +∞, and have no NaN in their derivatives."""
        first, second = np.triu_indices(len(self.a), 1)
        a, b, c = (term[first] - term[second] for term in self)
        real = (b**2 > 4 * a * c) & jnp.isfinite(c)
        c = jnp.where(real, c, 0)
        root = jnp.sqrt(jnp.where(real, b**2 - 4 * a * c, 1))
        q = -(b + jnp.where(b < 0, -root, root)) / 2
        curved = real & (jnp.abs(a) > np.finfo(a.dtype).eps ** 2 * jnp.abs(q))
        far = jnp.where(curved, q / jnp.where(curved, a, 1), np.inf)
        return jnp.concatenate([jnp.where(real, c / q, np.inf), far])

    def lowest(self) -> tuple[Float[Array, "c m"], Int[Array, "c+1 m"]]:
        """Sorted cut-offs, differentiable if m is 1; and the lowest between each two."""
        cutoffs = self._crossings()
        cutoffs = jnp.sort(cutoffs, axis=0) if cutoffs.shape[1] == 1 else sort(cutoffs.T).T
        far = np.finfo(cutoffs.dtype).max ** 0.25
        ends = jnp.pad(lax.stop_gradient(cutoffs), [(1, 1), (0, 0)], constant_values=(-far, far))
        low, high = jnp.clip(ends[:-1], -far, far), jnp.clip(ends[1:], -far, far)
        # Well inside each interval, but near 0, where rounding is least.
        half = (high - low) / 2
        t = jnp.clip(
            0, low + jnp.minimum(1 + abs(low), half), high - jnp.minimum(1 + abs(high), half)
        )
        return cutoffs, first_least(self._replace(a=self.a - self.a[:1]).at(t))
