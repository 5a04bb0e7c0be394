"""An M-estimator's optimum under a distribution, and its objective at any centres."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxgkm._numerics.derivatives import implicit_root
from jaxgkm._numerics.precision import (
    compiled_quadrature,
    detached,
    prepared,
)
from jaxgkm._numerics.quasi_random import with_error
from jaxgkm._numerics.sorting import lexical_order
from jaxgkm._numerics.status import Status, failed, first_status, nan_where, report
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.tuning import full_accuracy
from jaxgkm.methods.base import Fit
from jaxgkm.methods.criterion import Criterion
from jaxgkm.methods.descent import linearised
from jaxgkm.methods.equations import Optimum
from jaxgkm.methods.junctions import has_junction
from jaxgkm.methods.search import search
from jaxgkm.methods.starts import start_at
from jaxgkm.penalties import Absolute

if TYPE_CHECKING:
    from jaxgkm.methods.estimator import MEstimator


def find_optimum(
    method: "MEstimator", F: Distribution, key: PRNGKeyArray, init: Array | None, scramble: Any
) -> Optimum:
    criterion = Criterion(method, F, scramble)
    measure, penalty = criterion.clean, criterion.penalty
    if F.is_discrete:
        solver = method._solver(len(measure.masses), F.dimension, measure.masses)
        return optimum_of(criterion, solver.fit_sample(measure.atoms, measure.masses, key, init))

    best, tied = search(criterion, key, init)
    z, stuck, levels = best.z, best.stuck, best.levels
    if init is None and penalty is not None:
        # Coordinates that agree but for the search's error leave the order to the next one.
        blur = measure.scale * (1e-6 + 30 * best.noise)
        order = lexical_order(criterion.centers(z), blur)
        z, stuck = criterion.with_centers(z, criterion.centers(z)[order]), stuck[order]
        levels = None if levels is None else levels[:, order]

    integrals = criterion.status(z, best.status)
    status = first_status(
        (_too_few_values(criterion), Status.TOO_FEW_VALUES),
        (failed(integrals), integrals),
        (~best.converged, Status.NOT_CONVERGED),
        (best.flat, Status.SINGULAR),
        (tied, Status.TIED),
    )
    fit = criterion.fit_at(z, best.objective, status)
    return Optimum(z, stuck, best.pinned, has_junction(criterion, z), best.noise, levels, fit)


def optimum_of(criterion: Criterion, found: Fit) -> Optimum:
    """From a fit to the atoms of a law that has nothing else."""
    method, measure, no = criterion.method, criterion.clean, jnp.array(False)
    z = criterion.pack({"centers": found.centers}, found.radius)
    stuck = jnp.full(method.k, method._penalty is not None and method._penalty.is_sharp)
    if criterion.shape[1] > 1 or type(method._penalty) is not Absolute:
        atoms = measure.atoms.reshape(len(measure.masses), 1, -1)
        stuck &= (atoms == found.centers[None]).all(axis=2).any(axis=0)
    fit = criterion.fit_at(z, found.objective, found.status)
    return Optimum(z, stuck, jnp.array(method.trims), no, jnp.zeros(()), None, fit)


def _too_few_values(criterion: Criterion) -> Bool[Array, ""]:
    """Whether one point holds all the mass that is kept."""
    measure = criterion.clean
    if not measure.atoms.size:
        return jnp.array(False)
    atoms = measure.atoms.reshape(len(measure.masses), -1)
    same = (atoms == atoms[jnp.argmax(measure.masses)][None]).all(axis=1)
    rest = measure.weights.sum() + jnp.where(same, 0.0, measure.masses).sum()
    return (rest <= criterion.method.alpha) & ((criterion.method.k > 1) | criterion.method.trims)


def population_objective(method: "MEstimator", centers: Array, F: Distribution) -> Float[Array, ""]:
    method = prepared(method)

    def compute() -> Array:
        scramble = method._scramble(F)
        *found, status = _survey(*detached((method, centers, F._unperturbed, scramble)))
        report(status, "compute the objective")
        return _objective(method, centers, F, scramble, *found, status)

    return with_error(compute, return_error=False)


@compiled_quadrature
def _survey(
    method: "MEstimator", centers: Array, F: Distribution, scramble: Array | None
) -> tuple[Array, Bool[Array, ""], Array | None, Int[Array, ""]]:
    """Any trimming radius and whether it is pinned; and the integrals' levels and status."""
    criterion, pinned = Criterion(method, F, scramble), jnp.array(False)
    z = (centers - criterion.origin).ravel()
    if method.trims:
        start = start_at(criterion, criterion.centers(z))
        z, pinned, sums, _ = linearised(criterion, start, jnp.asarray(full_accuracy()))
    else:
        sums = criterion.smooth(z)
    return z[centers.size :], pinned, sums.levels, criterion.status(z, sums.status)


@compiled_quadrature
def _objective(
    method: "MEstimator",
    centers: Array,
    F: Distribution,
    scramble: Array | None,
    radius: Array,
    pinned: Array,
    levels: Array | None,
    status: Array,
) -> Float[Array, ""]:
    criterion = Criterion(method, F, scramble)
    smooth = criterion.remembered(levels)

    def total(radius: Array) -> tuple[Array, Array]:
        z = jnp.append(centers - criterion.origin, radius)
        return criterion.total(smooth(z), z, pinned, criterion.measure)

    if method.trims:
        radius = implicit_root(lambda radius: total(radius)[1][-1:], F._anchored(radius))
    return nan_where(failed(status) | jnp.isnan(centers).any(), total(radius)[0])
