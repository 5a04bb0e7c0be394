"""The compiled step of a study: draw a chunk of samples, fit every method, and score it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxgkm._numerics.precision import ONE_CORE_EACH, prepared
from jaxgkm._numerics.sorting import materialized
from jaxgkm._numerics.staging import Staged
from jaxgkm._numerics.status import failed, nan_where
from jaxgkm.distributions import Sample
from jaxgkm.distributions.drawing import draw, uniform
from jaxgkm.distributions.measure import Measure
from jaxgkm.error_rates import groups_in_order, misclassified
from jaxgkm.methods import Fit, Method
from jaxgkm.methods.batch import Batch
from jaxgkm.rules import midpoints
from jaxgkm.simulation.scenario import Scenario, Source

Statistic = Callable[[Fit, Sample], Array]

BUILT_IN = ("training_error", "test_error")
# One call runs up to this many chunks, which spreads the cost of calling and of fresh memory.
MOST_CHUNKS = 16


def stage(statistic: Statistic, name: str, n: int, k: int) -> Staged:
    """Trace a user's statistic on the fit and the sample of one replicate."""

    def blank() -> tuple[Fit, Sample]:
        x, labels = jnp.zeros(n), jnp.zeros(n, np.int32)
        return Fit(x[:k, None], x[0], labels, labels[0]), Sample(x, groups=labels, n_groups=k)

    def one_number(fit: Fit, sample: Sample) -> Array:
        value = jnp.asarray(statistic(fit, sample), np.float64)
        if value.size != 1:
            raise ValueError(f"statistic {name!r} must be one number, not shape {value.shape}")
        return value.reshape(())

    return Staged(one_number, *jax.eval_shape(blank), owner=statistic)


def stepper(
    methods: Sequence[Method],
    statistics: Sequence[Staged],
    scenario: Scenario,
    n: int,
    key: PRNGKeyArray,
    size: int,
    dtype: np.dtype,
) -> Callable[[range], np.ndarray]:
    """Return a function from up to `MOST_CHUNKS` chunks of replicates to their statistics."""
    source, fits_float32 = scenario._source(n, max(method.k for method in methods))
    dtype = dtype if fits_float32 else np.dtype(np.float64)
    # Flattened once, since a step takes only milliseconds.
    leaves, form = jax.tree.flatten((prepared((methods, statistics)), source, key))

    def step(replicates: range) -> np.ndarray:
        span = np.array([replicates.start, -(-len(replicates) // size)], np.uint32)
        return np.asarray(_step(leaves, span, form, n, size, dtype))[..., : len(replicates)]

    return step


class _Plan(NamedTuple):
    """What every chunk of a scenario shares. Positions are measured from `origin`."""

    origin: Float[Array, ""]
    strata: list[Measure]  # each group, and then the outliers
    clusters: Int[Array, " strata"]  # the cluster that each stratum's rows should join
    groups: Int[Array, " k"]  # the group of each cluster
    starts: Float[Array, " n"]  # each row's slice of the strata
    widths: Float[Array, " n"]
    test: list[Measure]
    test_groups: Int[Array, " k"]


def _plan(source: Source, n: int) -> _Plan:
    k = len(source.shares) - 1
    origin, strata = source.strata()
    groups = groups_in_order(source.F, k)
    clusters = jnp.argsort(groups).astype(np.int32)
    test = [source.test._measure(group).shifted(-origin) for group in range(k)]
    return _Plan(
        origin,
        strata,
        jnp.append(clusters, clusters[source.group]),
        groups,
        *source.slices(n),
        test,
        groups_in_order(source.test, k),
    )


@partial(jax.jit, static_argnums=(2, 3, 4, 5), compiler_options=ONE_CORE_EACH)
def _step(
    leaves: list, span: Array, form: PyTreeDef, n: int, size: int, dtype: np.dtype
) -> Float[Array, "methods statistics replicates"]:
    (methods, statistics), source, key = jax.tree.unflatten(form, leaves)
    plan = materialized(_plan(source, n))
    keys = jax.random.split(key)
    first, chunks = span

    def run(chunk: Array, results: Array) -> Array:
        replicates = first + chunk * size + jnp.arange(size, dtype=np.uint32)
        x, clusters = _draw(plan, keys, replicates, dtype)
        batch = Batch(x)
        fits = [method._fit_batch(batch) for method in methods]
        scores = jnp.stack([_score(fit, x, clusters, plan, statistics) for fit in fits])
        return lax.dynamic_update_slice_in_dim(results, scores, chunk * size, axis=2)

    results = jnp.zeros((len(methods), len(BUILT_IN) + len(statistics), MOST_CHUNKS * size))
    return lax.fori_loop(np.uint32(0), chunks, run, results)


def _draw(
    plan: _Plan, keys: PRNGKeyArray, replicates: Array, dtype: np.dtype
) -> tuple[Float[Array, "R n"], Int[Array, "R n"]]:
    """Each replicate's rows, and the cluster that each row should join."""
    n = len(plan.starts)

    def uniforms(key: PRNGKeyArray) -> Array:
        # A 64-bit word costs no more than a 32-bit one, so each serves two rows.
        def words(replicate: Array) -> Array:
            return jax.random.bits(jax.random.fold_in(key, replicate), (-(-n // 2),), np.uint64)

        halves = lax.bitcast_convert_type(jax.vmap(words)(replicates), np.uint32)
        return uniform(materialized(halves).reshape(len(replicates), -1)[:, :n])

    u = plan.starts[None] + plan.widths[None] * uniforms(keys[0])
    x, clusters = draw(plan.strata, plan.clusters, u, uniforms(keys[1]), np.float32)
    return materialized((x.astype(dtype), clusters))


def _score(
    fit: Fit, x: Array, clusters: Array, plan: _Plan, statistics: list[Staged]
) -> Float[Array, "statistics R"]:
    def test_error(centers: Array) -> Array:
        cutoffs = midpoints(centers[:, 0].astype(np.float64))
        masses = jnp.stack([group.between(cutoffs) for group in plan.test])
        return misclassified(masses, plan.test_groups)

    def users(fit: Fit, x: Array, clusters: Array) -> list[Array]:
        fit = eqx.tree_at(lambda fit: fit.centers, fit, fit.centers + plan.origin)
        sample = Sample(x + plan.origin, groups=plan.groups[clusters], n_groups=len(plan.groups))
        return [statistic(fit, sample) for statistic in statistics]

    n = x.shape[1]
    # Floats are summed faster than integers, and float32 counts exactly up to 2²⁴.
    wrong = (
        jnp.asarray(fit.labels != clusters)
        .astype(np.float32 if n <= 2**24 else np.float64)
        .sum(axis=1)
    )
    built_in = [wrong.astype(np.float64) / n, jax.vmap(test_error)(fit.centers)]
    values = jnp.stack(built_in + jax.vmap(users)(fit, x, clusters))
    return nan_where(failed(fit.status)[None], values)
