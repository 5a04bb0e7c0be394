"""Generalized k-means on JAX: exact fits, error rates, influence functions and simulation."""

from typing import TYPE_CHECKING

from jaxgkm import analytic, penalties, rules, selection
from jaxgkm._numerics.status import Status
from jaxgkm.distributions import (
    Cells,
    Distribution,
    LogNormal,
    Mixture,
    Normal,
    Sample,
    Spherical,
    StudentT,
    contaminate,
)
from jaxgkm.error_rates import bayes_error, error_rate
from jaxgkm.methods import (
    MCD,
    DiscriminantFit,
    FisherLDA,
    Fit,
    GaussianFit,
    GeneralizedKMeans,
    Logistic,
    MEstimator,
    TClust,
    fit,
    fit_batch,
    objective,
)
from jaxgkm.robustness.checker import InfluenceReport, check_influence
from jaxgkm.robustness.influence import influence
from jaxgkm.rules import bayes_rule
from jaxgkm.simulation import Estimate, Scenario, Study, simulate

__all__ = [
    "MCD",
    "Cells",
    "DiscriminantFit",
    "Distribution",
    "Estimate",
    "FisherLDA",
    "Fit",
    "GaussianFit",
    "GeneralizedKMeans",
    "InfluenceReport",
    "LogNormal",
    "Logistic",
    "MEstimator",
    "Mixture",
    "Normal",
    "Sample",
    "Scenario",
    "Spherical",
    "Status",
    "StudentT",
    "Study",
    "TClust",
    "analytic",
    "bayes_error",
    "bayes_rule",
    "check_influence",
    "contaminate",
    "error_rate",
    "fit",
    "fit_batch",
    "influence",
    "objective",
    "penalties",
    "rules",
    "selection",
    "simulate",
]

_PLANNED = {
    *("arce", "asymptotic_covariance", "asymptotic_loss", "standard_errors"),
    *("bootstrap", "plot", "sensitivity_curve", "sklearn", "smooth"),
}


class _PlannedError(AttributeError, NotImplementedError):
    """Also an `AttributeError`, so that `hasattr` answers no."""


if not TYPE_CHECKING:

    def __getattr__(name: str) -> None:
        if name in _PLANNED:
            raise _PlannedError(f"jaxgkm.{name} is planned, but not implemented in this version")
        raise AttributeError(f"module 'jaxgkm' has no attribute {name!r}")
