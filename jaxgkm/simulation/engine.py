"""The compiled step of a study: draw a chunk of samples, fit every method, and score it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxgkm._numerics.checks import point_shape
from jaxgkm._numerics.devices import sharded
from jaxgkm._numerics.fusion import materialized, outermost_jit
from jaxgkm._numerics.precision import FOR_ROWS, prepared
from jaxgkm._numerics.sorting import take_rows
from jaxgkm._numerics.staging import Staged
from jaxgkm._numerics.status import nan_where
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.distributions.drawing import draw, draw_in_space, uniform
from jaxgkm.distributions.measure import Measure
from jaxgkm.error_rates import Match, best_groups, error_of_cells, groups_in_order, misclassified
from jaxgkm.methods.base import Fit, Solver
from jaxgkm.methods.batch import Batch
from jaxgkm.methods.discriminant import DiscriminantFit
from jaxgkm.rules import Discriminant, NearestCenter
from jaxgkm.rules.nearest import midpoints
from jaxgkm.simulation.scenario import Source

Statistic = Callable[[Fit, Sample], Array]

BUILT_IN = ("training_error", "test_error")
# Beyond the plane, ten digits of a test error would cost hundreds of times as much as the fit.
_ACCURACY = 1e-5


class Design(NamedTuple):
    """What is fixed when a scenario's step is compiled."""

    n: int
    size: int  # the replicates in a chunk
    chunks: int  # the most chunks in one call
    dtype: np.dtype
    match: Match


def staged(statistic: Statistic, name: str, solver: Solver, F: Distribution, n: int) -> Staged:
    """Trace a user's statistic on the fit and the sample of one replicate."""

    def one_number(fit: Fit, sample: Sample) -> Array:
        value = jnp.asarray(statistic(fit, sample), np.float64)
        if value.size != 1:
            raise ValueError(f"statistic {name!r} must be one number, not shape {value.shape}")
        return value.reshape(())

    x = jax.ShapeDtypeStruct((n, *point_shape(F.dimension)), np.float64)
    return Staged(one_number, *_blank.eval_shape(solver, x, F.n_groups), owner=statistic)


@partial(jax.jit, static_argnums=2)
def _blank(solver: Solver, x: Array, n_groups: int) -> tuple[Fit, Sample]:
    fit = solver.fit_sample(x, None, jax.random.key(0), None, jnp.zeros(len(x), np.int32))
    return fit, Sample(x, groups=fit.labels, n_groups=n_groups)


class _Plan(NamedTuple):
    """What every chunk of a scenario shares. Positions are measured from `origin`."""

    origin: Float[Array, "*p"]
    strata: list[Measure]  # each group, and then the outliers
    places: Int[Array, " strata"]  # the place of each stratum's group among the groups
    groups: Int[Array, " groups"]  # the group in each place: from left to right, if order matters
    starts: Float[Array, " n"]  # each row's slice of the strata
    widths: Float[Array, " n"]
    test: list[Measure] | None  # on the line, each group, if order matters
    test_groups: Any


def _plan(source: Source, design: Design) -> _Plan:
    count, (origin, strata) = source.F.n_groups, source.strata()
    ordered, test, test_groups = design.match == "order", None, None
    groups = groups_in_order(source.F, count) if ordered else jnp.arange(count)
    places = jnp.argsort(groups).astype(np.int32)
    if ordered and source.F.dimension == 1:
        test = [source.test._measure(group).shifted(-origin) for group in range(count)]
        test_groups = groups_in_order(source.test, count)
    places = jnp.append(places, places[source.group])
    return _Plan(origin, strata, places, groups, *source.slices(design.n), test, test_groups)


@partial(outermost_jit, options=FOR_ROWS, static_argnums=(2, 3, 4))
def step(
    leaves: list, spans: Int[Array, "devices 2"], form: PyTreeDef, design: Design, mesh: Mesh | None
) -> Float[Array, "devices methods statistics replicates"]:
    """Each span is a device's first replicate, and its number of chunks."""
    return sharded(lambda shared, own: _chunks(shared, own[0], form, design)[None], mesh)(
        leaves, spans
    )


