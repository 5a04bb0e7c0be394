"""Classification rules: nearest centre, cut-offs, linear, quadratic and Bayes."""

from jaxgkm.rules.base import Rule
from jaxgkm.rules.bayes import Bayes, bayes_rule
from jaxgkm.rules.boundaries import Cutoffs, Linear
from jaxgkm.rules.nearest import NearestCenter
from jaxgkm.rules.scoring import Discriminant, Quadratic

__all__ = [
    "Bayes",
    "Cutoffs",
    "Discriminant",
    "Linear",
    "NearestCenter",
    "Quadratic",
    "Rule",
    "bayes_rule",
]
