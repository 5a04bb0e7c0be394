"""What printing a fit shows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxgkm._numerics.frames import are_places
from jaxgkm._numerics.printing import Table, one_line
from jaxgkm._numerics.status import Status

if TYPE_CHECKING:
    from jaxgkm.methods.base import Fit

_MOST_CENTERS, _MOST_COORDINATES = 20, 6


def summary(fit: "Fit") -> Iterator[str | Table]:
    return _of_batch(fit) if fit.is_batch else _of_one(fit)


def _title(fit: "Fit") -> str:
    k, p = fit.centers.shape[-2:]
    source = "a distribution" if fit.labels is None else f"n = {fit.labels.shape[-1]:,} rows"
    return f"k = {k} to {source}, p = {p}"


def _of_batch(fit: "Fit") -> Iterator[str]:
    yield f"{fit.status.size:,} fits of {_title(fit)}"
    for code, count in zip(*np.unique(fit.status, return_counts=True), strict=True):
        yield f"{count:,}: {Status(code).message}"


def _of_one(fit: "Fit") -> Iterator[str | Table]:
    yield f"Fit of {_title(fit)}"
    if fit.status:
        yield f"Status: {Status(int(fit.status)).message}"
    if fit.objective is not None:
        proof = ", proven optimal" if fit.proven else ""
        starts = f", reached by {fit.n_best} of the starts" if fit.n_best is not None else ""
        yield f"Objective: {fit.objective:.6g}{proof or starts}"
    yield from fit._remarks()
    for name, value in (fit.parameters or {}).items():
        yield f"{name}: {value}"
    yield _clusters(fit)
    if len(fit.centers) > _MOST_CENTERS:
        yield f"… and {len(fit.centers) - _MOST_CENTERS:,} more"


def _clusters(fit: "Fit") -> Table:
    centers = np.asarray(fit.centers)
    weights = getattr(fit, "weights", None) if len(centers) > 1 else None
    names = None if fit.columns is None or are_places(fit.columns) else fit.columns
    more = ["…"] * (centers.shape[1] > _MOST_COORDINATES)
    head = ["group" if fit.rule.names_groups else "cluster"]
    head += ["rows"] * (fit.labels is not None) + ["weight"] * (weights is not None)
    rows = [head + ([*map(str, names[:_MOST_COORDINATES]), *more] if names else ["centre"])]
    for j, center in enumerate(centers[:_MOST_CENTERS]):
        row = [cluster_name(fit, j)]
        row += [] if fit.labels is None else [f"{np.sum(fit.labels == j):,}"]
        row += [] if weights is None else [f"{weights[j]:.4f}"]
        coordinates = [f"{t:.6g}" for t in center[:_MOST_COORDINATES]] + more
        rows.append(row + (coordinates if names else [", ".join(coordinates)]))
    return rows


def cluster_name(fit: "Fit", j: int) -> str:
    names = fit.group_names or ()
    return one_line(names[j] if j < len(names) else j)
