"""The plane in which a fit is seen."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxgkm._numerics.frames import Names, are_places
from jaxgkm.methods import Fit
from jaxgkm.methods.canonical import canonical_axes
from jaxgkm.plot.style import text

_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


def column_labels(columns: Names | None, p: int) -> list[str]:
    if columns and not are_places(columns):
        return list(map(text, columns))
    return ["x"] if p == 1 else [f"x{q + 1}".translate(_SUBSCRIPTS) for q in range(p)]


class View(NamedTuple):
    """A point x is seen at (x − origin) @ axes, and a place u stands for origin + u @ basis."""

    origin: Float[np.ndarray, " p"]
    axes: Float[np.ndarray, "p 2"]
    basis: Float[np.ndarray, "2 p"]
    labels: Sequence[str]

    def __call__(self, x: Float[np.ndarray, "m p"]) -> Float[np.ndarray, "m 2"]:
        return (x - self.origin) @ self.axes


def of_columns(chosen: Sequence[Any], names: Names | None, through: np.ndarray) -> View:
    """The plane of two columns, by name or number, that passes through a point."""
    p, known = len(through), names or ()
    places = [known.index(column) if column in known else column for column in chosen]
    if len(places) != 2 or not all(q in range(p) for q in places) or places[0] == places[1]:
        raise ValueError(f"columns must be two of {list(known or range(p))}, but is {chosen!r}")
    basis, labels = np.eye(p)[places], column_labels(names, p)
    return View(through * (1 - basis.sum(axis=0)), basis.T, basis, [labels[q] for q in places])


def of_fit(fit: Any, x: Float[np.ndarray, "n p"] | None) -> View:
    """The plane that best separates the centres. A spare axis follows the rows."""
    (k, p), weights = fit.centers.shape, weights_of(fit)
    covariances = getattr(fit, "covariances", None)
    within = np.eye(p) if covariances is None else np.average(covariances, 0, weights)
    mean, axes = canonical_axes(fit.centers, weights, within)
    if k < 3 and x is not None:
        rest = axes[:, k - 1 :]
        spread = (x - np.median(x, axis=0)) @ rest
        # Directions, so that no remote row sets the axis alone.
        spread /= np.maximum(abs(spread).max(axis=1, keepdims=True), np.median(abs(spread)) or 1)
        axes = np.hstack([axes[:, : k - 1], rest @ np.linalg.eigh(spread.T @ spread)[1][:, ::-1]])
    labels = ["first canonical coordinate", "second canonical coordinate"]
    return View(mean, axes[:, :2], np.linalg.inv(axes)[:2], labels)


def weights_of(fit: Fit) -> Float[np.ndarray, " k"]:
    return np.asarray(getattr(fit, "weights", np.ones(len(fit.centers))), float)
