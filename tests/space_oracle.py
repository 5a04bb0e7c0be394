"""Generalized k-means in two and three dimensions by NumPy and SciPy, without any derivative.

Each cell is integrated in unwhitened polar or spherical coordinates about its centre, with the pole
normal to the centres' plane. That layout shares nothing with the library's.
"""

from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np
from scipy import linalg, stats


def normals(weights, means, covs):
    laws = [stats.multivariate_normal(mean, cov) for mean, cov in zip(means, covs, strict=True)]
    return lambda y: sum(w * law.pdf(y) for w, law in zip(weights, laws, strict=True))


def gauss(ends, n):
    """On each interval between the ends, crowded towards both."""
    x, w = np.polynomial.legendre.leggauss(n)
    x, w = (1 + np.sin(np.pi / 2 * x)) / 2, w * np.cos(np.pi / 2 * x) * np.pi / 4
    parts = [
        (a + np.multiply.outer(x, b - a), np.multiply.outer(w, b - a)) for a, b in pairwise(ends)
    ]
    return (np.concatenate(column) for column in zip(*parts, strict=True))


@dataclass
class Oracle:
    density: object
    slope: object  # Ω′
    k: int
    p: int
    alpha: float = 0.0
    reach: float = 11.0  # of the rays, where nothing is trimmed
    nodes: tuple = (32, 40)  # for each angular panel, and along a ray
    knots: tuple = ()  # points at which the density has a cusp

    def cell(self, center, others, radius):
        """The mass and the score."""
        frame = np.eye(2) if self.p == 2 else linalg.svd(others - center)[2]
        e = (others - center) @ frame[:2].T
        h, towards = np.linalg.norm(e, axis=1) / 2, np.arctan2(e[:, 1], e[:, 0])
        half = np.arccos(np.minimum(h / radius, 1))
        points = [
            np.linalg.lstsq(e[[a, b]], 2 * h[[a, b]] ** 2)[0]
            for a, b in combinations(range(len(e)), 2)
        ]
        cusps = [np.subtract(knot, center) for knot in self.knots]
        ends = np.sort(
            np.r_[towards - half, towards + half, [np.arctan2(y, x) for x, y in points + cusps]]
            % (2 * np.pi)
        )
        azimuth, weights = gauss(np.append(ends, ends[0] + 2 * np.pi), self.nodes[0])
        flat = np.c_[np.cos(azimuth), np.sin(azimuth)]
        nearness = (flat @ (e / (2 * h[:, None] ** 2)).T).max(axis=1)
        u = flat @ frame[:2]
        if self.p == 3:
            rim = np.arccos(1 / np.maximum(nearness * radius, 1))
            top = np.full_like(rim, np.pi / 2)
            elevation, w = gauss([-top, -rim, rim, top], self.nodes[0] // 2 + 4)
            u = np.cos(elevation)[..., None] * u + np.sin(elevation)[..., None] * frame[2]
            u, weights = u.reshape(-1, 3), (w * weights * np.cos(elevation)).ravel()
            nearness = (nearness * np.cos(elevation)).ravel()
        length = 1 / np.maximum(nearness, 1 / radius)
        stops = [np.minimum(np.linalg.norm(cusp), length) for cusp in cusps]
        r, w = gauss([0 * length, *np.sort(stops, axis=0), length], self.nodes[1])
        w = w * weights * r ** (self.p - 1) * self.density(center + r[..., None] * u)
        return w.sum(), (w * self.slope(r)).sum(axis=0) @ u

    def equations(self, z, eps, x):
        t, radius = z[: self.k * self.p].reshape(self.k, -1), z[-1] if self.alpha else self.reach
        masses, scores = zip(
            *(self.cell(t[j], np.delete(t, j, 0), radius) for j in range(self.k)), strict=True
        )
        r = np.linalg.norm(x - t, axis=1)
        own = (r == r.min()) & (r <= (radius if self.alpha else np.inf))
        score = (1 - eps) * np.array(scores) + eps * (own * self.slope(r) / r)[:, None] * (x - t)
        kept = (1 - eps) * sum(masses) + eps * own.sum() - (1 - self.alpha)
        return np.append(score, [kept] * bool(self.alpha))

    def derivatives(self, start, x, step=2e-3):
        """The root near `start`, with any radius last, and its first two derivatives in ε."""
        base = self.equations(start, 0, x)
        jacobian = (
            np.array([self.equations(start + d, 0, x) - base for d in 1e-6 * np.eye(len(start))]).T
            / 1e-6
        )

        def solve(z, eps):
            inverse, residual = np.linalg.inv(jacobian), self.equations(z, eps, x)
            for _ in range(40):
                move = -inverse @ residual
                if abs(move).max() < 2e-14:
                    return z + move
                z, residual = z + move, self.equations(z + move, eps, x)
                # Broyden's update.
                inverse -= (
                    np.outer(inverse @ residual, move)
                    / (move @ (inverse @ residual + move))
                    @ inverse
                )
            raise AssertionError("the oracle did not converge")

        z = solve(start, 0)
        steps = step * np.array([-1, -0.5, -0.25, 0.25, 0.5, 1])
        slope = -np.linalg.solve(jacobian, self.equations(z, 1, x))
        changes = [solve(z + eps * slope, eps) - z for eps in steps]
        taylor = np.linalg.solve((steps / step)[:, None] ** np.arange(1, 7), changes)
        return z, taylor[0] / step, 2 * taylor[1] / step**2
