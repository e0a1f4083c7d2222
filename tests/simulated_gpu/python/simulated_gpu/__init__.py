"""Importing this before torch gives the process two simulated GPUs. See docs/development.md."""

from simulated_gpu import _install
from simulated_gpu._control import (
    CARD,
    DRIVER,
    ILLEGAL_ADDRESS,
    OUT_OF_MEMORY,
    UNITS,
    busy_intervals,
    compute,
    configure,
    counts,
    fail,
    peek,
    take_race,
)

__all__ = [
    "CARD",
    "DRIVER",
    "ILLEGAL_ADDRESS",
    "OUT_OF_MEMORY",
    "UNITS",
    "busy_intervals",
    "compute",
    "configure",
    "counts",
    "fail",
    "peek",
    "take_race",
]

_install.install()
