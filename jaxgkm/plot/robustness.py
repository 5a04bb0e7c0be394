"""What contamination does to a method, and what the method costs without it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from jaxgkm._numerics import checks
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.base import require_distribution
from jaxgkm.error_rates import bayes_error
from jaxgkm.methods import Method
from jaxgkm.plot.curves import curve
from jaxgkm.plot.style import axes_or_new, finish, level
from jaxgkm.robustness import asymptotics
from jaxgkm.robustness.breakdown import curves


def _path(F: Distribution, x: Any, eps: Any) -> tuple[np.ndarray, str]:
    """The one that varies, and its name."""
    require_distribution("F", F)
    x, eps = F._locations("x", x), checks.as_real("eps", eps)
    many = x.shape != checks.point_shape(F.dimension)
    if eps.ndim + many != 1:
        raise ValueError("give one point x and a vector of eps, or many points and one eps")
    if not many:
        return eps, "ε"
    if F.dimension == 1:
        return x, "x"
    return np.linalg.norm(x - x[:1], axis=1), "distance from the first x"


def error_rates(
    method: Method,
    F: Distribution,
    x: Any,
    eps: Any,
    group: Any = None,
    ax: Axes | None = None,
    *,
    rate: Literal["test", "training"] = "test",
    **options: Any,
) -> Axes:
    """The error of the fit to (1 − ε)F + εΔx, over ε or over x, beside the Bayes error of F.

    Args:
        group: That of x, which the training error needs.
        options: For `curve`, such as `label`.
    """
    grid, name = _path(F, x, eps)
    if checks.one_of("rate", rate, "test", "training") == "training" and group is None:
        raise ValueError("the training error needs the group of x; pass `group=`")
    if F.n_groups < 2:
        raise ValueError("an error rate needs two groups or more, such as a Mixture's")
    rates, ax = getattr(curves(method, F, x, eps, group), f"{rate}_error"), axes_or_new(ax)
    if F.has_density:
        level(ax, bayes_error(F), "Bayes")
    return finish(curve(grid, rates, ax, **options), xlabel=name, ylabel=f"{rate} error")


def breakdown(
    method: Method,
    F: Distribution,
    x: Any,
    eps: Any,
    group: Any = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """The bias of the centres under (1 − ε)F + εΔx, over ε or over x. It jumps at a breakdown.

    Args:
        options: For `curve`, such as `label`.
    """
    grid, name = _path(F, x, eps)
    ax = curve(grid, curves(method, F, x, eps, group).bias, ax, **options)
    return finish(ax, xlabel=name, ylabel="bias of the centres")


def _over(
    function: Callable, model: Callable, values: Any, ax: Axes | None, **options: Any
) -> Axes:
    values = checks.as_locations("values", values).ravel()
    results = [function(model(value)) for value in values.tolist()]
    return curve(values, results, ax, **{"jumps": ()} | options)


def efficiency(
    method: Method,
    reference: Method,
    model: Callable[[float], Distribution],
    values: Any,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """`arce(method, reference, model(value))` for each value, such as the groups' distance.

    Args:
        options: For `curve`, such as `label`.
    """
    ax = _over(partial(asymptotics.arce, method, reference), model, values, ax, **options)
    level(ax, 1)
    return finish(ax, ylabel="ARCE")


def asymptotic_loss(
    method: Method,
    model: Callable[[float], Distribution],
    values: Any,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """As `efficiency`, for `asymptotic_loss(method, model(value))`."""
    ax = _over(partial(asymptotics.asymptotic_loss, method), model, values, ax, **options)
    return finish(ax, ylabel="asymptotic loss")
