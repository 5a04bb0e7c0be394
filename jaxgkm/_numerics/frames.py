"""Data frames and series, of any library that narwhals knows."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
lazy import narwhals as nw

type Names = tuple[Hashable, ...]


def as_frame(value: Any) -> Any:
    """A narwhals frame or series, or None for anything else."""
    if not any(hasattr(type(value), method) for method in ("to_numpy", "to_pandas", "collect")):
        return None
    frame = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        raise ValueError("a lazy frame has no rows yet; collect it first")
    return frame if isinstance(frame, nw.DataFrame | nw.Series) else None


def is_table(frame: Any) -> bool:
    return frame is not None and len(frame.shape) == 2


def column_names(value: Any) -> Names | None:
    frame = as_frame(value)
    if is_table(frame):
        return tuple(frame.columns)
    return None if frame is None or frame.name in (None, "") else (frame.name,)


def are_places(names: Names) -> bool:
    """Whether they are only 0, 1, …, as pandas calls the columns of an array."""
    return names == tuple(range(len(names)))


def places_of(name: str, own: Names, wanted: Names) -> list[int]:
    """Where each wanted column is among one's own."""
    places = {column: j for j, column in enumerate(own)}
    if not (missing := [column for column in wanted if column not in places]):
        return [places[column] for column in wanted]
    if len(own) == len(wanted) and (are_places(own) or are_places(wanted)):
        return list(range(len(own)))
    raise ValueError(
        f"{name} lacks the columns {missing}, and has {list(own)}; columns are matched by name, so"
        " rename them, or pass an array to match by position"
    )


def by_name(name: str, value: Any, columns: Names | None) -> Any:
    """A frame's columns of those names, in their order. Any other value is left as it is."""
    frame = None if columns is None else as_frame(value)
    if frame is None or columns is None:
        return value
    if is_table(frame):
        own = tuple(frame.columns)
        return value if own == columns else frame[:, places_of(name, own, columns)].to_native()
    # pandas gives one row of a frame as a series, whose index holds the names.
    index = _index(frame)
    if index is None or len(columns) == 1 or set(index).isdisjoint(columns):
        return value
    return frame[places_of(name, tuple(index), columns)].to_native()


def split_off(x: Any, name: str, column: Any) -> tuple[Any, Any]:
    """If `column` is a name: the frame without that column, and the column."""
    if not isinstance(column, str):
        _require_same_order(x, name, column)
        return x, column
    frame = as_frame(x)
    if not is_table(frame) or column not in frame.columns:
        raise ValueError(f"{name} is {column!r}, but x has no column of that name")
    return frame.drop(column).to_native(), frame.get_column(column).to_native()


def _index(frame: Any) -> Any:
    if frame is None:
        return None
    return nw.maybe_get_index(frame)


def _require_same_order(x: Any, name: str, column: Any) -> None:
    own = _index(as_frame(column))
    rows = None if own is None else _index(as_frame(x))
    if rows is None or len(rows) != len(own) or rows.equals(own):
        return
    if own.isin(rows).all():
        raise ValueError(
            f"x and {name} have the same index in different orders; pass {name}.loc[x.index] to"
            f" match rows by index, or {name}.to_numpy() to match them by position"
        )


def float_type(value: Any) -> type | None:
    """The type that a frame is read in; None for any other value."""
    if (frame := as_frame(value)) is None:
        return None
    dtypes = frame.schema.values() if is_table(frame) else [frame.dtype]
    return np.float32 if set(map(str, dtypes)) <= {"Float32", "Float16"} else np.float64


def numeric_columns(name: str, frame: Any) -> Iterator[tuple[str, np.ndarray]]:
    """What to call each column, and its values with NaN for a missing cell."""
    for column in frame.iter_columns() if is_table(frame) else [frame]:
        label, dtype = f"{name}[{column.name!r}]" if is_table(frame) else name, column.dtype
        if dtype.is_float() or dtype in (nw.Object, nw.Unknown):
            yield label, column.to_numpy()
        elif dtype.is_numeric() or dtype == nw.Boolean:
            yield label, column.cast(nw.Float64).to_numpy()
        else:
            kind = "dates or times" if dtype.is_temporal() else "text, categories or lists"
            raise ValueError(
                f"{label} must hold numbers, but holds {kind} ({type(dtype).__name__});"
                " drop that column, or convert it"
            )
