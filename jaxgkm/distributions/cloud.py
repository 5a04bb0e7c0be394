"""A few hundred weighted points that stand for a measure, where two or three digits will do."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgkm._numerics.quadrature import Mesh
from jaxgkm._numerics.quasi_random import balanced, sobol, to_sphere
from jaxgkm.distributions.elliptical import Elliptical
from jaxgkm.distributions.integrals import smooth_nodes
from jaxgkm.distributions.measure import Measure


def cloud(measure: Measure, detail: int = 1) -> tuple[Float[Array, "n p"], Float[Array, " n"]]:
    """Points from each component, at least `detail` times the usual number; and the atoms."""
    p = measure.dimension
    x, weights = measure.atoms.reshape(-1, p), measure.masses
    if not measure.stacks:
        return x, weights
    if p == 1:
        nodes, masses = smooth_nodes(measure, jnp.zeros(0), jnp.zeros(0), Mesh(detail))
        return jnp.concatenate([nodes[:, None], x]), jnp.append(masses, weights)

    cube = sobol(1 << (max(256 * detail, 2 * p) - 1).bit_length(), p + 1)
    directions, u = balanced(to_sphere(cube[:, 1:])), jnp.tile(cube[:, 0], 2)
    # The tail gets more than its share of points, since a centre may settle there.
    tails, shares = u**2, u / u.sum()

    def points(law: Elliptical) -> Array:
        return law.loc[None] + law.colored(law.radial.rough_quantiles(tails)[:, None] * directions)

    masses = measure.weights[:, None] * shares[None]
    return jnp.concatenate([measure.each(points).reshape(-1, p), x]), jnp.append(masses, weights)
