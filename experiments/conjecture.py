"""Test the slides' Conjecture: under (M), the generalized 2-means centres lie on the first axis.

Each setting is fitted by the global search, and again from random starts off the axis. The best of
them all counts. Under F₀ the report also says where the rule is not the Bayes rule.
"""

import csv
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from design import spherical
from options import parse
from tqdm import tqdm

import jaxgkm as gkm
from jaxgkm import Status, penalties


def wide_tenth(loc):
    """0.9 N(loc, I) + 0.1 N(loc, 10² I)."""
    return gkm.Mixture([gkm.Normal(loc), gkm.Normal(loc, 10)], [0.9, 0.1])


PENALTIES = {
    "r²": penalties.Squared(),
    "r": penalties.Absolute(),
    "Cauchy(1)": penalties.Cauchy(1.0),
    "Tukey(3)": penalties.Tukey(3.0),
}
GENERATORS = {
    "normal": gkm.Normal,
    "t₅": lambda loc: gkm.StudentT(5, loc),
    "Laplace": lambda loc: gkm.Spherical(lambda q: jnp.exp(-2 * jnp.sqrt(q)), loc),
    "wide tenth": wide_tenth,
}
# The settings that change no compiled code come last, and so vary fastest.
GRID = {
    "penalty": list(PENALTIES),
    "generator": list(GENERATORS),
    "p": [2, 5],
    "alpha": [0.0, 0.1, 0.3],
    "delta": [1.5, 4.0],
    "prior": [0.5, 0.2],
}
# A distance from the axis, or an excess error, that is beyond the error of the integrals.
OFF_AXIS, SUBOPTIMAL = 1e-4, 1e-7


def examine(setting, starts, rng):
    F = spherical(
        setting["p"], setting["prior"], setting["delta"], GENERATORS[setting["generator"]]
    )
    method = gkm.GeneralizedKMeans(2, PENALTIES[setting["penalty"]], setting["alpha"])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        best = gkm.fit(method, F)
        runs = [gkm.fit(method, F, init=t) for t in 2 * rng.normal(size=(starts, 2, setting["p"]))]
    better = [run for run in runs if run.objective < best.objective * (1 - 1e-8)]
    best = min([best, *better], key=lambda fit: fit.objective)
    # Under F₀ with a generator that falls, the Bayes rule cuts the first axis at 0.
    bayes = gkm.rules.Linear(np.eye(setting["p"])[0])
    excess = gkm.error_rate(best, F) - gkm.error_rate(bayes, F) if setting["prior"] == 0.5 else None
    return setting | {
        "first": best.centers[0, 0],
        "second": best.centers[1, 0],
        "off_axis": np.linalg.norm(best.centers[:, 1:], axis=1).max(),
        "excess_error": excess,
        "status": Status(int(best.status)).name,
        "search_beaten": bool(better),
    }


def sweep(grid, starts, seed):
    rng, rows, form = np.random.default_rng(seed), [], None
    for values in tqdm(list(itertools.product(*grid.values())), disable=None):
        if form not in (None, values[:2]):
            # Together the programs would pass Linux's limit on a process's memory maps.
            jax.clear_caches()
        form = values[:2]
        rows.append(examine(dict(zip(grid, values, strict=True)), starts, rng))
    return rows


def summary(rows):
    def listed(title, chosen):
        lines = [
            f"  {', '.join(f'{name} {row[name]}' for name in GRID)}:"
            f" centres at {row['first']:.3f} and {row['second']:.3f},"
            f" {row['off_axis']:.1e} off the axis, {row['status']}"
            for row in chosen
        ]
        return [f"{title}: {len(chosen)}", *lines]

    balanced = [row for row in rows if row["excess_error"] is not None]
    suboptimal = [row for row in balanced if row["excess_error"] > SUBOPTIMAL]
    lines = [
        f"Settings: {len(rows)}",
        f"Largest distance from the axis: {max(row['off_axis'] for row in rows):.1e}",
        *listed("Counterexamples", [row for row in rows if row["off_axis"] > OFF_AXIS]),
        *listed("Not converged", [row for row in rows if row["status"] == "NOT_CONVERGED"]),
        *listed("Search beaten by a random start", [row for row in rows if row["search_beaten"]]),
        f"Optimal under F₀: {len(balanced) - len(suboptimal)} of {len(balanced)}",
        *listed("Not optimal under F₀", suboptimal),
    ]
    return "\n".join(lines) + "\n"


def main(arguments=None, grid=GRID):
    options = parse(arguments, __doc__, 2, "random starts for each setting")
    rows = sweep(grid, options.replicates, options.seed)
    print(text := summary(rows))
    (options.out / "conjecture.txt").write_text(text, encoding="utf-8")
    with (options.out / "conjecture.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
