"""Counts and sizes as people write them."""

import argparse
import re

from hostadam import _options

GIB = 1 << 30
_SUFFIXES = ("", "K", "M", "B", "T")


def count(text: str) -> int:
    """Reads 7B, 350m, 7e+09, 7,000,000,000 or 124_000_000."""
    pattern = rf"({_options.DECIMAL})([kmbt]?)"
    match = re.fullmatch(pattern, _options.without_separators(text))
    value = float(match[1]) * 1000 ** _SUFFIXES.index(match[2].upper()) if match else 0
    if not 1 <= value < 1e18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 7B, 350M or 1.5e9")
    return round(value)


def short_count(value: float) -> str:
    for suffix in _SUFFIXES:
        if value < 999.5 or suffix == _SUFFIXES[-1]:
            break
        value /= 1000
    return f"{value:.3g}{suffix}" if value < 999.5 else f"{value:.0f}{suffix}"


def memory(text: str) -> int:
    """RAM and cards that are sold as 24 GB hold 24 GiB, so 24GB, 24G and 24 all mean that."""
    size = re.sub(r"(?<=[kmgt])b$", "", _options.without_separators(text))
    try:
        is_gib = re.fullmatch(_options.DECIMAL, size) and float(size) < 1 << 20
        return _options.byte_count(size + "g" if is_gib else size, "size")
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 24GB or 1.5TB") from None


def rate(text: str) -> float:
    """Reads gigabytes a second, as in 60 or 60GB/s, and returns bytes a second."""
    match = re.fullmatch(rf"({_options.DECIMAL})(gb/s|gb|g)?", _options.without_separators(text))
    if not match or not 0 < float(match[1]) < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 60GB/s")
    return float(match[1]) * 1e9


def gib(nbytes: float) -> str:
    return f"{nbytes / GIB:.1f}"
