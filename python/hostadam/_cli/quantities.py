"""Counts and sizes as people write them."""

import argparse
import re

from hostadam import _options
from hostadam._host.memory import GIB
from hostadam._options import COUNT_SUFFIXES


def count(text: str) -> int:
    """Reads 7B, 350m, 7e+09, 7,000,000,000 or 124_000_000."""
    match = re.fullmatch(rf"({_options.DECIMAL})([kmbt]?)", _options.without_separators(text))
    value = float(match[1]) * 1000 ** COUNT_SUFFIXES.index(match[2].upper()) if match else 0
    if not 1 <= value < 1e18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 7B, 350M or 1.5e9")
    return round(value)


def memory(text: str) -> int:
    """RAM and cards that are sold as 24 GB hold 24 GiB, so 24GB, 24G and 24 all mean that."""
    size = re.sub(r"(?<=[kmgt])b$", "", _options.without_separators(text))
    try:
        is_gib = re.fullmatch(_options.DECIMAL, size) and float(size) < 1 << 20
        return _options.byte_count("size", size + "g" if is_gib else size)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 24GB or 1.5TB") from None


def _positive(text: str, units: str, example: str) -> float:
    match = re.fullmatch(rf"({_options.DECIMAL})({units})?", _options.without_separators(text))
    if not match or not 0 < float(match[1]) < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not {example}")
    return float(match[1])


def rate(text: str) -> float:
    """Reads gigabytes a second, as in 60 or 60GB/s, and returns bytes a second."""
    return 1e9 * _positive(text, "gb/s|gb|g", "a rate such as 60GB/s")


def teraflops(text: str) -> float:
    return 1e12 * _positive(text, "tflops?(/s)?", "a number of TFLOPS such as 140")


def gib(nbytes: float) -> str:
    return f"{nbytes / GIB:.1f}"
