"""Draw the pictures of Ruwet's talk: clusterings, the error rate and its influence functions."""

from functools import partial

from closing import closing
from opening import opening
from options import parse, save_figures
from slide_figures import FIGURES


def main(arguments=None):
    options = parse(arguments, __doc__, 0, "not used: one sample is drawn")
    samples = {draw.__name__: partial(draw, options.seed) for draw in (opening, closing)}
    save_figures(samples | FIGURES, options.out)


if __name__ == "__main__":
    main()
