"""A method's optimum and objective under a distribution, and their derivatives."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxgkm._numerics.derivatives import implicit_root, root_by_chord
from jaxgkm._numerics.precision import (
    compiled_quadrature,
    concrete,
    detached,
    is_traced,
    prepared,
)
from jaxgkm._numerics.quasi_random import peek_scramble, with_error
from jaxgkm._numerics.sorting import lexical_order
from jaxgkm._numerics.status import Status, failed, first_status, nan_where, report
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.tuning import finer, full_accuracy
from jaxgkm.methods.base import Fit
from jaxgkm.methods.criterion import Criterion
from jaxgkm.methods.descent import linearised
from jaxgkm.methods.junctions import has_junction
from jaxgkm.methods.search import search
from jaxgkm.methods.starts import start_at
from jaxgkm.penalties import Absolute

if TYPE_CHECKING:
    from jaxgkm.methods.estimator import MEstimator


class _Optimum(NamedTuple):
    z: Float[Array, " z"]
    stuck: Bool[Array, " k"]
    pinned: Bool[Array, ""]
    junction: Bool[Array, ""]
    noise: Float[Array, ""]
    levels: Int[Array, "components cells 3"] | None
    fit: Fit


def _scramble(method: "MEstimator", F: Distribution) -> ArrayLike | None:
    return F._scramble(reducible=method._penalty is not None and method.k <= 2)


def fit_population(
    method: "MEstimator", F: Distribution, key: PRNGKeyArray | None, init: Array | None
) -> Fit:
    method, scramble = prepared(method), peek_scramble() if F.dimension > 3 else None
    optimum = _find_optimum(*detached((method, F._unperturbed, key, init, scramble)))
    noise = concrete(optimum.noise)
    if noise is None or noise > 100 * full_accuracy():
        # The directions may have been quasi-random, so the result must be replicated.
        _scramble(method, F)
    status = concrete(optimum.fit.status)
    if F._is_perturbed and status in (Status.NOT_CONVERGED, Status.TIED, Status.SINGULAR):
        raise ValueError(f"there is no influence function: {Status(int(status)).message}")
    report(optimum.fit.status, "fit")
    if F._order > 1 and concrete(optimum.junction):
        raise ValueError(
            "there is no second-order influence function: four cells meet at one corner, which"
            " contamination splits one way or the other"
        )
    if F._is_perturbed or is_traced((method, prepared(F))):
        return _differentiable(method, F, optimum, scramble)
    return optimum.fit


def _as_fit(criterion: Criterion, z: Array, objective: Array, status: Array) -> Fit:
    z, objective = nan_where(failed(status), (z, objective))
    others = criterion.theta(z)
    centers = others.pop("centers") + criterion.origin
    value: Any = objective if criterion.method.has_loss else None
    return Fit(centers, value, None, status, criterion.radius(z), others or None)


@compiled_quadrature
def _find_optimum(
    method: "MEstimator",
    F: Distribution,
    key: PRNGKeyArray | None,
    init: Array | None,
    scramble: Array | None,
) -> _Optimum:
    """The global optimum, without derivatives."""
    criterion = Criterion(method, F, scramble)
    measure, penalty = criterion.clean, criterion.penalty
    key = jax.random.key(0) if key is None else key
    if F.is_discrete:
        return _on_atoms(criterion, key, init)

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
    fit = _as_fit(criterion, z, best.objective, status)
    return _Optimum(z, stuck, best.pinned, has_junction(criterion, z), best.noise, levels, fit)


def _on_atoms(criterion: Criterion, key: PRNGKeyArray, init: Array | None) -> _Optimum:
    """A law of point masses alone is a sample with weights."""
    method, measure, no = criterion.method, criterion.clean, jnp.array(False)
    solver = method._solver(len(measure.masses), criterion.shape[1], measure.masses)
    found = solver.fit_sample(measure.atoms, measure.masses, key, init)
    z = criterion.pack({"centers": found.centers}, found.radius)
    stuck = jnp.full(method.k, method._penalty is not None and method._penalty.is_sharp)
    if criterion.shape[1] > 1 or type(method._penalty) is not Absolute:
        atoms = measure.atoms.reshape(len(measure.masses), 1, -1)
        stuck &= (atoms == found.centers[None]).all(axis=2).any(axis=0)
    fit = _as_fit(criterion, z, found.objective, found.status)
    return _Optimum(z, stuck, jnp.array(method.trims), no, jnp.zeros(()), None, fit)


def _too_few_values(criterion: Criterion) -> Bool[Array, ""]:
    """Whether one point holds all the mass that is kept."""
    measure = criterion.clean
    if not measure.atoms.size:
        return jnp.array(False)
    atoms = measure.atoms.reshape(len(measure.masses), -1)
    same = (atoms == atoms[jnp.argmax(measure.masses)][None]).all(axis=1)
    rest = measure.weights.sum() + jnp.where(same, 0.0, measure.masses).sum()
    return (rest <= criterion.method.alpha) & ((criterion.method.k > 1) | criterion.method.trims)


@compiled_quadrature
def _differentiable(
    method: "MEstimator", F: Distribution, optimum: _Optimum, scramble: Array | None
) -> Fit:
    """Give the optimum the derivatives of its estimating equation, the paper's (2)."""
    criterion, status = Criterion(method, F, scramble), optimum.fit.status
    levels = optimum.levels
    if levels is not None and F._order > 1:
        # The rules were tuned on values, and a second derivative loses more digits than a first.
        levels = jnp.where(
            optimum.noise > 100 * full_accuracy(), levels, finer(levels, F.dimension)
        )
    smooth = criterion.remembered(levels)
    # A stuck centre is no root of the score: it follows its atom.
    pins = criterion.clean.follow_atoms(criterion.centers(optimum.z))[1]
    stuck = jnp.zeros(optimum.z.shape, bool).at[: pins.size].set(optimum.stuck.repeat(F.dimension))
    pins = criterion.with_centers(optimum.z, pins)

    def equations(z: Array, measure: Measure = criterion.measure) -> Array:
        return jnp.where(stuck, z - pins, criterion.total(smooth(z), z, optimum.pinned, measure)[1])

    # At a tie the returned branch has derivatives, but contamination would switch branches.
    harmless_tie = (status == Status.TIED) & (not F._is_perturbed)
    exists = ((status == Status.SUCCESS) | harmless_tie) & ~(optimum.junction & (F._order > 1))
    if F._is_perturbed and not F._is_transformed:
        inverse = jnp.linalg.inv(jax.jacfwd(equations)(optimum.z, criterion.clean))
        z = root_by_chord(equations, optimum.z, nan_where(~exists, inverse), F._order)
    else:
        z = implicit_root(equations, F._anchored(optimum.z), exists)
    objective = criterion.total(smooth(z), z, optimum.pinned, criterion.measure)[0]
    objective = F._valued(objective, optimum.fit.objective) if method.has_loss else objective
    return _as_fit(criterion, z, objective, status)


def population_objective(method: "MEstimator", centers: Array, F: Distribution) -> Float[Array, ""]:
    method = prepared(method)

    def compute() -> Array:
        scramble = _scramble(method, F)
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
