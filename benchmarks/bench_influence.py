"""A 200-point influence curve of the test error, against finite differences with SciPy.

The peer re-solves the score equations with `quad` and `root` at two values of ε for each point,
from the clean optimum and so with no search. Its density is plain `math`, not `scipy.stats`.
"""

import math
import sys
from functools import partial

import numpy as np
from scipy.integrate import quad
from scipy.optimize import root
from scipy.special import ndtr
from timing import compare

import jaxgkm as gkm

TARGET = 50.0
PRIOR, REACH = 0.3, 10.0
F = gkm.Mixture([gkm.Normal(-1, 1), gkm.Normal(1, 1)], [PRIOR, 1 - PRIOR])
X = np.linspace(-4, 4, 200)
# Each penalty, with ω(z) and the distances at which that has a kink or a jump.
PENALTIES = {
    "r²": (gkm.penalties.Squared(), lambda z: 2 * z, []),
    "r": (gkm.penalties.Absolute(), lambda z: math.copysign(1, z), [0]),
    "Huber": (gkm.penalties.Huber(1.0), lambda z: max(-1, min(1, z)), [-1, 1]),
    "Cauchy": (gkm.penalties.Cauchy(1.0), lambda z: 2 * z / (1 + z * z), []),
}


def density(y):
    both = PRIOR * math.exp(-((y + 1) ** 2) / 2) + (1 - PRIOR) * math.exp(-((y - 1) ** 2) / 2)
    return both * 0.3989422804014327


def solve(omega, kinks, start, x, eps):
    def score(center, low, high):
        points = [center + kink for kink in kinks if low < center + kink < high] or None
        clean = quad(lambda y: omega(y - center) * density(y), low, high, points=points)[0]
        return (1 - eps) * clean + eps * omega(x - center) * (low < x <= high)

    def equations(t):
        cutoff = (t[0] + t[1]) / 2
        return [score(t[0], -REACH, cutoff), score(t[1], cutoff, REACH)]

    return root(equations, start).x


def by_differences(omega, kinks, order, h=1e-4):
    def error(t):
        return PRIOR * ndtr(-1 - t.mean()) + (1 - PRIOR) * ndtr(t.mean() - 1)

    clean = solve(omega, kinks, [-1.0, 1.0], 0.0, 0.0)
    up, down = (np.array([error(solve(omega, kinks, clean, x, e)) for x in X]) for e in (h, -h))
    return (up - down) / (2 * h) if order == 1 else (up - 2 * error(clean) + down) / h**2


def run(name, order):
    penalty, omega, kinks = PENALTIES[name]
    method = gkm.GeneralizedKMeans(2, penalty)
    ours = partial(gkm.influence, lambda G: gkm.error_rate(gkm.fit(method, G), F), F, X, order)
    peer = partial(by_differences, omega, kinks, order)
    met = compare(f"{name}, order {order}", ours, peer, TARGET)
    assert np.median(abs(ours() - peer())) < 1e-3
    return met


if __name__ == "__main__":
    sys.exit(not all([run(name, order) for name in PENALTIES for order in (1, 2)]))
