"""Finding corners at which four cells meet, where an optimum has only one derivative."""

from itertools import combinations

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm.distributions.elliptical import dot
from jaxgkm.methods.criterion import Criterion


def has_junction(criterion: Criterion, z: Array) -> Bool[Array, ""]:
    """Whether four centres lie on a circle with none inside it, about a point that has mass."""
    cells, radius = criterion.cells(z), criterion.radius(z)
    k, p = cells.centers.shape
    if k < 4 or p == 1:
        return jnp.array(False)
    tolerance = machine_epsilon() ** 0.38

    def at(center: Array, faces: Array, pair: Array) -> Array:
        # The nearest point of the ridge where two faces meet.
        normals = faces[pair]
        corner = dot(jnp.linalg.solve(dot(normals, normals.T), jnp.ones(2)), normals)
        # A third face holds the whole ridge if it is an affine combination of these two.
        along, rest = normals[1] - normals[0], faces - normals[:1]
        off = rest - jnp.outer(dot(rest, along) / dot(along, along), along)
        through = jnp.linalg.norm(off, axis=1) <= tolerance * jnp.linalg.norm(along)
        real = (dot(faces, corner) <= 1 + tolerance).all()
        real &= True if radius is None else jnp.linalg.norm(corner) < radius
        reached = criterion.clean.each(
            lambda law: (
                jnp.linalg.norm(law.whitened(center + corner - law.loc))
                < jnp.minimum(law.radial.reach, 1e3 * law.radial.unit)
            )
        )
        return (through.sum() > 2) & real & reached.any()

    pairs = jnp.array(list(combinations(range(k - 1), 2)))
    each_pair = jax.vmap(at, in_axes=(None, None, 0))
    return jax.vmap(each_pair, in_axes=(0, 0, None))(cells.centers, cells.faces(), pairs).any()
