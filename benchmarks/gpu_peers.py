"""The peers on a GPU: each job batched for speed, and written once for PyTorch and CuPy.

They take and return NumPy arrays, as the library does. They keep float32 wherever the data has it,
know the model and p = 2 in advance, and check nothing.
"""

import math
from types import SimpleNamespace

import numpy as np


def pytorch(device="cuda"):
    import torch

    return SimpleNamespace(
        xp=torch,
        put=lambda a: torch.as_tensor(a, device=device),
        get=lambda a: a.cpu().numpy(),
        normal=lambda *shape: torch.randn(shape, device=device),
        integers=lambda high, *shape: torch.randint(high, shape, device=device),
        sort=lambda a: a.sort().values,
        kth=lambda a, k: a.kthvalue(k, keepdim=True).values,
        take=torch.take_along_dim,
        ndtr=torch.special.ndtr,
        cast=lambda a, name: a.to(getattr(torch, name)),
        release=torch.cuda.empty_cache,
    )


def cupy():
    import cupy
    from cupyx.scipy.special import ndtr

    rng = cupy.random.RandomState(0)
    return SimpleNamespace(
        xp=cupy,
        put=cupy.asarray,
        get=cupy.asnumpy,
        normal=lambda *shape: rng.standard_normal(shape, cupy.float32),
        integers=lambda high, *shape: rng.randint(high, size=shape),
        sort=cupy.sort,
        kth=lambda a, k: cupy.sort(a)[..., k - 1 : k],
        take=cupy.take_along_axis,
        ndtr=ndtr,
        cast=lambda a, name: a.astype(name),
        release=cupy.get_default_memory_pool().free_all_blocks,
    )


