"""The generalized k-means criterion on the line, as integrals that end at its boundaries."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxgkm._numerics.derivatives import by_jacobian
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.integrals import integral_status, integrate
from jaxgkm.distributions.measure import Measure
from jaxgkm.penalties import Penalty
from jaxgkm.rules import interval_index, midpoints

Term = Callable[[Float[Array, " k"], Float[Array, " m"]], PyTree]


class Criterion:
    """E Ω(min_j |X − t_j|) under F, for sorted centres t. It lives in compiled code."""

    def __init__(self, penalty: Penalty, F: Distribution) -> None:
        # Centres and points are measured from here, so that a remote model keeps its digits.
        self.origin = F._unperturbed._measure().origin
        self.penalty, self.measure = penalty, F._measure().shifted(-self.origin)
        self.kinks, self.perturbed = jnp.asarray(penalty.kinks), F._is_perturbed

    def loss(self, t: Float[Array, " k"], x: Float[Array, " m"]) -> Float[Array, " m"]:
        return self.penalty.loss(x - t[interval_index(midpoints(t), x)])

    def score(self, t: Float[Array, " k"], x: Float[Array, " m"]) -> Float[Array, "m k"]:
        """ω(x − t_j) if x is in cluster j, and otherwise 0. Its mean is minus the gradient."""
        cluster = interval_index(midpoints(t), x)
        member = cluster[:, None] == np.arange(len(t))[None]
        return jnp.where(member, self.penalty.score(x - t[cluster])[:, None], 0.0)

    def boundaries(self, t: Float[Array, " k"]) -> tuple[Array, Array]:
        """Where the loss and the score jump or kink, and where they may be singular."""
        around = t[:, None] + jnp.concatenate([-self.kinks, self.kinks])[None]
        breaks = jnp.concatenate([t, midpoints(t), around.ravel()])
        return breaks, t[:0] if self.penalty.piecewise_polynomial else t

    def mean(self, term: Term, t: Float[Array, " k"]) -> PyTree:
        """E term(t, X)."""
        if not (self.perturbed and self.measure.stacks):
            return self._integral(term, t, self.measure)
        # `influence` moves t in a different direction for each x, and all share these quadratures.
        each = by_jacobian(
            lambda: self.measure.each(lambda f: self._integral(term, t, f._measure()))
        )
        atoms = self._integral(term, t, Measure((), self.measure.atoms, self.measure.masses))
        return atoms + jnp.tensordot(self.measure.weights, each, 1, precision="highest")

    def _integral(self, term: Term, t: Float[Array, " k"], measure: Measure) -> PyTree:
        return integrate(measure, partial(term, t), *self.boundaries(t))

    @property
    def has_invalid_penalty(self) -> Bool[Array, ""]:
        """Whether Ω is infinite at 0, falls, or jumps, over the distances that matter."""
        omega, scale = self.penalty, self.measure.scale
        values, size = (
            omega(scale * np.append(0, np.geomspace(1e-4, 1e6, 200))),
            jnp.abs(omega(scale)),
        )
        falls = jnp.diff(values) < -1e3 * machine_epsilon() * (jnp.abs(values[1:]) + size)
        below, above = (omega(self.kinks * (1 + side * machine_epsilon())) for side in (-4, 4))
        jumps = above - below > machine_epsilon() ** 0.3 * (jnp.abs(above) + size)
        return jnp.isinf(values[0]) | falls.any() | jumps.any()

    def status(self, t: Float[Array, " k"]) -> Int[Array, ""]:
        """Whether the objective is finite and accurate at t."""
        return integral_status(self.measure, partial(self.loss, t), *self.boundaries(t))
