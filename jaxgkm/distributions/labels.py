"""The rows' groups, from numbers, text or categories."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgkm._numerics import checks
from jaxgkm._numerics.frames import Names
from jaxgkm._numerics.precision import concrete, is_traced

NO_GROUP = -1


def as_groups(groups: Any) -> tuple[Any, Names | None]:
    """Each row's group as a number; and the groups' names, unless they came as numbers."""
    if is_traced(groups):
        labels = jnp.asarray(groups)
    elif (named := _named(groups)) is not None:
        return named
    else:
        labels = checks.as_real("groups", groups)
    if concrete(labels) is not None:
        checks.require(
            "groups",
            labels,
            lambda g: (g == g.round()) & (g >= NO_GROUP) & (g < 2**31),
            "a whole number from 0, or −1 for no group",
        )
    return labels.astype(np.int32), None


def _named(groups: Any) -> tuple[np.ndarray, Names] | None:
    """Categories keep their declared order, and text is sorted. Unused categories are dropped."""
    declared, values = _categories(groups), np.asarray(groups)
    if values.dtype.kind == "U" and not hasattr(groups, "dtype"):
        # NumPy has made text of any NaN in the list.
        values = np.asarray(groups, object)
    if declared is None and values.dtype.kind not in "OSTU":
        return None
    items = values.ravel().tolist()
    seen = dict.fromkeys(items)
    if declared is None:
        declared = sorted(item for item in seen if isinstance(item, str | bytes))
        if not declared:
            return None
    places = {name: j for j, name in enumerate(name for name in declared if name in seen)}
    if len(places) < len(seen):
        row = next(i for i, item in enumerate(items) if item not in places)
        raise ValueError(
            f"groups[{row}] is missing ({items[row]!r}), but the other rows have names; drop that"
            " row, or name its group"
        )
    codes = np.fromiter(map(places.__getitem__, items), np.int32, len(items))
    return codes.reshape(values.shape), tuple(places)


def _categories(groups: Any) -> list | None:
    """Those of pandas, or of an Enum of polars. Its Categorical has no order, and is only text."""
    categories: Any = getattr(getattr(groups, "dtype", None), "categories", None)
    return categories.to_list() if hasattr(categories, "to_list") else None


def count_groups(groups: Any, n_groups: int | None) -> int:
    known = np.zeros(1) if groups is None else concrete(groups)
    seen = 1 if known is None else max(1, int(known.max()) + 1)
    if n_groups is None:
        n_groups = 2 if known is None else seen
    return checks.as_count("n_groups", n_groups, seen)
