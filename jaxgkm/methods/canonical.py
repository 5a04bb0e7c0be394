"""The directions along which a fit's centres are farthest apart."""

import numpy as np
from jaxtyping import Float


def canonical_axes(
    centers: Float[np.ndarray, "k p"],
    weights: Float[np.ndarray, " k"],
    within: Float[np.ndarray, "p p"],
) -> tuple[Float[np.ndarray, " p"], Float[np.ndarray, "p p"]]:
    """The mean centre, and as columns Fisher's canonical variates, the best first.

    In their coordinates `within` is the identity, and the first k − 1 hold all the centres.
    """
    centers, within = np.asarray(centers, float), np.asarray(within, float)
    mean = np.average(centers, 0, weights)
    whitening = np.linalg.inv(np.linalg.cholesky(within)).T
    spread = np.sqrt(weights)[:, None] * (centers - mean) @ whitening
    axes = whitening @ np.linalg.svd(spread).Vh.T
    # The largest entry of each is positive, whatever LAPACK chose.
    return mean, axes * np.sign(axes[abs(axes).argmax(axis=0), np.arange(len(axes))])
