"""What every script takes, and where it writes."""

import argparse
from pathlib import Path


def parse(arguments, description, replicates, meaning):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--replicates", type=int, default=replicates, help=meaning)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder to write to")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    return options


def save_figures(figures, folder):
    for name, draw in figures.items():
        path = folder / f"{name}.png"
        draw().savefig(path, dpi=150)
        print(f"wrote {path}", flush=True)
