"""Generalized k-means on JAX: exact fits, error rates, influence functions and simulation."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from jaxgkm import penalties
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
lazy from jaxgkm import analytic, rules, selection
lazy from jaxgkm.error_rates import bayes_error, error_rate
lazy from jaxgkm.methods import (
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
lazy from jaxgkm.robustness import breakdown, tuning
lazy from jaxgkm.robustness.asymptotics import arce, asymptotic_covariance, asymptotic_loss
lazy from jaxgkm.robustness.checker import InfluenceReport, check_influence
lazy from jaxgkm.robustness.diagnostics import RowInfluence, row_influence
lazy from jaxgkm.robustness.gross_errors import gross_error_sensitivity
lazy from jaxgkm.robustness.inference import standard_errors
lazy from jaxgkm.robustness.influence import influence
lazy from jaxgkm.robustness.resampling import Bootstrap, bootstrap, sensitivity_curve
lazy from jaxgkm.robustness.smoothing import smooth
lazy from jaxgkm.rules import bayes_rule
lazy from jaxgkm.simulation import Estimate, Scenario, Study, simulate

__all__ = [
    "MCD",
    "Bootstrap",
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
    "RowInfluence",
    "Sample",
    "Scenario",
    "Spherical",
    "Status",
    "StudentT",
    "Study",
    "TClust",
    "analytic",
    "arce",
    "asymptotic_covariance",
    "asymptotic_loss",
    "bayes_error",
    "bayes_rule",
    "bootstrap",
    "breakdown",
    "check_influence",
    "contaminate",
    "error_rate",
    "fit",
    "fit_batch",
    "gross_error_sensitivity",
    "influence",
    "objective",
    "penalties",
    "row_influence",
    "rules",
    "selection",
    "sensitivity_curve",
    "simulate",
    "smooth",
    "standard_errors",
    "tuning",
]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        # They need extras, so they load on first use.
        if name in ("plot", "sklearn"):
            return import_module(f"jaxgkm.{name}")
        raise AttributeError(f"module 'jaxgkm' has no attribute {name!r}")
