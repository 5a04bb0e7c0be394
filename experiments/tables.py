"""Tables 1 to 3: simulated training (ER) and test (TER) error rates at n = 500."""

import csv
import math
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import jax
from design import METHODS

import jaxgkm as gkm

STATISTICS = {"ER": "training_error", "TER": "test_error"}
TITLES = {
    "1": "Table 1: well classified contamination (x < 0, in the left group)",
    "2": "Table 2: badly classified contamination (x > 0, in the left group)",
    "3": "Table 3: clustering and Fisher's rule, under normal, Student and lognormal groups",
}
FISHER = {
    "Fisher classical": gkm.FisherLDA([0.5, 0.5]),
    "Fisher robust": gkm.FisherLDA([0.5, 0.5], gkm.MCD(keep=0.75, reweight=False)),
}
# Each has its mean at `center`.
GROUPS = {
    "N": gkm.Normal,
    "S": lambda center: gkm.StudentT(3, center, 1),
    "LN": lambda center: gkm.LogNormal(0, 0.5, center - math.exp(0.5**2 / 2)),
}


def model(name, prior):
    return gkm.Mixture([GROUPS[name](-1.0), GROUPS[name](1.0)], [prior, 1 - prior])


def setting(cell):
    return cell["model"], float(cell["pi1"]), float(cell["x"] or 0), float(cell["eps"])


def reproduce(replicates, seed):
    """Each cell of `paper_tables.csv`, with `ours` and its standard error `se`."""
    with (Path(__file__).parent / "paper_tables.csv").open(encoding="utf-8") as file:
        cells = list(csv.DictReader(file))
    for has_fisher, part in groupby(cells, lambda cell: cell["table"] == "3"):
        fill(list(part), METHODS | FISHER if has_fisher else METHODS, replicates, seed)
    return cells


def fill(cells, methods, replicates, seed):
    scenarios = {
        (name, prior, x, eps): gkm.Scenario(model(name, prior), x, eps, group=0, design="fixed")
        for name, prior, x, eps in map(setting, cells)
    }
    study = gkm.simulate(methods, scenarios, 500, replicates, jax.random.key(seed))
    for cell in cells:
        if cell["column"] == "Bayes":
            cell["ours"], cell["se"] = float(gkm.bayes_error(model(*setting(cell)[:2]))), 0.0
        else:
            rate, method = cell["column"].split(maxsplit=1)
            cell["ours"], cell["se"], _ = study[setting(cell), method, STATISTICS[rate]]


def as_text(cells):
    lines = []
    for number in TITLES:
        table = [cell for cell in cells if cell["table"] == number]
        field, head = ("model", "F") if number == "3" else ("pi1", "π1")
        columns = list(dict.fromkeys(cell["column"] for cell in table if cell["case"]))
        lines += [
            TITLES[number],
            f"{'':22}"
            + "".join(f"{column.replace('TER Fisher', 'Fisher'):>17}" for column in columns),
            f"{head:4}{'case':>5}{'ε':>7}{'x':>6}" + f"{'paper    ours':>17}" * len(columns),
        ]
        for (name, case), row in groupby(table, itemgetter(field, "case")):
            row = list(row)
            label = f"{case:>5}{float(row[0]['eps']):7.2f}{row[0]['x']:>6}" if case else "Bayes"
            pairs = "".join(f"{float(cell['printed']):9.4f}{cell['ours']:8.4f}" for cell in row)
            lines.append(f"{name:4}{label:18}{pairs}")
        largest = max(cell["se"] for cell in table)
        lines.append(f"Our Monte Carlo standard errors are at most {largest:.4f}.\n")
    return "\n".join(lines)


def write_csv(cells, path):
    fields = ["table", "model", "pi1", "case", "eps", "x", "column", "printed", "ours", "se"]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, fields, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(cells)
