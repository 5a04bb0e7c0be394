"""A fit's limit, from its terms' sums and their slopes; and those slopes on a sample."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxgkm._numerics.precision import compiled, machine_epsilon
from jaxgkm._numerics.status import Status, first_status
from jaxgkm.distributions import Sample
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.measure import Measure
from jaxgkm.methods.base import Fit
from jaxgkm.methods.equations import Equations, Optimum, without_radius
from jaxgkm.methods.limit import Limit, Scatter

if TYPE_CHECKING:
    from jaxgkm.methods.population import Solvable

# The longer step is this times the rows of a cluster to the power −1/5, in its spreads; and at most
# so long that a covariance stays positive.
_BANDWIDTH, _LONGEST = 2.0, 0.8
_STEPS = -1.0, -0.5, 0.5, 1.0


def linear_limit(
    system: Equations,
    optimum: Optimum,
    measure: Measure,
    sums: Float[Array, " terms"],
    slopes: Float[Array, "terms z"],
    scatter: Scatter,
    status: Array,
) -> Limit:
    """The sums and their slopes leave out the measure's atoms."""
    z, stuck = optimum.z, system.pins(optimum)[0]

    def moved(step: Array, shift: Array) -> tuple[Array, Array]:
        return system.sums(sums + dot(slopes, step) + shift, z + step, optimum.pinned, measure)

    def equations(step: Array, shift: Array) -> Array:
        sums, edge = moved(step, shift)
        return jnp.where(stuck, -step, jnp.append(system.balance(z + step, sums)[1], edge))

    jacobian, pushes = jax.jacfwd(equations, (0, 1))(jnp.zeros_like(z), jnp.zeros_like(sums))
    motion = -jnp.linalg.solve(jacobian, pushes)
    stiffness = without_radius(lax.stop_gradient(jacobian), system.free)[0]
    finite = jnp.isfinite(stiffness).all()
    rates = jnp.linalg.eigvals(jnp.where(finite, stiffness, 0.0)).real
    stable = rates.min() > machine_epsilon() ** 0.8 * rates.max()

    def shifted(shift: Array) -> Fit:
        step = dot(motion, shift)
        return system.as_fit(z + step, moved(step, shift)[0], optimum.fit.status)

    return Limit.of(
        shifted, scatter, first_status((status > 0, status), (~stable, Status.SINGULAR))
    )


@compiled
def sandwich(method: "Solvable", F: Sample, fit: Fit) -> Limit:
    """The slopes are differences over steps long enough for many rows to cross each boundary. That
    is a kernel estimate of the boundary terms, and of those at a penalty's kinks."""
    optimum = method._optimum_of(F, fit)
    system = method._equations(F, optimum.frame, None)
    z, x, masses = optimum.z, system.measure.atoms, system.measure.masses
    # The row that set the radius must not fall outside it by rounding.
    at_fit = z.at[system.free :].multiply(1 + machine_epsilon() ** 0.6)
    scatter = Scatter.of_rows(system.terms_at(at_fit, x).at[:, 1].set(0.0), masses)

    def sums(z: Array) -> Float[Array, " terms"]:
        return dot(masses, jnp.where(masses[:, None] > 0, system.terms_at(z, x), 0.0))

    count = len(masses) if F.weights is None else F.weights.sum()
    lengths = jnp.array(_STEPS) * jnp.minimum(_BANDWIDTH * (count / method.k) ** -0.2, _LONGEST)
    steps = system.steps(z)
    trials = z[None] + (steps.T[:, None] * lengths[None, :, None]).reshape(-1, len(z))
    values = lax.map(sums, jnp.concatenate([at_fit[None], trials]))
    rises = dot(lengths, values[1:].reshape(len(z), len(lengths), -1)) / dot(lengths, lengths)
    slopes = jnp.linalg.solve(steps.T, rises).T.at[1].set(0.0)
    free = optimum._replace(stuck=jnp.zeros_like(optimum.stuck), pinned=jnp.array(False))
    return linear_limit(system, free, Measure(), values[0], slopes, scatter, first_status())
