"""A few hundred weighted points that stand for a measure, where two or three digits will do."""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgkm._numerics.precision import as_numpy, compiled, eager_float64, working_dtype
from jaxgkm._numerics.quadrature import Mesh
from jaxgkm._numerics.quasi_random import balanced, sobol, to_sphere
from jaxgkm.distributions.base import Distribution
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.integrals import smooth_nodes
from jaxgkm.distributions.measure import Measure


@lru_cache(maxsize=16)
def _pattern(count: int, p: int) -> tuple[np.ndarray, np.ndarray]:
    """Directions, and a uniform number for each. As constants, they stay out of every program."""

    @jax.jit
    def pattern() -> tuple[Array, Array]:
        cube = sobol(count, p + 1)
        return balanced(to_sphere(cube[:, 1:])), jnp.tile(cube[:, 0], 2)

    with eager_float64():
        return as_numpy(pattern())


def cloud(measure: Measure, detail: int = 1) -> tuple[Float[Array, "n p"], Float[Array, " n"]]:
    """Points from each component, at least `detail` times the usual number; and the atoms."""
    p = measure.dimension
    x, weights = measure.atoms.reshape(-1, p), measure.masses
    if not measure.stacks:
        return x, weights
    if p == 1:
        nodes, masses = smooth_nodes(measure, jnp.zeros(0), jnp.zeros(0), Mesh(detail))
        return jnp.concatenate([nodes[:, None], x]), jnp.append(masses, weights)

    count = 1 << (max(256 * detail, 2 * p) - 1).bit_length()
    directions, u = (jnp.asarray(a.astype(working_dtype())) for a in _pattern(count, p))
    # The tail gets more than its share of points, since a centre may settle there.
    tails, shares = u**2, u / u.sum()

    def points(law: Elliptical) -> Array:
        return law.loc[None] + law.colored(law.radial.rough_quantiles(tails)[:, None] * directions)

    masses = measure.weights[:, None] * shares[None]
    return jnp.concatenate([measure.each(points).reshape(-1, p), x]), jnp.append(masses, weights)


def place_and_spread(measure: Measure) -> tuple[Float[Array, " p"], Float[Array, " p"]]:
    """Roughly, each column's mean and its mean deviation, or 1 if it has none."""
    x, weights = cloud(measure)
    x = jnp.where(weights[:, None] > 0, x, 0.0)
    mean = dot(weights, x) / weights.sum()
    spread = dot(weights, jnp.abs(x - mean[None])) / weights.sum()
    return mean, jnp.where(spread > 0, spread, 1.0)


@compiled
def spread_of(F: Distribution) -> Float[Array, " p"]:
    """Along each column, that of the heaviest component."""
    measure, axes = F._measure(), jnp.eye(F.dimension)

    def spread(law: Any) -> Array:
        if F.dimension == 1:
            return law._spread[None]
        return law.radial.unit * jnp.linalg.norm(law.colored(axes), axis=0)

    return measure.each(spread)[jnp.argmax(measure.weights)]
