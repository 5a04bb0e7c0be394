"""The papers' formulas, written without any derivative in ε.

They are an independent check on `influence`. Equation numbers are those of Ruwet and Haesbroeck,
"Impact of contamination on training and test error rates in statistical clustering".
"""

from jaxgkm.analytic.centers import center_influence, m_matrix
from jaxgkm.analytic.efficiency import asymptotic_covariance, asymptotic_loss
from jaxgkm.analytic.errors import (
    test_error,
    test_error_influence,
    training_error,
    training_error_influence,
)
from jaxgkm.analytic.mcd import mcd_center_influence
from jaxgkm.analytic.optimal import optimal_cutoff, optimal_training_error_influence

__all__ = [
    "asymptotic_covariance",
    "asymptotic_loss",
    "center_influence",
    "m_matrix",
    "mcd_center_influence",
    "optimal_cutoff",
    "optimal_training_error_influence",
    "test_error",
    "test_error_influence",
    "training_error",
    "training_error_influence",
]
