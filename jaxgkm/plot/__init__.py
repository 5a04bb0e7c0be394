"""Pictures, on matplotlib. Each function draws on `ax` or a new figure, and returns the axes."""

from jaxgkm._numerics.extras import extra

with extra("plot"):
    from jaxgkm.plot.curves import curve
    from jaxgkm.plot.diagnostics import criteria, doubts, likelihood_curves, row_influence
    from jaxgkm.plot.fits import fit, sample
    from jaxgkm.plot.influences import influence, influence_surface
    from jaxgkm.plot.robustness import asymptotic_loss, breakdown, efficiency, error_rates
    from jaxgkm.plot.studies import estimates, study
    from jaxgkm.plot.style import COLORS

__all__ = [
    "COLORS",
    "asymptotic_loss",
    "breakdown",
    "criteria",
    "curve",
    "doubts",
    "efficiency",
    "error_rates",
    "estimates",
    "fit",
    "influence",
    "influence_surface",
    "likelihood_curves",
    "row_influence",
    "sample",
    "study",
]