def _chunks(
    leaves: list, span: Array, form: PyTreeDef, design: Design
) -> Float[Array, "methods statistics replicates"]:
    solvers, statistics, source, key = jax.tree.unflatten(form, leaves)
    plan, keys = materialized(_plan(source, design)), jax.random.split(key, 3)
    (first, chunks), size = span, design.size

    def run(chunk: Array, results: Array) -> Array:
        replicates = first + chunk * size + jnp.arange(size, dtype=np.uint32)
        x, places = _draw(plan, keys, replicates, design.dtype)
        batch, scores = Batch(x, None, take_rows(plan.groups.astype(np.int32), places)), []
        for solver, own in zip(solvers, statistics, strict=True):
            fit = solver.fit_batch(batch, keys[2])
            if isinstance(fit, DiscriminantFit):
                training = jnp.mean(fit.labels != batch.groups, axis=1, dtype=np.float64)
            else:
                training = _training_errors(fit, x, places, len(plan.groups), design.match)
            test = _test_errors(fit, replicates, plan, source.test, design.match)
            values = jnp.stack([training, test, *_users(own, fit, x, places, plan)])
            scores.append(nan_where(~fit.converged[None], values))
        return lax.dynamic_update_slice_in_dim(results, jnp.stack(scores), chunk * size, axis=2)

    results = jnp.zeros((len(solvers), len(BUILT_IN) + len(statistics[0]), design.chunks * size))
    return lax.fori_loop(np.uint32(0), chunks, run, results)


def _draw(
    plan: _Plan, keys: PRNGKeyArray, replicates: Array, dtype: np.dtype
) -> tuple[Float[Array, "R n *p"], Int[Array, "R n"]]:
    """Each replicate's rows, and the place of each row's group."""
    n = len(plan.starts)
    first, second = (jax.vmap(partial(jax.random.fold_in, key))(replicates) for key in keys[:2])

    def uniforms(keys: PRNGKeyArray) -> Array:
        # A 64-bit word costs no more than a 32-bit one, so each serves two rows.
        words = jax.vmap(lambda key: jax.random.bits(key, (-(-n // 2),), np.uint64))(keys)
        halves = lax.bitcast_convert_type(words, np.uint32)
        return uniform(materialized(halves).reshape(len(replicates), -1)[:, :n])

    u = plan.starts[None] + plan.widths[None] * uniforms(first)
    if plan.origin.ndim:
        x, places = jax.vmap(partial(draw_in_space, plan.strata, plan.places))(u, second)
    else:
        x, places = draw(plan.strata, plan.places, u, uniforms(second), np.float32)
    return materialized((x.astype(dtype), places))


def _training_errors(fit: Fit, x: Array, places: Array, groups: int, match: Match) -> Array:
    labels: Any = fit.labels
    n, k = x.shape[1], fit.centers.shape[1]
    if fit.radius is not None:
        # A trimmed row is scored by the cluster that it would join.
        wide = prepared((fit.rule, x.reshape(len(x), n, -1)))
        labels = lax.map(lambda pair: pair[0]._labels(pair[1]), wide)
    # Floats are summed faster than integers, and float32 counts exactly up to 2²⁴.
    counter = np.float32 if n <= 2**24 else np.float64
    if match == "order":
        return jnp.asarray(labels != places).astype(counter).sum(axis=1).astype(np.float64) / n
    cells = (places * k + labels)[:, None] == jnp.arange(groups * k, dtype=np.int32)[None, :, None]
    counts = cells.astype(counter).sum(axis=2).astype(np.float64).reshape(-1, groups, k)
    return jax.vmap(lambda table: misclassified(table, best_groups(table)))(counts) / n


def _test_errors(
    fit: Fit, replicates: Array, plan: _Plan, test: Distribution, match: Match
) -> Array:
    def in_order(centers: Array) -> Array:
        assert plan.test is not None
        cutoffs = materialized(midpoints(centers[:, 0]))
        masses = jnp.stack([group.between(cutoffs) for group in plan.test])
        return misclassified(masses, plan.test_groups)

    def in_general(case: tuple[Fit, Array]) -> Array:
        # Any error of quasi-Monte Carlo differs between replicates, and so is in the study's.
        rule = case[0]._shifted(plan.origin.ravel()).rule
        return error_of_cells(rule, test, match, lambda: case[1].astype(np.int32), accuracy)

    fit, (k, p) = prepared(fit), fit.centers.shape[1:]
    nearest = isinstance(fit.rule, NearestCenter)
    if plan.test is not None and nearest:
        return jax.vmap(in_order)(fit.centers)
    accuracy = None if nearest and p <= 2 else _ACCURACY
    closed_form = p == 1 or (k <= 2 and isinstance(fit.rule, NearestCenter | Discriminant))
    return (jax.vmap(in_general) if closed_form else partial(lax.map, in_general))(
        (fit, replicates)
    )


def _users(statistics: list[Staged], fit: Fit, x: Array, places: Array, plan: _Plan) -> list[Array]:
    def one(fit: Fit, x: Array, places: Array) -> list[Array]:
        fit = fit._shifted(plan.origin.ravel())
        sample = Sample(
            x + plan.origin[None], groups=plan.groups[places], n_groups=len(plan.groups)
        )
        return [statistic(fit, sample) for statistic in statistics]

    return jax.vmap(one)(fit, x, places)
