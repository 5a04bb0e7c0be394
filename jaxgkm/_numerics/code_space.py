"""Keeping compiled code within what a process may hold.

On the CPU each kernel takes two memory maps, and Linux aborts a process that passes 65,530. A few
dozen influence functions of different forms would do that.
"""

import gc
import sys
from pathlib import Path

import jax

_MOST_KERNELS = 20_000


def loaded_kernels() -> int:
    """The executable maps that belong to no file."""
    if sys.platform != "linux":
        return 0
    return Path("/proc/self/maps").read_bytes().count(b"r-xp 00000000 00:00 0")


def make_room_to_compile() -> None:
    """What this drops is compiled again if it is used again."""
    if loaded_kernels() > _MOST_KERNELS:
        jax.clear_caches()
        gc.collect()
