"""Methods, and fitting them to distributions and data."""

from jaxgkm.methods.base import Fit, Method
from jaxgkm.methods.discriminant import DiscriminantFit
from jaxgkm.methods.estimator import MEstimator
from jaxgkm.methods.fisher import FisherLDA
from jaxgkm.methods.fitting import fit, fit_batch, objective
from jaxgkm.methods.gaussian.fit import GaussianFit
from jaxgkm.methods.kmeans import GeneralizedKMeans
from jaxgkm.methods.logistic import Logistic
from jaxgkm.methods.mcd import MCD
from jaxgkm.methods.tclust import TClust

__all__ = [
    "MCD",
    "DiscriminantFit",
    "FisherLDA",
    "Fit",
    "GaussianFit",
    "GeneralizedKMeans",
    "Logistic",
    "MEstimator",
    "Method",
    "TClust",
    "fit",
    "fit_batch",
    "objective",
]
