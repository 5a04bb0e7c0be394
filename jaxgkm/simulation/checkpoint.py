"""Resuming a study. A checkpoint is the saved study of the replicates that are done."""

import os
import time

from jaxgkm._numerics.devices import host_index
from jaxgkm._numerics.recipes import Recipe, differences
from jaxgkm.simulation import storage
from jaxgkm.simulation.study import Study

# The least time between saves: in seconds, and as a multiple of the time that the last one took.
_PAUSE, _THRIFT = 1.0, 50


class Checkpoint:
    """Every host reads it, and the first writes it."""

    def __init__(self, path: storage.File) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a file, but is {path!r}")
        self.path, self.due = path, 0.0

    def resumed(self, blank: Study, replicates: int) -> Study:
        """What is done so far of a study that starts as `blank`."""
        storage.as_json(blank._names)
        try:
            study = Study.load(self.path)
        except FileNotFoundError:
            return blank
        name = f"the checkpoint {os.fspath(self.path)!r}"
        if lines := differences(_identity(study), _identity(blank)):
            raise ValueError(
                f"{name} is of a different study, and was left as it is. Choose another path, or"
                " undo these changes:\n  " + "\n  ".join(lines)
            )
        if study.replicates > replicates:
            raise ValueError(
                f"{name} already has {study.replicates} replicates, but replicates is {replicates};"
                " ask for at least as many, or choose another path"
            )
        return study

    def update(self, study: Study, last: bool) -> None:
        start = time.monotonic()
        if host_index() == 0 and (last or start >= self.due):
            study.save(self.path)
            end = time.monotonic()
            self.due = end + max(_PAUSE, _THRIFT * (end - start))


def _identity(study: Study) -> Recipe:
    names = {kind: storage.as_json(names) for kind, names in study._names.items()}
    return names | {"n": str(study.n), "keep_values": str(study.values is not None)} | study._recipe
