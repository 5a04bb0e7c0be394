"""Choosing a penalty's parameters, or α, by gradient descent through the fit."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree
lazy import optax

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import as_numpy, eager_float64
from jaxgkm._numerics.status import warn
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.base import require_distribution
from jaxgkm.error_rates import Match, error_rate
from jaxgkm.methods import GeneralizedKMeans, Method, fit
from jaxgkm.methods.base import require_method
from jaxgkm.methods.fitting import require_eager
from jaxgkm.robustness.asymptotics import asymptotic_loss

__all__ = ["Tuned", "for_efficiency", "for_least_error", "minimize"]

Family = Callable[[PyTree], Method]

# In the parameters' logs: the longest step, the shortest that is tried, and the farthest from home.
_LONGEST, _SHORTEST, _RANGE = 1.0, 1e-7, 12.0
_LEAST_GAIN = 1e-13


@dataclass(frozen=True)
class Tuned:
    """The chosen `parameters`, the `method` that they make, and its efficiency or its error."""

    parameters: PyTree
    method: Method
    value: float
    n_steps: int


def _descend(
    loss: Callable[[Method], Array],
    family: Family,
    start: PyTree,
    optimizer: Any,
    max_steps: int,
    goal: float,
) -> tuple[Tuned, bool]:
    """And whether it came to rest. A step is shortened until it is valid and does some good."""
    require_eager("tuning", start)
    start = jax.tree.map(
        lambda a: checks.finite("start", checks.as_real("start", a)), start, is_leaf=_is_list
    )
    first, unravel = ravel_pytree(jax.tree.map(lambda a: a.astype(float), start))
    optimizer = optax.with_extra_args_support(optimizer)

    def parameters(u: Array) -> PyTree:
        return unravel(jnp.where(first > 0, first * jnp.exp(u), first + u * jnp.maximum(-first, 1)))

    def evaluate(u: Array) -> Array:
        method = family(parameters(u))
        require_method("the family's result", method)
        return loss(method)

    def along(step: Array) -> tuple[Array, Array, Array] | None:
        """Where the curvature is negative, a quasi-Newton step points uphill."""
        step = jnp.nan_to_num(step) * jnp.where(jnp.vdot(step, gradient) > 0, -1, 1)
        step /= jnp.maximum(1, jnp.abs(step).max() / _LONGEST)
        while jnp.abs(step).max() > _SHORTEST:
            trial, step = jnp.clip(u + step, -_RANGE, _RANGE), step / 4
            # Such as for α beyond 1, or a rule that is no longer optimal.
            with suppress(ValueError):
                lower, slope = jax.value_and_grad(evaluate)(trial)
                if lower < value - _LEAST_GAIN and jnp.isfinite(slope).all():
                    return trial, lower, slope
        return None

    u, steps, resting = jnp.zeros_like(first), 0, False
    (value, gradient), state = jax.value_and_grad(evaluate)(u), optimizer.init(u)
    if not jnp.isfinite(gradient).all():
        raise ValueError("the objective has no finite gradient at start")
    while steps < checks.as_count("max_steps", max_steps, 1) and not resting:
        step, state = optimizer.update(gradient, state, u, value=value)
        better = along(step) or along(-gradient / jnp.abs(gradient).max() / 100)
        if better is not None:
            (u, value, gradient), steps = better, steps + 1
        resting = better is None or bool(value <= goal)
    chosen = jax.tree.map(lambda a: a.item() if a.ndim == 0 else a, as_numpy(parameters(u)))
    return Tuned(chosen, family(chosen), float(value), steps), resting


def _is_list(node: Any) -> bool:
    return isinstance(node, list) and all(map(np.isscalar, node))


def minimize(
    loss: Callable[[Method], Array],
    family: Family,
    start: PyTree,
    *,
    optimizer: Any = None,
    max_steps: int = 100,
) -> Tuned:
    """The member of a family with the least loss, near `start`.

    Args:
        loss: A JAX function of a method.
        family: Makes a method from parameters, as `lambda d: GeneralizedKMeans(2, Huber(d))` does.
        start: The first parameters: a number, or any pytree. Those that are positive stay so.
        optimizer: From optax; by default L-BFGS. It sees the logs of the positive parameters.
    """
    with eager_float64():
        optimizer = optimizer or optax.lbfgs(linesearch=None)
        tuned, resting = _descend(loss, family, start, optimizer, max_steps, -np.inf)
    if not resting:
        warn(f"the loss was still falling after {max_steps} steps; raise max_steps")
    return tuned


def for_least_error(
    family: Family,
    start: PyTree,
    F: Distribution,
    test: Distribution | None = None,
    *,
    match: Match | None = None,
    **options: Any,
) -> Tuned:
    """The member whose fit to F has the least test error. The rest is as for `minimize`.

    Args:
        F: The law that it is trained on, such as `contaminate(model, x, eps)`.
        test: The law that it is scored on; by default F without its contamination.
    """
    require_distribution("F", F)
    test = F._uncontaminated if test is None else test
    return minimize(
        lambda method: error_rate(fit(method, F), test, match), family, start, **options
    )


def for_efficiency(
    family: Family,
    start: PyTree,
    F: Distribution,
    target: float,
    reference: Method | None = None,
    *,
    tol: float = 1e-6,
    optimizer: Any = None,
    max_steps: int = 100,
) -> Tuned:
    """The member whose `arce` under F is within `tol` of the target. It raises if none is found.

    The `reference` is by default k-means, with a centre for each group. The `optimizer` is by
    default Polyak's step, which for one parameter is Newton's. The rest is as for `minimize`.
    """
    target, tol = checks.as_positive("target", target), checks.as_positive("tol", tol)
    require_distribution("F", F)
    with eager_float64():
        least = asymptotic_loss(reference or GeneralizedKMeans(F.n_groups), F)

        def gap(method: Method) -> Array:
            return jnp.abs(least / asymptotic_loss(method, F) - target)

        optimizer = optimizer or optax.polyak_sgd(max_learning_rate=np.inf)
        tuned, _ = _descend(gap, family, start, optimizer, max_steps, tol)
        reached = float(least / asymptotic_loss(tuned.method, F))
    if not tuned.value <= tol:
        raise ValueError(
            f"the target efficiency {target:g} is out of reach from this start: the nearest is"
            f" {reached:.6g}, at {tuned.parameters}"
        )
    return replace(tuned, value=reached)
