"""Ties that a model's symmetry proves, though the search found only one of the optima."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm.distributions.cloud import cloud
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.measure import Measure
from jaxgkm.methods.descent import separation

_PROBES = 40
# Beyond this many components, mirrors between pairs of them are not tried.
_MOST_PAIRED = 12


def has_mirror_image(
    measure: Measure, centers: Float[Array, "k p"], blur: Array
) -> Bool[Array, ""]:
    """Whether some reflection leaves the density as it is, but moves the set of centres."""
    if measure.atoms.size:
        return jnp.array(False)
    p, means = (
        centers.shape[1],
        measure.each(lambda law: law._median).reshape(len(measure.weights), -1),
    )
    middle, (x, weights) = dot(measure.weights, means), cloud(measure)
    shares = (np.arange(_PROBES) + 0.5) / _PROBES
    probes = x[jnp.searchsorted(weights.cumsum(), shares * weights.sum())]
    probes = jnp.concatenate([probes, means]) - middle[None]

    def log_density(y: Array) -> Array:
        return measure.log_density((y + middle[None]).reshape(-1, *[p] * (p > 1)))

    def proves_tie(normal: Array, through_middle: bool = False) -> Array:
        def mirrored(y: Array) -> Array:
            return (
                -y
                if through_middle
                else y - 2 * jnp.outer(dot(y, normal), normal) / dot(normal, normal)
            )

        gaps = jnp.abs(log_density(mirrored(probes)) - log_density(probes))
        moved = separation(mirrored(centers - middle[None]), centers - middle[None]) > blur
        return (gaps <= machine_epsilon() ** 0.7).all() & moved

    if p == 1:
        return proves_tie(middle, True)
    # A mirror is at right angles to a principal axis, or to the line between two means it swaps.
    roots = measure.each(lambda law: law.colored(jnp.eye(p)))
    rows = jnp.concatenate([(means - middle[None])[:, None], roots], axis=1)
    rows = (rows * jnp.sqrt(measure.weights)[:, None, None]).reshape(-1, p)
    first, second = np.triu_indices(min(len(means), _MOST_PAIRED), 1)
    normals = jnp.concatenate(
        [jnp.linalg.eigh(dot(rows.T, rows))[1].T, means[first] - means[second]]
    )
    return jax.vmap(proves_tie)(normals).any() | proves_tie(middle, True)
