"""The base of the library's pytrees."""

from typing import TYPE_CHECKING

import equinox as eqx


class Module(eqx.Module):
    """Equinox would build a pytree of a method at each call: half of a small fit's time."""

    if not TYPE_CHECKING:
        __getattribute__ = object.__getattribute__
