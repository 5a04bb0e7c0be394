"""Reproduce Tables 1 and 2 and Figures 1 to 5 of Ruwet and Haesbroeck, and the figure on σ."""

import argparse
from pathlib import Path

import figures
import tables


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=100_000, help="for each scenario")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder to write to")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)

    cells = tables.reproduce(options.replicates, options.seed)
    text = tables.as_text(cells)
    print(text, flush=True)
    (options.out / "tables.txt").write_text(text, encoding="utf-8")
    tables.write_csv(cells, options.out / "tables.csv")
    for name, draw in figures.FIGURES.items():
        path = options.out / f"{name}.png"
        draw().savefig(path, dpi=150)
        print(f"wrote {path}", flush=True)


if __name__ == "__main__":
    main()
