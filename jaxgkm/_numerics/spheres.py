"""Symmetric rules that average polynomials over a sphere exactly."""

from functools import cache
from itertools import combinations, product
from math import comb, prod

import numpy as np


@cache
def _orbit(d: int, m: int) -> np.ndarray:
    """The unit vectors with m coordinates of equal size, and the others 0."""
    signs = np.array([*product((-1.0, 1.0), repeat=m)]) / m**0.5
    return np.concatenate([signs @ np.eye(d)[list(axes)] for axes in combinations(range(d), m)])


def symmetric_rule(d: int, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Points in d ≥ 3 dimensions and their weights, of which some may be negative.

    The degree is 5 or 7, and the points of the first rule begin the second.
    """
    orbits = range(1, degree // 2 + 1)
    # By symmetry, only the products of the squares of j different coordinates need be right.
    powers = 0, *orbits[1:]
    means = [[comb(m, j) / comb(d, j) / m**j for m in orbits] for j in powers]
    shares = np.linalg.solve(means, [1 / prod(range(d, d + 2 * j, 2)) for j in powers])
    sizes = np.array([len(_orbit(d, m)) for m in orbits])
    return np.concatenate([_orbit(d, m) for m in orbits]), np.repeat(shares / sizes, sizes)
