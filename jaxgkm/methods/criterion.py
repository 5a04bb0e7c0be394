"""The generalized k-means criterion on the line, as integrals that end at its boundaries."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgkm.distributions.integrals import Integrand, integral_status, integrate
from jaxgkm.distributions.measure import Measure
from jaxgkm.penalties import Penalty
from jaxgkm.rules import interval_index, midpoints


class Integrals(NamedTuple):
    objective: Float[Array, ""]  # E Ω(|X − nearest centre|)
    score: Float[Array, " k"]  # E ω(X − t_j) over cluster j: minus the objective's gradient
    pull: Float[Array, " k"]  # the same for |ω|, by which a score is small or large


class Criterion:
    """E Ω(min_j |X − t_j|) under a measure, for sorted centres t. It lives in compiled code."""

    def __init__(self, penalty: Penalty, measure: Measure) -> None:
        self.penalty, self.measure = penalty, measure
        self.kinks = jnp.asarray(penalty.kinks)

    def boundaries(self, t: Float[Array, " k"]) -> tuple[Array, Array]:
        """Where the integrands jump or kink, and where they may be singular."""
        around = t[:, None] + jnp.concatenate([-self.kinks, self.kinks])[None]
        breaks = jnp.concatenate([t, midpoints(t), around.ravel()])
        return breaks, t[:0] if self.penalty.piecewise_polynomial else t

    def residuals(self, t: Float[Array, " k"], x: Float[Array, " m"]) -> tuple[Array, Array]:
        """Whether each x is in each cluster, (m, k), and x less its own centre."""
        cluster = interval_index(midpoints(t), x)
        return cluster[:, None] == np.arange(len(t))[None], x - t[cluster]

    def integral(self, t: Float[Array, " k"], f: Integrand) -> Array:
        return integrate(self.measure, f, *self.boundaries(t))

    def at(self, t: Float[Array, " k"]) -> Integrals:
        def terms(x: Array) -> Integrals:
            member, z = self.residuals(t, x)
            scores = jnp.where(member, self.penalty.score(z)[:, None], 0.0)
            return Integrals(self.penalty.loss(z), scores, jnp.abs(scores))

        return integrate(self.measure, terms, *self.boundaries(t))

    def status(self, t: Float[Array, " k"]) -> Int[Array, ""]:
        """Whether the objective is finite and accurate at t."""

        def loss(x: Array) -> Array:
            return self.penalty.loss(self.residuals(t, x)[1])

        return integral_status(self.measure, loss, *self.boundaries(t))
