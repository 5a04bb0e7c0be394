"""The compiled step of a study: draw a chunk of samples, fit every method, and score it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxgkm._numerics.precision import compiled, prepared
from jaxgkm._numerics.sorting import materialized
from jaxgkm._numerics.staging import Staged
from jaxgkm._numerics.status import failed, nan_where
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.distributions.drawing import draw, uniform
from jaxgkm.distributions.measure import Measure
from jaxgkm.error_rates import groups_in_order, misclassified
from jaxgkm.methods import Fit, Method
from jaxgkm.methods.batch import Batch
from jaxgkm.rules import midpoints
from jaxgkm.simulation.scenario import Scenario

Statistic = Callable[[Fit, Sample], Array]

BUILT_IN = ("training_error", "test_error")


class Plan(NamedTuple):
    """A scenario as arrays, so that all scenarios of one form share a program."""

    strata: list[Measure]  # each group and then the outliers, measured from the origin
    clusters: Int[Array, " strata"]  # the cluster that each stratum's rows should join
    groups: Int[Array, " k"]  # the group of each cluster
    starts: Float[Array, " n"]
    widths: Float[Array, " n"]
    test: list[Measure]
    test_groups: Int[Array, " k"]
    origin: Float[Array, ""]


def plan(scenario: Scenario, n: int, k: int) -> tuple[Plan, bool]:
    """The plan, and whether float32 can hold its rows without losing accuracy."""
    models = scenario.F, scenario.outlier, scenario.test
    strata, test, groups, test_groups, origin, compact = jax.device_get(_measures(*models, k=k))
    totals = np.array([sum(w.sum() for w, _ in m.stacks) + m.masses.sum() for m in strata])
    shares, starts, widths = scenario._strata(totals[:-1], n)
    factors = shares / np.where(totals > 0, totals, 1)
    strata = [measure.scaled(factor) for measure, factor in zip(strata, factors, strict=True)]
    clusters = np.argsort(groups)[[*range(k), scenario.group]].astype(np.int32)
    return Plan(strata, clusters, groups, starts, widths, test, test_groups, origin), bool(compact)


@compiled
def _measures(F: Distribution, outlier: Distribution, test: Distribution, *, k: int) -> tuple:
    orders = groups_in_order(F, k), groups_in_order(test, k)
    origin = F._measure().origin
    strata = [*(F._measure(group) for group in range(k)), outlier._measure()]
    strata = [measure.shifted(-origin) for measure in strata]
    tested = [test._measure(group).shifted(-origin) for group in range(k)]
    return strata, tested, *orders, origin, F.has_density and _is_compact(strata)


def _is_compact(strata: list[Measure]) -> Array:
    """Whether rounding to float32 moves a row by no more than a millionth of its spread."""
    everything = Measure.mix((1.0, measure) for measure in strata)
    medians, spreads = everything.each(lambda family: (family._median, family._spread))
    reach = jnp.abs(everything.each(lambda family: family._position(jnp.array([-12.0, 12.0]))))
    in_range = (jnp.append(reach, jnp.abs(everything.atoms)) < 1e30).all() & (spreads > 1e-25).all()
    return (jnp.abs(medians) <= 16 * spreads).all() & in_range


def stage(statistic: Statistic, name: str, n: int, k: int, dtype: np.dtype) -> Staged:
    """Trace a user's statistic on the fit and the sample of one replicate."""

    def blank(x: Array) -> tuple[Fit, Sample]:
        labels = jnp.zeros(n, np.int32)
        return Fit(x[:k, None], x[0], labels, labels[0]), Sample(x, groups=labels, n_groups=k)

    def one_number(fit: Fit, sample: Sample) -> Array:
        value = jnp.asarray(statistic(fit, sample), np.float64)
        if value.size != 1:
            raise ValueError(f"statistic {name!r} must be one number, not shape {value.shape}")
        return value.reshape(())

    like = jax.eval_shape(blank, jax.ShapeDtypeStruct((n,), dtype))
    return Staged(one_number, *like, owner=statistic)


def stepper(
    methods: Sequence[Method],
    statistics: Sequence[Staged],
    plan: Plan,
    key: PRNGKeyArray,
    size: int,
    dtype: np.dtype,
) -> Callable[[int], np.ndarray]:
    """Return first replicate ↦ the statistics of `size` replicates, (size, methods, statistics)."""
    # Flattened and placed once, since a chunk takes well under a millisecond.
    leaves, form = jax.tree.flatten(jax.device_put(prepared((methods, statistics, plan, key))))
    return lambda first: np.asarray(_step(leaves, np.uint32(first), form, size, dtype))


@partial(jax.jit, static_argnums=(2, 3, 4))
def _step(leaves: list, first: Array, form: jax.tree_util.PyTreeDef, size: int, dtype: np.dtype) -> Array:
    methods, statistics, plan, key = jax.tree.unflatten(form, leaves)
    keys = jax.vmap(partial(jax.random.fold_in, key))(first + jnp.arange(size, dtype=np.uint32))
    x, clusters = _draw(plan, keys, dtype)
    batch = Batch(x)
    scores = [_score(method._fit_batch(batch), x, clusters, plan, statistics) for method in methods]
    return jnp.stack(scores, axis=1)


def _draw(plan: Plan, keys: PRNGKeyArray, dtype: np.dtype) -> tuple[Array, Array]:
    """Each replicate's rows, and the cluster that each should join."""
    n = len(plan.starts)

    def uniforms(stream: int) -> Array:
        # A 64-bit word costs no more than a 32-bit one, so each serves two rows.
        def words(key: PRNGKeyArray) -> Array:
            return jax.random.bits(jax.random.fold_in(key, stream), (-(-n // 2),), np.uint64)

        halves = lax.bitcast_convert_type(jax.vmap(words)(keys), np.uint32)
        return uniform(materialized(halves).reshape(len(keys), -1)[:, :n])

    u = plan.starts[None] + plan.widths[None] * uniforms(0)
    x, clusters = draw(plan.strata, plan.clusters, u, uniforms(1), np.float32)
    return materialized((x.astype(dtype), clusters))


def _score(fit: Fit, x: Array, clusters: Array, plan: Plan, statistics: list[Staged]) -> Array:
    def test_error(centers: Array) -> Array:
        cutoffs = midpoints(centers[:, 0].astype(np.float64))
        return misclassified(jnp.stack([group.between(cutoffs) for group in plan.test]), plan.test_groups)

    wrong = (fit.labels != clusters).sum(axis=1, dtype=np.int32)
    values = [wrong.astype(np.float64) / x.shape[1], jax.vmap(test_error)(fit.centers)]

    def users(fit: Fit, x: Array, clusters: Array) -> list[Array]:
        fit = eqx.tree_at(lambda fit: fit.centers, fit, fit.centers + plan.origin)
        sample = Sample(x + plan.origin, groups=plan.groups[clusters], n_groups=len(plan.groups))
        return [statistic(fit, sample) for statistic in statistics]

    values += jax.vmap(users)(fit, x, clusters)
    return nan_where(failed(fit.status)[:, None], jnp.stack(values, axis=1))
