"""Independent answers, from SciPy and from brute force."""

import numpy as np
from scipy import integrate, optimize, stats

import jaxgkm as gkm


def scipy_parts(F, weight=1.0):
    """F as a list of (weight, a SciPy distribution or a point)."""
    match F:
        case gkm.Normal():
            return [(weight, stats.norm(F.loc, F.scale))]
        case gkm.StudentT():
            return [(weight, stats.t(F.df, F.loc, F.scale))]
        case gkm.LogNormal():
            return [(weight, stats.lognorm(F.sdlog, F.shift, np.exp(F.meanlog)))]
        case gkm.Sample():
            counts = np.ones(len(F.x)) if F.weights is None else F.weights
            return list(zip(weight * counts / counts.sum(), F.x, strict=True))
        case gkm.Mixture():
            pairs = zip(F.components, F.weights, strict=True)
            return [part for C, w in pairs for part in scipy_parts(C, weight * w)]
    return scipy_parts(F.clean, weight * (1 - F.eps)) + scipy_parts(F.outliers, weight * F.eps)


def cdf(F, x):
    return sum(w * (law <= x if np.isscalar(law) else law.cdf(x)) for w, law in scipy_parts(F))


def expectation(F, f, breaks=()):
    """By adaptive quadrature; f takes arrays."""
    total = 0.0
    for weight, law in scipy_parts(F):
        if np.isscalar(law):
            total += weight * f(law)
            continue
        low, high = law.support()
        inner = np.clip([*breaks, *law.ppf([1e-4, 0.5, 1 - 1e-4])], low, high)
        ends = np.unique([low, *inner, high])
        pieces = integrate.tanhsinh(
            lambda y, d=law: f(y) * d.pdf(y), ends[:-1], ends[1:], rtol=1e-13
        )
        total += weight * pieces.integral.sum()
    return total


def objective(F, omega, t, kinks=()):
    breaks = [*t, np.mean(t), *(c + s * kink for c in t for kink in kinks for s in (-1, 1))]
    return expectation(F, lambda y: omega(np.minimum(abs(y - t[0]), abs(y - t[1]))), breaks)


def rough_optimum(F, omega):
    """The best of many Nelder–Mead runs on a fine grid of quantiles, started at atoms too."""
    levels = (np.arange(1500) + 0.5) / 1500
    parts = [
        (w, np.array([law]) if np.isscalar(law) else law.ppf(levels)) for w, law in scipy_parts(F)
    ]
    x = np.concatenate([points for _, points in parts])
    weights = np.concatenate([np.full(len(points), w / len(points)) for w, points in parts])
    sites = np.unique(np.concatenate([np.quantile(points, [0.2, 0.8]) for _, points in parts]))

    def rough(t):
        return weights @ omega(np.minimum(abs(x - t[0]), abs(x - t[1])))

    starts = [(a, b) for a in sites for b in sites if a < b]
    runs = [optimize.minimize(rough, t, method="Nelder-Mead", tol=1e-5) for t in starts]
    return np.sort(min(runs, key=lambda run: run.fun).x)


def least_cost(x, power, weights=None):
    """The least mean of |x − centre|^power over every way to put the rows in two clusters."""
    weights = np.ones(len(x)) if weights is None else weights

    def cost(member):
        y, w = x[member], weights[member]
        if not w.sum():
            return 0.0
        candidates = y if power == 1 else [w @ y / w.sum()]
        return min(w @ abs(y - center) ** power for center in candidates)

    masks = (np.arange(2 ** (len(x) - 1))[:, None] >> np.arange(len(x))) % 2 == 1
    return min(cost(mask) + cost(~mask) for mask in masks) / weights.sum()


def derivative(f, at, h):
    """A central difference of fourth order."""
    return (8 * (f(at + h) - f(at - h)) - (f(at + 2 * h) - f(at - 2 * h))) / (12 * h)
