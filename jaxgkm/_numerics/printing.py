"""Modules that print their numbers, tables, and progress bars."""

from collections.abc import Iterable

import equinox as eqx
from tqdm.auto import tqdm


class Printable(eqx.Module):
    """Equinox shows only the shape and type of an array, which says little about a result."""

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)


def progress_bar(total: int, unit: str, wanted: bool | None) -> tqdm:
    """If it is neither wanted nor unwanted, it appears after five seconds."""
    return tqdm(total=total, unit=f" {unit}", disable=wanted is False, delay=0 if wanted else 5)


def table(rows: Iterable[list[str]]) -> list[str]:
    """Aligned lines, with a rule under the first."""
    cells = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
