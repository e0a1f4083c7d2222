"""Sizes as messages write them."""

from hostadam import _options


def size(nbytes: float) -> str:
    return _options.shortened(nbytes, 1024, (" bytes", " KiB", " MiB", " GiB", " TiB"))
