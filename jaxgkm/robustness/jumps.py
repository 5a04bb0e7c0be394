"""Finding where a curve jumps."""

from collections.abc import Callable

import numpy as np

_PIECES = 8
_ROUNDS = 11
# A step smaller than this share of the curve's size is not called a jump.
_LEAST = 1e-5


def find_jumps(
    curve: Callable[[np.ndarray], np.ndarray], grid: np.ndarray, floor: np.ndarray
) -> np.ndarray:
    """The points where `curve`, from (m,) to (m, outputs), jumps; at most one in a cell of `grid`.

    Each cell is narrowed to the piece whose rise is most unlike the others'. On a smooth curve
    that excess soon vanishes, and at a jump it stays. `floor` is the size of a small output.
    """
    low, high = grid[:-1], grid[1:]
    for _ in range(_ROUNDS):
        if not len(low):
            break
        points = np.linspace(low, high, _PIECES + 1, axis=1)
        values = curve(points.ravel()).reshape(*points.shape, -1)
        rises = np.diff(values, axis=1) / np.maximum(abs(values).max(axis=1, keepdims=True), floor)
        excess = abs(rises - np.median(rises, axis=1, keepdims=True)).max(axis=2)
        (cells,) = np.nonzero(excess.max(axis=1) > _LEAST)
        pieces = excess[cells].argmax(axis=1)
        low, high = points[cells, pieces], points[cells, pieces + 1]
    # A jump on a grid point is found from both sides.
    return low[np.diff(low, prepend=-np.inf) > 4 * (high - low).max(initial=0)]
