"""The influence of the test error in p dimensions: against SciPy, over many points, and over p.

The peer takes central differences in ε. It re-solves the score equations with `cubature`, by chord
steps from the clean optimum with one shared Jacobian, and so with no search.
"""

import sys
from functools import partial
from statistics import median

import numpy as np
from scipy.integrate import cubature
from scipy.special import ndtr
from timing import compare, seconds

import jaxgkm as gkm

TARGET, MOST_FOR_SURFACE, MOST_FOR_DIMENSION = 100.0, 5.0, 3.0
PRIOR, MEAN, REACH = 0.3, 1.5, 9.0
PENALTIES = {"r²": (gkm.penalties.Squared(), 1), "r": (gkm.penalties.Absolute(), 0)}


def model(p):
    mean = MEAN * np.eye(p)[0]
    return gkm.Mixture([gkm.Normal(-mean), gkm.Normal(mean)], [PRIOR, 1 - PRIOR])


def grid(side, p=2):
    steps = np.linspace(-4, 4, side) + 0.1
    return np.pad(np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2), [(0, 0), (0, p - 2)])


def ours(name, x, order=1):
    F, method = model(x.shape[1]), gkm.GeneralizedKMeans(2, PENALTIES[name][0])
    return partial(gkm.influence, lambda G: gkm.error_rate(gkm.fit(method, G), F), F, x, order)


def density(y):
    left, right = (np.exp(-((y[:, 0] - m) ** 2 + y[:, 1] ** 2) / 2) for m in (-MEAN, MEAN))
    return (PRIOR * left + (1 - PRIOR) * right) / (2 * np.pi)


def cell_score(center, other, power):
    """In a frame that faces the boundary; polar where the score is singular at the centre."""
    half = np.linalg.norm(other - center) / 2
    ahead = (other - center) / (2 * half)
    frame = np.array([ahead, [-ahead[1], ahead[0]]])

    def cartesian(z):
        return (z @ frame) * density(center + z @ frame)[:, None]

    def polar(z):
        u = np.column_stack([np.cos(z[:, 0]), np.sin(z[:, 0])])
        length = 1 / np.maximum(u[:, 0] / half, 1 / REACH)
        r, u = z[:, 1] * length, u @ frame
        return u * (r * length * density(center + r[:, None] * u))[:, None]

    corner = np.arccos(half / REACH)
    boxes = [([-REACH, -REACH], [half, REACH])]
    if not power:
        boxes = [([-corner, 0], [corner, 1]), ([corner, 0], [2 * np.pi - corner, 1])]
    integrand = cartesian if power else polar
    return sum(cubature(integrand, *box, rtol=0, atol=1e-8).estimate for box in boxes)


def by_differences(name, points, h=1e-4):
    power = PENALTIES[name][1]

    def equations(z, x, eps):
        t = z.reshape(2, 2)
        clean = np.array([cell_score(*t, power), cell_score(*t[::-1], power)])
        r = np.linalg.norm(x - t, axis=1, keepdims=True)
        return ((1 - eps) * clean + eps * (r == r.min()) * (x - t) * r ** (power - 1.0)).ravel()

    def inverse_jacobian(z):
        base = equations(z, points[0], 0)
        return np.linalg.inv(
            [(equations(z + d, points[0], 0) - base) / 1e-5 for d in 1e-5 * np.eye(4)]
        ).T

    def solve(z, x, eps, inverse):
        while abs(step := inverse @ equations(z, x, eps)).max() > 1e-7:
            z = z - step
        return z - step

    def error(z):
        middle, normal = (z[:2] + z[2:]) / 2, (z[2:] - z[:2]) / np.linalg.norm(z[2:] - z[:2])
        depth = normal @ middle
        return PRIOR * ndtr(-MEAN * normal[0] - depth) + (1 - PRIOR) * ndtr(
            depth - MEAN * normal[0]
        )

    start = np.array([-MEAN, 0, MEAN, 0])
    clean = solve(start, points[0], 0, inverse_jacobian(start))
    inverse = inverse_jacobian(clean)
    up, down = (np.array([error(solve(clean, x, e, inverse)) for x in points]) for e in (h, -h))
    return (up - down) / (2 * h)


def against_scipy(name, side):
    x = grid(side)
    call, peer = ours(name, x), partial(by_differences, name, x)
    met = compare(f"{name}, {len(x)} points", call, peer, TARGET, rounds=2)
    assert abs(call() - peer()).max() < 1e-4
    return met


def at_most(label, large, small, most):
    large(), small()
    slow, quick = map(
        median, zip(*[(seconds(large), seconds(small)) for _ in range(7)], strict=True)
    )
    verdict = "ok" if slow <= most * quick else f"ABOVE {most}"
    print(
        f"{label:32s} {1e3 * slow:6.1f} ms against {1e3 * quick:6.1f} ms"
        f"  ratio {slow / quick:4.1f}  {verdict}",
        flush=True,
    )
    return slow <= most * quick


def run(name):
    surface, point = ours(name, grid(100)), ours(name, grid(1))
    high, low = ours(name, grid(10, 50)), ours(name, grid(10, 3))
    second = [ours(name, grid(100, p), 2) for p in (50, 3)]
    return [
        against_scipy(name, 10),
        at_most(f"{name}, 100 × 100 points to one", surface, point, MOST_FOR_SURFACE),
        at_most(f"{name}, p = 50 to p = 3", high, low, MOST_FOR_DIMENSION),
        at_most(f"{name}, the same for an IF2 surface", *second, MOST_FOR_DIMENSION),
    ]


if __name__ == "__main__":
    sys.exit(not all([met for name in PENALTIES for met in run(name)]))