def study(lib, prior, outlier, eps, n, replicates, size=2**17):
    """The mean errors, (methods, 2), of 2-means and 2-medians in the fixed design."""
    xp, second = lib.xp, lib.put(np.arange(n) >= round(prior * n))
    shift, m = 2 * lib.cast(second, "float32") - 1, np.arange(1, n)
    shares, scales = (lib.put(a.astype("f4")) for a in (m / n, (m * (n - m)) ** -0.5))
    halves = [lib.put(j // 2) for j in (m, m + 1, n + m, n + m + 1)]
    zeros, total = lib.put(np.zeros((size, 1), "f4")), 0
    for start in range(0, replicates, size):
        x = lib.normal(min(size, replicates - start), n)
        x += shift
        x[:, : round(eps * n)] = outlier
        ordered = lib.sort(x)
        sums = xp.concatenate([zeros[: len(x)], ordered.cumsum(1)], 1)
        left, whole = sums[:, 1:n], sums[:, n:]

        m = ((whole * shares - left) * scales).argmax(1)[:, None] + 1
        below = lib.take(sums, m, 1)
        means = (below / m + (whole - below) / (n - m)) / 2
        gain = sums[:, halves[0]]
        for half in halves[1:]:
            gain += sums[:, half]
        m = (gain - 2 * left).argmax(1)[:, None] + 1
        middles = xp.concatenate([m - 1, m, n + m - 1, n + m], 1) // 2
        errors = []
        for cutoff in means, lib.take(ordered, middles, 1).mean(1)[:, None]:
            test = prior * lib.ndtr(-1 - cutoff) + (1 - prior) * lib.ndtr(cutoff - 1)
            errors += [((x > cutoff) != second).sum() / n, test.sum()]
        total = total + xp.stack([lib.cast(error, "float64") for error in errors])
    return lib.get(total).reshape(2, 2) / replicates


def _rows(lib, x, *shape):
    """Random rows of each sample."""
    index = lib.integers(x.shape[1], len(x), math.prod(shape), 1)
    return lib.take(x, index, 1).reshape(len(x), *shape, -1)


def _products(coefficients, features):
    """(R, starts, k, f) by (R, n, f), as one product for each sample."""
    samples, starts, k, f = coefficients.shape
    return (coefficients.reshape(samples, -1, f) @ features.swapaxes(1, 2)).reshape(
        samples, starts, k, -1
    )


def _sums(lib, members, features):
    samples, starts, k, n = members.shape
    weights = lib.cast(members, "float32").reshape(samples, -1, n)
    return (weights @ features).reshape(samples, starts, k, -1)


def k_means(lib, x, k, starts, tol=1e-5):
    """Centres and labels, by Lloyd's steps from random rows. A finished sample is dropped."""
    xp, x = lib.xp, lib.put(x)
    features = xp.concatenate([x, xp.ones_like(x[..., :1])], 2)
    centers, live = _rows(lib, x, starts, k), lib.put(np.arange(len(x)))
    sizes, objective = (
        (x * x).sum((1, 2))[:, None],
        lib.put(np.full((len(x), starts), np.inf, "f4")),
    )

    def scores(t, rows):
        return _products(xp.concatenate([-2 * t, (t * t).sum(3)[..., None]], 3), rows)

    while len(live):
        rows = features[live]
        each = scores(centers[live], rows)
        least = xp.amin(each, 2)
        sums = _sums(lib, each == least[:, :, None], rows)
        centers[live] = sums[..., :-1] / sums[..., -1:].clip(1, None)
        value = least.sum(2) + sizes[live]
        falling = (objective[live] - value > tol * value).any(1)
        objective[live], live = value, live[falling]
    best = lib.take(centers, objective.argmin(1)[:, None, None, None], 1)
    return lib.get(best[:, 0]), lib.get(lib.cast(scores(best, features)[:, 0].argmin(1), "int32"))


def _restricted(xp, values, shares, factor):
    """The eigenvalues, clipped to the best [m, factor · m] (Fritz and others, 2013)."""
    flat = values.reshape(*values.shape[:2], -1)
    d, w = values[:, :, None], shares[:, :, None, :, None]
    ends = xp.concatenate([flat, flat / factor], 2)[..., None, None]
    ends = xp.concatenate([ends * 1.0001, ends * 0.9999], 2)
    low, high = d < ends, d > factor * ends
    m = (w * (d * low + d * high / factor)).sum((3, 4)) / (w * (low | high)).sum((3, 4)).clip(
        1e-9, None
    )
    m = xp.where(m > 0, m, ends[..., 0, 0])[..., None, None]
    clipped = xp.minimum(xp.maximum(d, m), factor * m)
    costs = (w * (xp.log(clipped) + d / clipped)).sum((3, 4))
    return clipped, costs.argmin(2)[..., None, None, None]


def tclust(lib, x, k, alpha, factor, starts, kept=5):
    """The mean log-likelihood and labels: 3 steps from each start, and 20 from the best few."""
    xp, x = lib.xp, lib.put(x)
    u, v, h = x[..., 0], x[..., 1], math.ceil(x.shape[1] * (1 - alpha))
    features = xp.stack([xp.ones_like(u), u, v, u * u, u * v, v * v], 2)

    def step(sums):
        count = sums[..., 0].clip(1e-6, None)
        shares = count / count.sum(2)[..., None]
        mu, mv, uu, uv, vv = (sums[..., j] / count for j in range(1, 6))
        uu, uv, vv = uu - mu * mu, uv - mu * mv, vv - mv * mv
        middle, gap = (uu + vv) / 2, xp.hypot((uu - vv) / 2, uv).clip(1e-9, None)
        values = xp.stack([middle + gap, middle - gap], 3).clip(1e-6, None)
        values = lib.take(*_restricted(xp, values, shares, factor), 2)[:, :, 0]
        first, second = 1 / values[..., 0], 1 / values[..., 1]
        mean, tilt = (first + second) / 2, (first - second) / 2 / gap
        a, b, c = mean + tilt * (uu - vv) / 2, tilt * uv, mean - tilt * (uu - vv) / 2
        pu, pv = a * mu + b * mv, b * mu + c * mv
        offset = pu * mu + pv * mv - xp.log(first * second * shares * shares)
        costs = _products(xp.stack([offset, -2 * pu, -2 * pv, a, 2 * b, c], 3), features)
        least = xp.amin(costs, 2)
        edge = lib.kth(least, h)
        members = costs == xp.minimum(least, edge)[:, :, None]
        cost = (xp.minimum(least, edge).sum(2) - (x.shape[1] - h) * edge[..., 0]) / h
        return _sums(lib, members, features), cost, members

    sums = _rows(lib, features, starts, k, 3).sum(3)
    for steps, count in (3, kept), (20, 1):
        for _ in range(steps):
            sums, cost, _ = step(sums)
        sums = lib.take(sums, xp.argsort(cost, 1)[:, :count, None, None], 1)
    _, cost, members = step(sums)
    labels = (members[:, 0] * lib.put(np.arange(1, k + 1, dtype="i4"))[:, None]).sum(1) - 1
    return -lib.get(cost[:, 0]) / 2 - math.log(2 * math.pi), lib.get(lib.cast(labels, "int32"))


def influence(lib, prior, mean, points, h=1e-4, reach=9.0):
    """Of the test error of 2-means in the plane, by central differences and chord steps.

    Each cell is integrated on 32 × 32 Gauss nodes, in a frame that faces the moving boundary.
    """
    xp, x = lib.xp, lib.put(points)
    nodes, weights = map(lib.put, np.polynomial.legendre.leggauss(32))

    def equations(t, x, eps):
        gaps = xp.flip(t, (1,)) - t
        half = xp.sqrt((gaps * gaps).sum(2))[..., None] / 2
        ahead = gaps / (2 * half)
        aside = xp.stack([-ahead[..., 1], ahead[..., 0]], 2)
        along, across = (half - reach) / 2 + (half + reach) / 2 * nodes, reach * nodes
        u, v = (
            (t[..., q, None] + ahead[..., q, None] * along)[..., None]
            + aside[..., q, None, None] * across
            for q in (0, 1)
        )
        odds = xp.exp(mean * u)
        density = xp.exp(-0.5 * (u * u + v * v)) * (prior / odds + (1 - prior) * odds)
        forward = ((density @ weights) * along) @ weights
        sideways = (density @ (weights * across)) @ weights
        scale = (half + reach) * reach * math.exp(-(mean**2) / 2) / (4 * math.pi)
        clean = scale * (forward[..., None] * ahead + sideways[..., None] * aside)
        pull = x[:, None] - t
        own = (pull * ahead).sum(2)[..., None] < half
        return ((1 - eps) * clean + eps * own * pull).reshape(-1, 4)

    def inverse_jacobian(t):
        values = equations(t + lib.put(1e-5 * np.eye(5, 4).reshape(5, 2, 2)), x[:1], 0)
        return lib.put(np.linalg.inv(lib.get(values[:4] - values[4]) / 1e-5))

    def solve(t, x, eps, inverse):
        while abs(step := (equations(t, x, eps) @ inverse).reshape(-1, 2, 2)).max() > 1e-7:
            t = t - step
        return t - step

    def error(t):
        normal = t[:, 1] - t[:, 0]
        normal = normal / xp.sqrt((normal * normal).sum(1))[:, None]
        depth, lead = (normal * t.mean(1)).sum(1), mean * normal[:, 0]
        return prior * lib.ndtr(-lead - depth) + (1 - prior) * lib.ndtr(depth - lead)

    start = lib.put(np.array([[[-mean, 0], [mean, 0]]]))
    clean = solve(start, x[:1], 0, inverse_jacobian(start))
    inverse = inverse_jacobian(clean)
    up, down = (error(solve(clean, x, eps, inverse)) for eps in (h, -h))
    return lib.get((up - down) / (2 * h))
