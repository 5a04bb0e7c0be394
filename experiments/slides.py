"""Draw the pictures of Ruwet's talk on the error rate and its influence functions."""

from options import parse, save_figures
from slide_figures import FIGURES


def main(arguments=None):
    save_figures(FIGURES, parse(arguments, __doc__, 0, "not used: nothing here is random").out)


if __name__ == "__main__":
    main()
