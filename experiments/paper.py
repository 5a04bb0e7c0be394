"""Reproduce Tables 1 to 3 and Figures 1 to 5 of Ruwet and Haesbroeck, and the figure on σ."""

import figures
import tables
from options import parse, save_figures


def main(arguments=None):
    options = parse(arguments, __doc__, 100_000, "for each scenario")
    cells = tables.reproduce(options.replicates, options.seed)
    text = tables.as_text(cells)
    print(text, flush=True)
    (options.out / "tables.txt").write_text(text, encoding="utf-8")
    tables.write_csv(cells, options.out / "tables.csv")
    save_figures(figures.FIGURES, options.out)


if __name__ == "__main__":
    main()
