"""Importing this before torch gives the process two simulated GPUs. See docs/development.md."""

from simulated_gpu import _install
from simulated_gpu._control import (
    DRIVER,
    ILLEGAL_ADDRESS,
    OUT_OF_MEMORY,
    compute,
    configure,
    counts,
    fail,
    peek,
    take_race,
)

__all__ = [
    "DRIVER",
    "ILLEGAL_ADDRESS",
    "OUT_OF_MEMORY",
    "compute",
    "configure",
    "counts",
    "fail",
    "peek",
    "take_race",
]

_install.install()
