"""A study's file: a NumPy archive of arrays and a JSON header. docs/scaling.md has the format."""

import json
import os
import uuid
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np

from jaxgkm.simulation.tally import BLOCK, Tally

type File = str | os.PathLike[str]

_FORMAT, _VERSION = "jaxgkm study", 1
NAMES = "scenarios", "methods", "statistics"


def plain(name: Hashable) -> Hashable:
    """A name as it comes back from a file."""
    if isinstance(name, tuple | list):
        return tuple(map(plain, name))
    return name.item() if isinstance(name, np.number | np.bool_ | np.str_) else name


def as_json(value: Any) -> str:
    def refuse(name: Any) -> None:
        raise ValueError(
            f"the name {name!r} cannot be saved; name methods and scenarios with strings, numbers,"
            " or tuples of those"
        )

    return json.dumps(value, default=refuse)


def write(path: File, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Whatever stops it, the path holds either the old file or the whole new one."""
    text = as_json({"format": _FORMAT, "version": _VERSION, **header})
    path = Path(path).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, header=text.encode(), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: File) -> dict[str, Any]:
    """The fields of a `Study`."""
    with Path(path).expanduser().open("rb") as file:
        try:
            with np.load(file) as archive:
                # NumPy would trust a damaged shape, and so never reach the checksum.
                if member := archive.zip.testzip():
                    raise ValueError(f"wrong checksum in {member}")
                header = json.loads(archive["header"].item())
                if header["format"] != _FORMAT:
                    raise ValueError(f"its format is {header['format']!r}")
                if header["version"] <= _VERSION:
                    return _fields(header, archive)
        except MemoryError:
            raise
        # Damage can trip any of zipfile's, NumPy's and json's errors.
        except Exception as error:
            raise ValueError(
                f"{os.fspath(path)!r} is damaged, or is not a saved study. It was left as it is;"
                " restore it, or choose another path"
            ) from error
    raise ValueError(
        f"{os.fspath(path)!r} has format version {header['version']}, but this jaxgkm reads up to"
        f" {_VERSION}; upgrade jaxgkm"
    )


def _fields(header: dict[str, Any], archive: Any) -> dict[str, Any]:
    names = {kind: tuple(map(plain, header[kind])) for kind in NAMES}
    scenarios, methods, statistics = shape = tuple(map(len, names.values()))
    replicates, tally = header["replicates"], Tally(*(archive[name] for name in Tally._fields))
    values = archive["values"] if header["keep_values"] else None
    expected = Tally.empty(scenarios, methods, statistics)
    expected = expected._replace(pending=np.empty((*shape, replicates % BLOCK)))
    fits = all(
        a.shape == b.shape and a.dtype == b.dtype for a, b in zip(tally, expected, strict=True)
    )
    if not fits or (values is not None and values.shape != (*shape, replicates)):
        raise ValueError("its arrays do not match its header")
    sizes = {"n": header["n"], "replicates": replicates}
    return names | sizes | {"values": values, "_tally": tally, "_recipe": dict(header["recipe"])}
