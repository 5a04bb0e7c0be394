"""Independent answers, from SciPy and from brute force."""

from functools import cache
from itertools import combinations, pairwise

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


def least_cost_of_runs(x, k, power, trimmed=0, weights=None):
    """The least total cost on the line, over every set to trim and every way to cut the rest."""
    order = np.argsort(x)
    x, weights = x[order], np.ones(len(x)) if weights is None else weights[order]

    @cache
    def cost(rows):
        y, w = x[list(rows)], weights[list(rows)]
        y = y - y[0]
        centers = y if power == 1 or not w.sum() else [w @ y / w.sum()]
        return min(w @ abs(y - center) ** power for center in centers)

    return min(
        sum(cost(kept[i:j]) for i, j in pairwise((0, *cuts, len(kept))))
        for kept in combinations(range(len(x)), len(x) - trimmed)
        for cuts in combinations(range(1, len(kept)), k - 1)
    )


def least_cost_by_table(x, k, power, trimmed=0):
    """The same from the plain recurrence, which tries every cut."""
    x, n = np.sort(x), len(x)
    costs = np.full((n + 1, n + 1), np.inf)
    for i, j in combinations(range(n + 1), 2):
        y = x[i:j]
        center = y.mean() if power == 2 else y[len(y) // 2]
        costs[i, j] = (abs(y - center) ** power).sum()
    least = np.where(np.eye(trimmed + 1, n + 1), 0.0, np.inf)
    for _ in range(k):
        least = (least[:, :, None] + costs).min(axis=1)
        for t in range(1, trimmed + 1):
            least[t, 1:] = np.minimum(least[t, 1:], least[t - 1, :-1])
    return least[-1, -1]


def distances(x, centers):
    x, centers = (np.asarray(a, float).reshape(len(a), -1) for a in (x, centers))
    return np.linalg.norm(x[:, None] - centers, axis=2)


def mean_penalty(x, centers, omega=np.square, trimmed=0):
    return np.sort(omega(distances(x, centers).min(axis=1)))[: len(x) - trimmed].mean()


def optimised(x, k, omega, trimmed=0, starts=8):
    """The best of BFGS from random rows, finished by Nelder and Mead's method."""
    rng = np.random.default_rng(0)

    def objective(t):
        return mean_penalty(x, t.reshape(k, -1), omega, trimmed)

    firsts = (rng.choice(x, k, replace=False).ravel() + 0.01 for _ in range(starts))
    best = min((optimize.minimize(objective, t) for t in firsts), key=lambda run: run.fun)
    best = optimize.minimize(objective, best.x, method="Nelder-Mead", tol=1e-10)
    centers = best.x.reshape(k, -1)
    return centers[centers[:, 0].argsort()], best.fun


def lloyd(x, centers, steps, trimmed=0):
    x = np.asarray(x, float)
    for _ in range(steps):
        table = distances(x, centers)
        kept = table.min(axis=1).argsort()[: len(x) - trimmed]
        rows, labels = x[kept], table[kept].argmin(axis=1)
        centers = np.stack([rows[labels == j].mean(axis=0) for j in range(len(centers))])
    return centers


def consistency_factor(p, share):
    return share / stats.chi2.cdf(stats.chi2.ppf(share, p), p + 2)


def log_densities(fit, x):
    """log w_j φ_j(x), with a column for each cluster."""
    laws = map(stats.multivariate_normal, fit.centers, fit.covariances, strict=True)
    return np.log(fit.weights) + np.column_stack([law.logpdf(x) for law in laws])


def meets_restriction(method, fit):
    values, slack = np.linalg.eigvalsh(fit.covariances), 1 + 1e-9
    if method.restriction == "eigen":
        return values.max() <= method.restr_factor * values.min() * slack
    volumes, shapes = values.prod(axis=1), values[:, -1] / values[:, 0]
    return volumes.max() <= method.restr_factor * volumes.min() * slack and (
        shapes.max() <= (method.shape_factor or np.inf) * slack
    )
