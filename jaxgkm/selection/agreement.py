"""How far two labellings of the same rows agree."""

from typing import Any

import numpy as np

from jaxgkm._numerics import checks


def adjusted_rand_index(first: Any, second: Any, weights: Any = None) -> float:
    """The share of pairs of rows on which they agree, less that due to chance: 1 if they are the
    same partition, and about 0 if unrelated (Hubert and Arabie, 1985).

    Trimmed rows count as one more cluster. Weights are frequencies.

    >>> adjusted_rand_index([0, 0, 1, 1], ["b", "b", "a", "a"])
    1.0
    """
    if np.ndim(first) != 1 or np.shape(first) != np.shape(second):
        raise ValueError(
            "first and second must each have one label for each row, but have shapes"
            f" {np.shape(first)} and {np.shape(second)}"
        )
    n = len(first)
    weights = np.ones(n) if weights is None else checks.as_weights(weights, n, "rows")

    def codes(labels: Any) -> np.ndarray:
        return np.unique(labels, return_inverse=True)[1]

    def pairs(labels: np.ndarray) -> float:
        sizes = np.bincount(labels, weights / weights[weights > 0].min())
        return float((sizes * (sizes - 1)).sum())

    a, b = codes(np.asarray(first)), codes(np.asarray(second))
    both, most = pairs(codes(a * n + b)), (pairs(a) + pairs(b)) / 2
    if both == most:
        return 1.0
    chance = pairs(a) * pairs(b) / pairs(0 * a)
    return (both - chance) / (most - chance)
