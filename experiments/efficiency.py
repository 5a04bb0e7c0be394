"""Draw the end of Ruwet's talk: losses, efficiencies and breakdown; and TCLUST's influence."""

from functools import partial

import losses
from beyond import breakdown, tclust_influence
from design import METHODS
from options import parse, save_figures


def main(arguments=None, dimensions=losses.DIMENSIONS, sizes=losses.SIZES):
    options = parse(arguments, __doc__, 5000, "for each simulated loss")
    medoids = {"2-medoids": METHODS["2-medoids"]}
    figures = {
        "asymptotic_loss": partial(losses.asymptotic_loss, dimensions),
        "arce_of_medoids": partial(losses.efficiencies, medoids, dimensions, "linear"),
        "arce_of_supervised_rules": partial(
            losses.efficiencies, losses.SUPERVISED, dimensions, "log"
        ),
        "simulated_losses": partial(
            losses.simulated_losses, options.replicates, options.seed, sizes
        ),
        "breakdown": breakdown,
        "tclust_influence": tclust_influence,
    }
    save_figures(figures, options.out)


if __name__ == "__main__":
    main()
