"""Counts and sizes as people write them."""

import argparse
import re

_NUMBER = r"(\d+\.?\d*(?:e\d+)?|\.\d+)\s*"


def count(text: str) -> int:
    """7B, 350m, 1.5e9 or 124_000_000."""
    match = re.fullmatch(_NUMBER + "([kmbt]?)", text.strip().lower().replace("_", ""))
    value = float(match[1]) * 1000 ** ["", "k", "m", "b", "t"].index(match[2]) if match else 0
    if not 1 <= value < 1e18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 7B, 350M or 1.5e9")
    return round(value)


def size(text: str) -> int:
    """GB is 10**9 bytes, as in Kubernetes' G; GiB and Gi are 2**30, as in Slurm's G."""
    match = re.fullmatch(_NUMBER + "([mgt])(ib?|b)", text.strip().lower())
    if not match or not 0 < float(match[1]) < 1e9:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size with a clear unit, such as 40GB (10**9) or 40GiB (2**30)"
        )
    base = 1024 if match[3].startswith("i") else 1000
    nbytes: float = float(match[1]) * base ** (2 + "mgt".index(match[2]))
    return round(nbytes)
