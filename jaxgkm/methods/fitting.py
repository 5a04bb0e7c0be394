"""The verbs that apply a method: `fit`, `fit_batch` and `objective`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgkm._numerics import checks, frames
from jaxgkm._numerics.batching import enough_for, map_chunks
from jaxgkm._numerics.devices import local_mesh, with_smaller_chunks
from jaxgkm._numerics.precision import concrete, is_traced, precise, transforming
from jaxgkm._numerics.quasi_random import replicates, spread
from jaxgkm._numerics.status import report, report_batch
from jaxgkm.distributions.base import Distribution
from jaxgkm.distributions.labels import NO_GROUP, as_groups, count_groups
from jaxgkm.distributions.sample import Sample, as_distribution
from jaxgkm.methods.base import Fit, Method, Solver, key_or_default, require_method
from jaxgkm.methods.batch import Batch

# A fit counts rows in 32 bits.
_MOST_ROWS = 200_000_000


@precise
def fit(method: Method, data: Any, key: PRNGKeyArray | None = None, init: Any = None) -> Fit:
    """Fit a method to a distribution or to data: its global optimum.

    The result is differentiable in the data and in the parameters of the model and the penalty.

    Args:
        method: What to fit.
        data: A distribution, a `Sample`, or an array or data frame of shape (n,) or (n, p).
        key: For the search's random starts; by default a fixed one.
        init: Centres, (k, p), or an earlier `Fit`, for one local run instead of the search.

    >>> from jaxgkm import GeneralizedKMeans, Normal
    >>> fit(GeneralizedKMeans(2), Normal(0, 1)).centers.round(4)
    array([[-0.7979],
           [ 0.7979]])
    >>> fit(GeneralizedKMeans(2), [1, 2, 3, 11, 12, 13]).labels
    array([0, 0, 0, 1, 1, 1], dtype=int32)
    """
    require_method("method", method)
    if isinstance(data, Sample) or not isinstance(data, Distribution):
        require_room_for("data", data.x if isinstance(data, Sample) else data, axes=1)
    F = as_distribution("data", data)
    if isinstance(init, Fit) and init.columns and F.columns and init.columns != F.columns:
        raise ValueError(f"init has the columns {init.columns}, but data has {F.columns}")
    centers, shapes = _unpacked(method, init)
    if centers is not None:
        centers = _as_centers("init", centers, method, F)
    init = (centers, *shapes) if shapes else centers
    if isinstance(F, Sample):
        return fitted(method, F, key, init)
    compute = partial(
        method._fit_distribution, F, None if key is None else checks.as_key(key), init
    )
    return _with_error(compute)._named(F.columns, F.group_names)


def fitted(method: Method, sample: Sample, key: Any, init: Any = None) -> Fit:
    """`fit` for rows that have been read."""
    require_method("method", method)
    if method.supervised:
        _require_rows_in_groups(method, sample)
    result = method._fit_sample(sample, key, init)
    report(result.status, "fit")
    return result._named(sample.columns, sample.group_names)


@precise
def fit_batch(
    method: Method,
    x: Any,
    key: PRNGKeyArray | None = None,
    init: Any = None,
    *,
    weights: Any = None,
    groups: Any = None,
    n_groups: int | None = None,
) -> Fit:
    """Fit each of R samples, an array (R, n) or (R, n, p) or a list of frames, on every core.

    It equals `vmap(fit)`, with one key for all. A bad sample fails alone, with NaN centres and its
    own `status`.

    Args:
        init: Centres for all the samples, (k, p), or for each, (R, k, p); or a `Fit` of either.
        weights: Frequencies for all the samples, (n,), or for each, (R, n).
        groups: For a discriminant rule, the rows' groups: (n,) or (R, n).
        n_groups: As for `Sample`.
    """
    require_method("method", method)
    require_room_for("x", x, axes=2)
    columns = frames.column_names(x[0]) if isinstance(x, list | tuple) and x else None
    if columns:
        x = [
            checks.as_real(f"x[{i}]", frames.by_name(f"x[{i}]", a, columns))
            for i, a in enumerate(x)
        ]
    x = checks.as_points("x", x, axes=2)
    (replicates, n), p = x.shape[:2], x[0, 0].size
    init, shapes = _unpacked(method, init)
    if init is not None:
        init = checks.finite("init", checks.as_real("init", frames.by_name("init", init, columns)))
        init = init[:, None] if p == 1 and init.ndim == 1 else init
        init = _for_each("init", init, replicates, (method.k, p))
    if shapes:
        tails = (method.k,), (method.k, p, p)
        init = init, *map(partial(_for_each, "init"), shapes, [replicates] * 2, tails, strict=True)
    if weights is not None:
        weights = checks.as_real("weights", weights)
        weights = checks.require("weights", weights, lambda w: ~(w < 0), "non-negative")
        weights = _for_each("weights", weights, replicates, (n,))
    groups, group_names = (None, None) if groups is None else as_groups(groups)
    if groups is not None:
        groups = _for_each("groups", groups, replicates, (n,))
    result = fit_each(method, Batch(x, weights, groups), key, init, count_groups(groups, n_groups))
    report_batch(result.status)
    return result._named(columns, group_names)


def fit_each(
    method: Method, batch: Batch, key: Any, init: Any = None, n_groups: int = 1, most: int = 0
) -> Fit:
    """`fit_batch` without its checks and warning. Calls with the same `most` share a program."""
    (replicates, n), p = batch.x.shape[:2], batch.x[0, 0].size
    solver = method._solver(n, p, batch.weights, n_groups)
    samples = batch.x, batch.weights, batch.groups if method.supervised else None, init
    mesh, shared = None if transforming() else local_mesh(), (solver, key_or_default(key))
    size = min(solver.chunk_size(n, p), enough_for(max(replicates, most), mesh.size if mesh else 1))
    in_chunks = partial(map_chunks, _fit_samples, shared, samples, of_samples=True, mesh=mesh)
    return with_smaller_chunks(in_chunks, size)


@precise
def objective(method: Method, centers: Any, F: Distribution | Any) -> Float[Array, ""]:
    """The method's criterion at any centres, of shape (k, p), under a distribution or data.

    Its derivatives in the centres include the mass that crosses the clusters' boundaries.
    """
    require_method("method", method)
    F = as_distribution("F", F)
    if method.supervised:
        raise ValueError("objective needs a method with a loss of its centres alone")
    return method._objective(_as_centers("centers", centers, method, F), F)


def _with_error(compute: Callable[[], Fit]) -> Fit:
    fits = replicates(compute) or [compute()]
    return fits[0] if len(fits) == 1 else replace(fits[0], error=spread([f.centers for f in fits]))


def _unpacked(method: Method, init: Any) -> tuple[Any, tuple]:
    """The centres of a start, and whatever else the method takes from it."""
    if init is not None and method.supervised:
        raise ValueError(f"{type(method).__name__} takes no init")
    return (init.centers, method._shapes_of(init)) if isinstance(init, Fit) else (init, ())


def _require_rows_in_groups(method: Method, F: Sample) -> None:
    """Raise, if it can be known now, for a group with no rows or a row with no group."""
    groups, weights = concrete(F.groups), True if F.weights is None else concrete(F.weights)
    if groups is None or weights is None:
        return
    counted, name = groups[np.broadcast_to(weights > 0, groups.shape)], type(method).__name__
    if (counted == NO_GROUP).any():
        raise ValueError(f"{name} needs a group for every row, but some have −1; drop those rows")
    seen = np.unique(counted)
    if len(seen) < F.n_groups:
        raise ValueError(
            f"group {np.setdiff1d(np.arange(len(seen) + 1), seen)[0]} has no rows; {name} needs"
            f" some in each of the {F.n_groups} groups, which are counted from 0"
        )


def _for_each(name: str, value: Any, replicates: int, shape: tuple[int, ...]) -> Any:
    if value.shape not in (shape, (replicates, *shape)):
        raise ValueError(
            f"{name} must have shape {shape} or {(replicates, *shape)}, but has shape {value.shape}"
        )
    return (jnp if is_traced(value) else np).broadcast_to(value, (replicates, *shape))


def _as_centers(name: str, centers: Any, method: Method, F: Distribution) -> Any:
    centers = F._locations(name, centers).reshape(-1, F.dimension)
    if len(centers) != method.k:
        raise ValueError(f"{name} must hold k = {method.k} centres, but holds {len(centers)}")
    return centers


def as_rows(data: Any, looping: str | None = None) -> Sample:
    """For a function that takes no model. If it is `looping` in Python, that is its name."""
    if isinstance(data, Distribution) and not isinstance(data, Sample):
        raise ValueError(f"data must be rows or a Sample, not a {type(data).__name__}")
    if looping:
        require_eager(looping, data)
    require_room_for("data", data.x if isinstance(data, Sample) else data, axes=1)
    sample: Any = as_distribution("data", data)
    return sample


def require_eager(name: str, *arguments: Any) -> None:
    if is_traced(arguments):
        raise ValueError(f"{name} runs its own loop, so it cannot be under jit, vmap or grad")


def require_room_for(name: str, data: Any, axes: int) -> None:
    """Refuse samples that are too large, before anything reads them."""
    shape = getattr(data, "shape", ())
    if len(shape) >= axes:
        itemsize = 4 if getattr(data, "dtype", None) == np.float32 else 8
        samples, n, p = math.prod(shape[: axes - 1]), shape[axes - 1], math.prod(shape[axes:])
        require_room(f"fitting {name} of shape {shape}", samples, n, p * itemsize)


def require_room(what: str, samples: int, n: int, row_bytes: int) -> None:
    if n > _MOST_ROWS:
        raise ValueError(f"a sample may have at most {_MOST_ROWS:,} rows, but n is {n:,}")
    # The data and its labels; then two copies of the sample in hand, and its rows' results.
    size = n * (samples * (row_bytes + 4) + 2 * row_bytes + 50)
    checks.require_memory(what, size, "fit a part of the data at a time, or use float32")


def _fit_samples(shared: tuple[Solver, PRNGKeyArray], chunk: tuple) -> Fit:
    (solver, key), (*samples, init) = shared, chunk
    return solver.fit_batch(Batch(*samples), key, init)
