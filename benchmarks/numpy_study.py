"""The peer for `simulate`: the paper's study in batched NumPy, written for speed.

It runs on two threads in cache-sized chunks, one draw and one sort serve both methods, and it
knows that the model is two unit normals. In float32 it stays in float32 throughout, which is
faster than the library's float64 sums and sometimes misses the best split.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.special import ndtr

CHUNK_VALUES = 2**16


def study(prior, outlier, eps, design, n, replicates, seed, dtype):
    """Errors of shape (replicates, methods, 2) for prior · N(−1, 1) + (1 − prior) · N(1, 1)."""
    size = max(1, CHUNK_VALUES // n)
    starts = range(0, replicates, size)
    errors = np.empty((replicates, 2, 2))

    def work(thread):
        rng = np.random.Generator(np.random.SFC64([seed, thread]))
        buffers = np.zeros((4, size, n + 1), dtype)
        for start in starts[thread::2]:
            rows = min(size, replicates - start)
            x, second = draw(rng, prior, outlier, eps, design, (rows, n), dtype)
            for method, cutoff in enumerate(cutoffs(x, *buffers[:, :rows])):
                training = np.count_nonzero((x > cutoff[:, None]) != second, axis=1) / n
                test = prior * ndtr(-1 - cutoff) + (1 - prior) * ndtr(cutoff - 1)
                errors[start : start + rows, method] = np.stack([training, test], axis=1)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    return errors


def draw(rng, prior, outlier, eps, design, shape, dtype):
    """Rows in the order outliers, first group, second group, so no row needs a random label."""
    rows, n = shape
    x = rng.standard_normal(shape, dtype)
    index = np.arange(n, dtype=np.int16)
    if design == "fixed":
        second = index >= round(prior * n)
        x += np.where(second, 1, -1).astype(dtype)
        x[:, : round(eps * n)] = outlier
        return x, second
    shares = [eps, (1 - eps) * prior, (1 - eps) * (1 - prior)]
    counts = rng.multinomial(n, shares, size=rows).astype(np.int16)
    second = index >= n - counts[:, 2:]
    x += 2 * second.view(np.int8) - 1
    most = counts[:, 0].max()
    np.copyto(x[:, :most], outlier, where=index[:most] < counts[:, :1])
    return x, second


def cutoffs(x, ordered, sums, gain, spare):
    """The exact 2-means and 2-medians cut-offs of each row of x."""
    rows, n = np.arange(len(x)), x.shape[1]
    ordered = ordered[:, :n]
    ordered[...] = x
    ordered.sort(axis=1)
    np.cumsum(ordered, axis=1, out=sums[:, 1:])
    gain, left, total = gain[:, : n - 1], sums[:, 1:n], sums[:, n:]

    size = np.arange(1, n, dtype=x.dtype)
    np.multiply(total, size / n, out=gain)
    gain -= left
    gain *= 1 / np.sqrt(size * (n - size))
    m = gain.argmax(axis=1) + 1
    means = (sums[rows, m] / m + (total[:, 0] - sums[rows, m]) / (n - m)) / 2

    # With H(j) = (S(⌊j/2⌋) + S(⌈j/2⌉))/2, the gain of split m is H(m) + H(n + m) − S(m).
    between = spare[:, :n]
    np.add(sums[:, :-1], sums[:, 1:], out=between)
    between *= 0.5
    for first in (1, 2):
        out = gain[:, first - 1 :: 2]
        terms = [
            (between if j % 2 else sums)[:, j // 2 :][:, : out.shape[1]] for j in (first, n + first)
        ]
        np.add(*terms, out=out)
    gain -= left
    m = gain.argmax(axis=1) + 1
    middles = (m - 1) // 2, m // 2, (n + m - 1) // 2, (n + m) // 2
    return means, sum(ordered[rows, middle] for middle in middles) / 4
