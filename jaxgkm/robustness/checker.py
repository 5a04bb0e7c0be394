"""Checking a hand-derived influence function against autodiff, finite ε and its zero mean."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import compiled, eager_float64, prepared
from jaxgkm._numerics.quadrature import Mesh
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.base import require_distribution
from jaxgkm.distributions.cloud import cloud
from jaxgkm.distributions.integrals import smooth_nodes
from jaxgkm.distributions.labels import NO_GROUP
from jaxgkm.robustness.differences import FiniteDifferences
from jaxgkm.robustness.influence import Functional, influence, real_parts
from jaxgkm.robustness.jumps import find_jumps

_FINITE_RTOL = 1e-3
_MEAN_RTOL = 1e-4


class Comparison(NamedTuple):
    """The formula against a reference, at the x where they differ most for the tolerance."""

    passed: bool
    x: Any
    formula: float
    reference: float


@dataclass(frozen=True, repr=False)
class InfluenceReport:
    """What `check_influence` found. It is true if the formula passed, and prints as a summary.

    Attributes:
        autodiff, finite_eps: The formula against each.
        mean: The formula's mean under F, in the output where it is worst; None if not tested.
        mean_is_zero: Whether that is 0 within the tolerance; None if not tested.
        jumps: Where the influence function jumps, on the line; in space they are not sought.
        skipped: The points left out of a comparison, being on or next to a jump.
    """

    autodiff: Comparison
    finite_eps: Comparison
    mean: float | None
    mean_is_zero: bool | None
    jumps: np.ndarray
    skipped: np.ndarray

    @property
    def passed(self) -> bool:
        return self.autodiff.passed and self.finite_eps.passed and self.mean_is_zero is not False

    @property
    def worst_x(self) -> Any:
        only_finite_fails = self.autodiff.passed and not self.finite_eps.passed
        return (self.finite_eps if only_finite_fails else self.autodiff).x

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        verdict = {True: "pass", False: "FAIL"}
        lines = [f"The formula {'passes' if self else 'FAILS'}."]
        for name, (passed, x, formula, reference) in [
            ("autodiff", self.autodiff),
            ("finite ε", self.finite_eps),
        ]:
            lines.append(
                f"  {name}   {verdict[passed]}  worst x = {_show(x)}:"
                f" formula {formula:.8g}, {name} {reference:.8g}"
            )
        if self.mean_is_zero is not None:
            lines.append(f"  zero mean  {verdict[self.mean_is_zero]}  mean = {self.mean:.3g}")
        for label, points in ("jumps at", self.jumps), ("left out, at a jump:", self.skipped):
            if len(points):
                lines.append(f"  {label} x = {', '.join(map(_show, points))}")
        return "\n".join(lines)


def _show(x: Any) -> str:
    return f"({', '.join(map(_show, x))})" if np.ndim(x) else f"{x:.6g}"


def check_influence(
    functional: Functional,
    formula: Callable[[np.ndarray], PyTree],
    F: Distribution,
    x: Float[ArrayLike, "m *p"],
    order: int = 1,
    group: int | None = None,
    *,
    rtol: float = 1e-6,
    atol: float | None = None,
) -> InfluenceReport:
    """Compare a formula for an influence function with autodiff and with refits at small ε.

    At first order it must also average to zero under F. With a `group`, that mean takes the
    formula for the points of that group, and autodiff for the others.

    `functional`, `F`, `x`, `order` and `group` are as for `influence`.

    Args:
        formula: Takes an array of m points, and returns what `influence` would.
        rtol: The tolerance against autodiff, relative to the curve's size.
        atol: A difference that always passes. By default it is 1e-11 of the functional's value,
            and more for a remote x.
    """
    require_distribution("F", F)
    p = F.dimension
    points = F._locations("x", x).reshape(-1, *checks.point_shape(p)).astype(np.float64)

    def exact(x: np.ndarray, group: int | None = group) -> np.ndarray:
        return _columns(influence(functional, F, x, order, group, return_error=True)[0], len(x))

    def claimed(x: np.ndarray) -> np.ndarray:
        values = _columns(formula(x), len(x))
        if values.shape[1] != truth.shape[1]:
            raise ValueError(
                f"formula gives {values.shape[1]} numbers for each x, but the functional has"
                f" {truth.shape[1]}"
            )
        return values

    with eager_float64():
        F = prepared(F)
        truth, error = influence(functional, F, points, order, group, return_error=True)
        truth, error = _columns(truth, len(points)), _columns(error, len(points))
        claim, value = claimed(points), _columns(real_parts(functional(F)))[0]
        median, scale = map(np.asarray, _bulk(F))
        typical = np.median(abs(truth), axis=0)
        # Integrals in space keep fewer digits, and a coordinate that is 0 has its centre's error.
        rounding = 1e-11 * abs(value) if p == 1 else np.full(value.shape, 1e-8 * abs(value).max())
        floor = np.maximum(rounding if atol is None else atol, np.finfo(float).tiny)
        # Where a curve is 0 by cancellation, its rounding grows with the distance of x.
        distances = np.linalg.norm((points - median).reshape(-1, p), axis=1, keepdims=True)
        remoteness = (1 + distances / scale) ** order
        size = np.maximum(abs(truth), typical[None])
        tight = rtol * size + floor * (remoteness if atol is None else 1) + 2 * error

        jumps, on_jump = np.zeros(0), np.zeros(len(points), bool)
        if p == 1:
            nodes, weights = _weighted_points(F, None, jumps, pieces=3)
            ends = [points.min() - scale, points.max() + scale]
            grid = np.unique(np.concatenate([nodes[weights > 1e-12], points, ends]))
            jumps = find_jumps(exact, grid, np.maximum(typical, 1e5 * floor))
            gap = abs(points[:, None] - jumps[None]).min(axis=1, initial=np.inf)
            on_jump = gap <= 1e-8 * scale + 8 * np.spacing(abs(points))
        if on_jump.all():
            raise ValueError("every x is on a jump, where there is no influence function to check")

        refits = FiniteDifferences(
            lambda G: _columns(real_parts(functional(G)))[0], F, order, group
        )
        loose = _FINITE_RTOL * size + refits.noise(points)[None] * remoteness + 2 * error
        loose += 0 if p == 1 else 100 * floor * remoteness
        finite = refits.closest_to(truth, points, loose)
        # Even a small ε carries a centre or a cut-off past a point close to it, whether or not the
        # curve jumps there. Such a point is excused if those on both sides of it agree.
        disturbed, aside = on_jump.copy(), 1.0 if p == 1 else np.cos(1 + 2.4 * np.arange(p))
        for i in np.flatnonzero((abs(finite - truth) > loose).any(axis=1) & ~on_jump):
            beside = points[i] + np.multiply.outer([-1, 1], aside) * scale / 100
            there, allowed = exact(beside), loose[[i, i]]
            disturbed[i] = (abs(refits.closest_to(there, beside, allowed) - there) <= allowed).all()
        doubt = 2 * error.max() / max(size.max(), np.finfo(float).tiny)
        mean, zero = (
            _mean(claimed, exact, F, group, jumps, floor, doubt) if order == 1 else (None, None)
        )

    return InfluenceReport(
        _compare(points, claim, truth, tight, on_jump),
        _compare(points, claim, finite, loose + tight, disturbed),
        mean,
        zero,
        jumps,
        points[disturbed],
    )


def _columns(tree: PyTree, count: int | None = None) -> np.ndarray:
    """A pytree as one row of numbers, or as `count` rows if its arrays lead with that many."""
    if isinstance(tree, list) and np.shape(tree[0]) == () and len(tree) == count:
        tree = np.array(tree)
    leaves = [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(tree)]
    if count is None:
        return np.concatenate([leaf.ravel() for leaf in leaves])[None]
    leaves = [np.full(count, leaf) if leaf.ndim == 0 else leaf for leaf in leaves]
    if any(len(leaf) != count for leaf in leaves):
        raise ValueError(
            f"formula must return arrays that lead with one entry for each of the {count} points,"
            f" not shapes {[leaf.shape for leaf in leaves]}"
        )
    return np.concatenate([leaf.reshape(count, -1) for leaf in leaves], axis=1)


def _compare(x: np.ndarray, claim: Any, reference: Any, tolerance: Any, skip: Any) -> Comparison:
    excess = np.nan_to_num(abs(claim - reference) / tolerance, nan=np.inf, posinf=np.inf)
    excess[skip] = 0
    worst = np.unravel_index(excess.argmax(), excess.shape)
    where = x[worst[0]] if x.ndim > 1 else float(x[worst[0]])
    return Comparison(bool(excess[worst] <= 1), where, float(claim[worst]), float(reference[worst]))


def _mean(
    claimed: Callable,
    exact: Callable,
    F: Distribution,
    group: int | None,
    jumps: Any,
    floor: Any,
    doubt: float,
) -> tuple[float, bool]:
    """The formula's mean in its worst output, and whether that is zero."""
    total, size = 0.0, 0.0
    for part in [None] if group is None else range(NO_GROUP, F.n_groups):
        x, weights = _weighted_points(F, part, jumps, pieces=32)
        if len(x):
            own = partial(exact, group=None if part == NO_GROUP else part)
            values = claimed(x) if part == group else own(x)
            size = size + weights @ abs(values)
            # In space the points are few, and autodiff, whose mean is 0, takes out their error.
            total = total + weights @ (values if F.dimension == 1 else values - own(x))
    excess = np.nan_to_num(abs(total) / ((_MEAN_RTOL + doubt) * size + floor), nan=np.inf)
    return float(np.asarray(total)[excess.argmax()]), bool(excess.max() <= 1)


def _weighted_points(
    F: Distribution, group: int | None, jumps: Any, pieces: int
) -> tuple[np.ndarray, np.ndarray]:
    x, weights = map(np.asarray, _nodes(F, jumps, group=group, pieces=pieces))
    return x[weights > 1e-60], weights[weights > 1e-60]


@compiled
def _nodes(F: Distribution, jumps: Array, *, group: int | None, pieces: int) -> tuple[Array, Array]:
    measure = F._measure(group)
    if not measure.stacks:
        return measure.atoms, measure.masses
    if F.dimension > 1:
        return cloud(measure)
    x, weights = smooth_nodes(measure, jumps, jumps, Mesh(pieces))
    return jnp.append(x, measure.atoms), jnp.append(weights, measure.masses)


@compiled
def _bulk(F: Distribution) -> tuple[Array, Array]:
    measure = F._measure()
    if F.dimension == 1:
        return measure.median, measure.scale
    return measure.each(lambda law: law.loc).mean(axis=0), measure.scale
