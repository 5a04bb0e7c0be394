"""The result of a Monte Carlo study."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxgkm._numerics.extras import extra
from jaxgkm._numerics.printing import Report, Table, latex_text
from jaxgkm._numerics.recipes import Recipe
from jaxgkm.simulation import storage
from jaxgkm.simulation.tally import Tally

if TYPE_CHECKING:
    import pandas as pd


class Estimate(NamedTuple):
    """A mean over the replicates that did not fail, with its Monte Carlo standard error."""

    mean: float
    se: float
    n_failed: int

    def __str__(self) -> str:
        # Show the standard error to two digits, and the mean as far.
        if self.se > 1e-12 * abs(self.mean):
            digits = int(np.clip(1 - np.floor(np.log10(self.se)), 0, None))
        else:
            digits = 4
        text = f"{self.mean:.{digits}f} ± {self.se:.{digits}f}"
        if digits > 9 or abs(self.mean) >= 1e12:
            text = f"{self.mean:.4e} ± {self.se:.1e}"
        return f"{text} ({self.n_failed} failed)" if self.n_failed else text


@dataclass(frozen=True, repr=False, eq=False)
class Study(Report):
    """What `simulate` returns. Index it by name: `study[scenario, method, statistic]`.

    Attributes:
        values: Each replicate's value, (scenarios, methods, statistics, replicates), with NaN for
            a failure; None unless `keep_values=True`.
    """

    scenarios: tuple[Hashable, ...]
    methods: tuple[Hashable, ...]
    statistics: tuple[str, ...]
    n: int
    replicates: int
    values: np.ndarray | None
    _tally: Tally
    _recipe: Recipe

    @cached_property
    def _summary(self) -> tuple[np.ndarray, ...]:
        mean, se, count = self._tally.summary()
        return mean, se, self.replicates - count

    @property
    def mean(self) -> Float[np.ndarray, "scenarios methods statistics"]:
        """Over the replicates that did not fail."""
        return self._summary[0][:, : len(self.methods)]

    @property
    def se(self) -> Float[np.ndarray, "scenarios methods statistics"]:
        """The Monte Carlo standard error of each mean."""
        return self._summary[1][:, : len(self.methods)]

    @property
    def n_failed(self) -> Int[np.ndarray, "scenarios methods statistics"]:
        """The replicates that are left out of each mean."""
        return self._summary[2][:, : len(self.methods)]

    @property
    def paired(self) -> tuple[np.ndarray, ...]:
        """The same three for differences, (scenarios, pairs of methods, statistics)."""
        return tuple(part[:, len(self.methods) :] for part in self._summary)

    @property
    def _names(self) -> dict[str, Hashable]:
        return {kind: storage.plain(getattr(self, kind)) for kind in storage.NAMES}

    def save(self, path: storage.File) -> None:
        """Write one file, which `load` reads and `simulate(checkpoint=path)` can extend."""
        kept = {} if self.values is None else {"values": self.values}
        sizes = {"n": self.n, "replicates": self.replicates, "keep_values": bool(kept)}
        results = {"mean": self.mean, "se": self.se, "n_failed": self.n_failed}
        header = self._names | sizes | {"recipe": self._recipe}
        storage.write(path, header, results | self._tally._asdict() | kept)

    @classmethod
    def load(cls, path: storage.File) -> "Study":
        """Read a saved study; or a checkpoint, as the study of the replicates that are done."""
        return cls(**storage.read(path))

    def _index(self, scenario: Hashable, method: Hashable, statistic: str) -> tuple[int, int, int]:
        return (
            _position("scenario", scenario, self.scenarios),
            _position("method", method, self.methods),
            _position("statistic", statistic, self.statistics),
        )

    def __getitem__(self, names: tuple[Hashable, Hashable, str]) -> Estimate:
        index = self._index(*names)
        return Estimate(*(column[index].item() for column in (self.mean, self.se, self.n_failed)))

    def difference(
        self, scenario: Hashable, method: Hashable, reference: Hashable, statistic: str
    ) -> Estimate:
        """`method` less `reference`, paired over the samples that both saw."""
        row, first, column = self._index(scenario, method, statistic)
        second = _position("method", reference, self.methods)
        if first == second:
            raise ValueError(f"method and reference are both {method!r}; name two methods")
        pairs = list(combinations(range(len(self.methods)), 2))
        pair = pairs.index((min(first, second), max(first, second)))
        mean, se, n_failed = (part[row, pair, column].item() for part in self.paired)
        return Estimate(mean if first < second else -mean, se, n_failed)

    def replicate_values(self, scenario: Hashable, method: Hashable, statistic: str) -> np.ndarray:
        """The statistic in each replicate."""
        if self.values is None:
            raise ValueError("the replicates were not kept; pass keep_values=True to simulate")
        return self.values[self._index(scenario, method, statistic)]

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each scenario, method and statistic."""
        cells = product(self.scenarios, self.methods, self.statistics)
        return _frame([(*cell, *self[cell]) for cell in cells], ["scenario", "method", "statistic"])

    def differences(self) -> "pd.DataFrame":
        """One row for each scenario, pair of methods and statistic: `method` less `reference`."""
        cells = product(self.scenarios, combinations(self.methods, 2), self.statistics)
        names = [(scenario, *pair, statistic) for scenario, pair, statistic in cells]
        rows = [(*cell, *self.difference(*cell)) for cell in names]
        return _frame(rows, ["scenario", "method", "reference", "statistic"])

    def to_latex(self, statistics: str | Sequence[str] | None = None) -> str:
        """A `tabular` of the means and their standard errors, for the booktabs package.

        Args:
            statistics: The columns; by default all.
        """
        names = [statistics] if isinstance(statistics, str) else statistics or self.statistics
        head, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in self._table(names))
        body = [r"\toprule", head, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join(
            [rf"\begin{{tabular}}{{ll{'r' * len(names)}}}", *body, r"\end{tabular}", ""]
        )

    def _table(self, statistics: Sequence[str]) -> Table:
        rows = [["scenario", "method", *map(str, statistics)]]
        for scenario, method in product(self.scenarios, self.methods):
            estimates = (self[scenario, method, statistic] for statistic in statistics)
            rows.append([str(scenario), str(method), *map(str, estimates)])
        return rows

    def _blocks(self) -> Iterator[str | Table]:
        yield f"{self.replicates:,} replicates of n = {self.n:,}: mean ± Monte Carlo standard error"
        yield self._table(self.statistics)


def _position(kind: str, name: Hashable, names: Sequence[Hashable]) -> int:
    if name not in names:
        raise KeyError(f"the study has no {kind} {name!r}, only {list(names)}")
    return names.index(name)


def _frame(rows: list[tuple], names: list[str]) -> "pd.DataFrame":
    with extra("pandas"):
        import pandas as pd

    return pd.DataFrame(rows, columns=[*names, *Estimate._fields])
