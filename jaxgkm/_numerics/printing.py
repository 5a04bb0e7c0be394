"""Modules that print their numbers."""

import equinox as eqx


class Printable(eqx.Module):
    """Equinox shows only the shape and type of an array, which says little about a result."""

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)
