"""The verbs that apply a method: `fit`, `fit_batch` and `objective`."""

from typing import Any

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgkm._numerics import checks
from jaxgkm._numerics.batching import chunk_size, map_chunks
from jaxgkm._numerics.precision import precise, prepared, run_now
from jaxgkm._numerics.status import report, report_batch
from jaxgkm.distributions.base import Distribution, Sample, as_distribution
from jaxgkm.methods.base import Fit, Method, require_method
from jaxgkm.methods.batch import Batch

# A fit holds some 50 bytes for each row, and counts rows in 32 bits.
_MOST_ROWS = 200_000_000


@precise
def fit(method: Method, data: Any, key: PRNGKeyArray | None = None, init: Any = None) -> Fit:
    """Fit a method to a distribution or to data: its global optimum.

    The result is differentiable in the data and in the parameters of the model and the penalty.

    Args:
        method: What to fit.
        data: A distribution, a `Sample`, or an array or data frame of shape (n,) or (n, p).
        key: For the search's random starts; by default a fixed one.
        init: Centres, (k, p), for one local run on a distribution instead of the search.

    >>> from jaxgkm import GeneralizedKMeans, Normal
    >>> fit(GeneralizedKMeans(2), Normal(0, 1)).centers.round(4)
    array([[-0.7979],
           [ 0.7979]])
    >>> fit(GeneralizedKMeans(2), [1, 2, 3, 11, 12, 13]).labels
    array([0, 0, 0, 1, 1, 1], dtype=int32)
    """
    require_method("method", method)
    F = as_distribution("data", data)
    if init is not None:
        init = _as_centers("init", init, method, F)
        if F._unperturbed.is_discrete:
            raise NotImplementedError("init is not supported on data, whose fit is exact")
    if F._unperturbed.is_discrete:
        _require_line("data", F.dimension)
    if not isinstance(F, Sample):
        return method._fit_distribution(F, None if key is None else checks.as_key(key), init)
    require_rows(len(F.x), method)
    result = run_now(_fit_sample, prepared(method), F.x, F.weights)
    report(result.status, "fit")
    return result


@precise
def fit_batch(method: Method, x: Any, key: PRNGKeyArray | None = None) -> Fit:
    """Fit each of R samples, given as an array (R, n) or (R, n, 1), on every core.

    It equals `vmap(fit)`. A bad sample fails alone, with NaN centres and its own `status`.
    """
    require_method("method", method)
    x = checks.as_points("x", x, axes=2)
    _require_line("x", x[0, 0].size)
    replicates, n = x.shape
    require_rows(n, method)
    # Each chunk is a call of its own here, so they are larger than a study's.
    size = min(chunk_size(n, 2**17), 1 << (replicates - 1).bit_length())
    result = map_chunks(_fit_samples, prepared(method), x, size)
    report_batch(result.status)
    return result


@precise
def objective(method: Method, centers: Any, F: Distribution | Any) -> Float[Array, ""]:
    """The method's criterion at any centres, of shape (k, p), under a distribution or data.

    Its derivatives in the centres include the mass that crosses the clusters' boundaries.
    """
    require_method("method", method)
    F = as_distribution("F", F)
    return method._objective(_as_centers("centers", centers, method, F), F)


def _require_line(name: str, p: int) -> None:
    if p > 1:
        raise NotImplementedError(f"{name} has {p} columns, and data is only fitted on the line")


def _as_centers(name: str, centers: Any, method: Method, F: Distribution) -> Any:
    centers = checks.as_locations(name, centers, F.dimension).reshape(-1, F.dimension)
    if len(centers) != method.k:
        raise ValueError(f"{name} must hold k = {method.k} centres, but holds {len(centers)}")
    return centers


def require_rows(n: int, method: Method) -> None:
    if n > _MOST_ROWS:
        raise ValueError(f"a sample may have at most {_MOST_ROWS:,} rows, but n is {n:,}")
    if n < method.k:
        raise ValueError(f"a sample of n = {n} rows has fewer distinct values than k = {method.k}")


def _fit_samples(method: Method, x: Array) -> Fit:
    return method._fit_batch(Batch(x))


@jax.jit
def _fit_sample(method: Method, x: Array, weights: Array | None) -> Fit:
    batch = Batch(x[None], None if weights is None else weights[None])
    return jax.tree.map(lambda leaf: leaf[0], method._fit_batch(batch))
