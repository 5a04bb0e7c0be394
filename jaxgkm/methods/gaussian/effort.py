"""How hard the search for normal densities works, unless the user says."""

import numpy as np

from jaxgkm.methods.gaussian.likelihood import Model
from jaxgkm.methods.gaussian.sheets import Layout


def default_effort(
    model: Model, k: int, layout: Layout, p: int, n_starts: int | None
) -> tuple[int, tuple[int, int]]:
    """The starts; and the variations that may fail in a row, on the subset and on the whole."""
    n = layout.size * layout.whole
    rows = layout.size * layout.drawn or n
    dearness = (p + 2) / 5 * max(1, k / 3) ** 0.5 * (1 + model.mixture)
    # Small samples have more minima that nearly tie, and can afford to look for them.
    scale = np.clip(max(1 / dearness, 900 / rows), 0.25, np.clip(250 / rows, 1.25, 3))
    scale = min(scale, 2**25 / (rows * k**2 * (p + 2) ** 2))
    # One cluster is cheap, and needs the few starts that are clear of a large group of outliers.
    starts = 16 * k * scale if k > 1 else max(scale, 1) * np.clip(24 * p, 96, 240)
    starts = n_starts or max(16, int(starts))
    patience = n_starts or max(16, int(scale * max(16 + 32 * k, 72 * (rows < 1000))))
    if not layout.drawn:
        return starts, (0, patience)
    share = min(0.5, (15_000 if k > 1 else 2000) / n)
    return starts, (patience * 2 // 3, max(min(patience, 2 + 2 * k), int(patience * share)))
