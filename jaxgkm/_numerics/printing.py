"""Modules that print their numbers, and tables."""

from collections.abc import Iterable

import equinox as eqx


class Printable(eqx.Module):
    """Equinox shows only the shape and type of an array, which says little about a result."""

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)


def table(rows: Iterable[list[str]]) -> list[str]:
    """Aligned lines, with a rule under the first."""
    cells = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
