"""What all the pictures share. A series differs from the next in more than its colour."""

from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
lazy import matplotlib.pyplot as plt

from jaxgkm._numerics.printing import latex_text, one_line

# Okabe and Ito's, which colour-blind readers can tell apart.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "0.4"
_DASHES, _MARKERS = ("-", "--", "-.", ":"), "o^sDvp<h>*"
_OWN, _SERIES = "jaxgkm-axes", "jaxgkm-series"


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    return plt.subplots(layout="constrained", figsize=(7.4, 4.8), subplot_kw={"gid": _OWN})[1]


def text(name: object) -> str:
    """A user's name, which matplotlib must not read as mathematics or hide from a legend."""
    if mpl.rcParams["text.usetex"]:
        return latex_text(name)
    plain = one_line(name).replace("$", r"\$")
    return f" {plain}" if plain.startswith("_") else plain


def marker_style(j: int) -> dict[str, Any]:
    return {"color": COLORS[j % len(COLORS)], "marker": _MARKERS[j % len(_MARKERS)]}


def next_series(ax: Axes, marked: bool = False) -> dict[str, Any]:
    """The style after those that are on these axes already."""
    j = len({gid for line in ax.lines if (gid := line.get_gid() or "").startswith(_SERIES)})
    style = marker_style(j) | {"linestyle": _DASHES[j % len(_DASHES)], "gid": f"{_SERIES}-{j}"}
    return style if marked else style | {"marker": ""}


def level(ax: Axes, y: Any, label: str | None = None) -> None:
    """A line to compare with, drawn once however many curves share it."""
    gid = f"jaxgkm-level-{float(y):.9g}"
    if all(line.get_gid() != gid for line in ax.lines):
        ax.axhline(y, color="0.6", linewidth=0.9, zorder=1, label=label, gid=gid)


def finish(ax: Axes, **labels: str) -> Axes:
    """Label the axes, and give them a legend if anything is named."""
    ax.set(**labels)
    if ax.get_legend_handles_labels()[0]:
        # Inside, it could hide the very outliers; but a caller's figure may have no room outside.
        outside: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        ax.legend(fontsize="small", framealpha=0.5, **outside if ax.get_gid() == _OWN else {})
    return ax
