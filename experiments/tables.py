"""Tables 1 and 2: simulated training (ER) and test (TER) error rates at n = 500."""

import csv
from itertools import groupby
from pathlib import Path

import jax
from design import METHODS, normals

import jaxgkm as gkm

STATISTICS = {"ER": "training_error", "TER": "test_error"}
COLUMNS = [f"{rate} {method}" for rate in STATISTICS for method in METHODS]
TITLES = {
    "1": "Table 1: well classified contamination (x < 0, in the left group)",
    "2": "Table 2: badly classified contamination (x > 0, in the left group)",
}


def reproduce(replicates, seed):
    """Each cell of `paper_tables.csv` in these tables, with `ours` and its standard error `se`."""
    with (Path(__file__).parent / "paper_tables.csv").open(encoding="utf-8") as file:
        cells = [cell for cell in csv.DictReader(file) if cell["table"] in TITLES]

    def setting(cell):
        return float(cell["pi1"]), float(cell["x"] or 0), float(cell["eps"])

    scenarios = {
        (prior, x, eps): gkm.Scenario(normals(prior), x, eps, group=0, design="fixed")
        for prior, x, eps in map(setting, cells)
    }
    study = gkm.simulate(METHODS, scenarios, 500, replicates, jax.random.key(seed))
    for cell in cells:
        if cell["column"] == "Bayes":
            cell["ours"], cell["se"] = float(gkm.bayes_error(normals(float(cell["pi1"])))), 0.0
        else:
            rate, method = cell["column"].split()
            cell["ours"], cell["se"], _ = study[setting(cell), method, STATISTICS[rate]]
    return cells


def as_text(cells):
    lines = []
    for number, table in groupby(cells, lambda cell: cell["table"]):
        table = list(table)
        lines += [
            TITLES[number],
            f"{'':22}" + "".join(f"{column:>17}" for column in COLUMNS),
            f"{'π1':4}{'case':>5}{'ε':>7}{'x':>6}" + f"{'paper    ours':>17}" * len(COLUMNS),
        ]
        for (prior, case), row in groupby(table, lambda cell: (cell["pi1"], cell["case"])):
            row = list(row)
            label = f"{case:>5}{float(row[0]['eps']):7.2f}{row[0]['x']:>6}" if case else "Bayes"
            pairs = "".join(f"{float(cell['printed']):9.4f}{cell['ours']:8.4f}" for cell in row)
            lines.append(f"{prior:4}{label:18}{pairs}")
        largest = max(cell["se"] for cell in table)
        lines.append(f"Our Monte Carlo standard errors are at most {largest:.4f}.\n")
    return "\n".join(lines)


def write_csv(cells, path):
    fields = ["table", "pi1", "case", "eps", "x", "column", "printed", "ours", "se"]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, fields, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(cells)
