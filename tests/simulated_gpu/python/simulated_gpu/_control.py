"""Sets up and inspects the simulated GPU of this process. It mirrors control.h."""

import ctypes
import json
import os
from pathlib import Path
from typing import Any

_DEFAULT_BUILD = Path(__file__).parents[4] / "build/native"
LIBRARIES = Path(os.environ.get("HOSTADAM_BUILD_DIR", _DEFAULT_BUILD)) / "tests/simulated_gpu"
DRIVER = LIBRARIES / "libcuda.so.1"

OUT_OF_MEMORY = 2
ILLEGAL_ADDRESS = 700
UNITS = ("compute", "download", "upload")

# The driver and the runtime must be loaded before torch loads the real ones.
_driver = ctypes.CDLL(str(DRIVER), ctypes.RTLD_GLOBAL)
ctypes.CDLL(str(LIBRARIES / "libsimulated_runtime.so"), ctypes.RTLD_GLOBAL)
_driver.simulation_last_race.restype = ctypes.c_char_p
_driver.simulation_busy_intervals.restype = ctypes.c_size_t
_known_races = 0


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Config(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_double, "download_jitter_us upload_jitter_us link_gb_per_s copy_us"),
        *_fields(ctypes.c_int32, "refuse_batches wsl"),
    )
    # A misspelt setting is an error, and not a new attribute.
    __slots__ = ()


class Counts(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_int64, "calls copy_calls downloaded_bytes uploaded_bytes"),
        *_fields(ctypes.c_int64, "races other_races contexts_created context_references"),
        *_fields(ctypes.c_int64, "pinned_bytes streams events queued_operations"),
    )


class _Card(ctypes.Structure):
    _fields_ = _fields(ctypes.c_double, "tflops memory_gb_per_s link_gb_per_s ram_gb_per_s gib")


def _rate(variable: str, default: float) -> float:
    text = os.environ.get(variable, str(default))
    if not (text.replace(".", "", 1).isdecimal() and float(text) > 0):
        raise ValueError(f"{variable} must be a positive number of GB/s, but is {text!r}")
    return float(text)


def _timed_card() -> dict[str, float] | None:
    if not (name := os.environ.get("SIMULATED_GPU_CARD")):
        return None
    cards = json.loads((Path(__file__).parents[2] / "cards.json").read_text())
    if (card := cards.get(name.lower())) is None:
        raise ValueError(f"the timed card must be {' or '.join(cards)}, but is {name!r}")
    for part in ("link", "ram"):
        key = f"{part}_gb_per_s"
        card[key] = _rate(f"SIMULATED_GPU_{part.upper()}_GB_S", card[key])
    return card


# This has the rates of the timed mode, and is None outside it.
CARD = _timed_card()
if CARD is not None:
    _driver.simulation_start_timing(ctypes.byref(_Card(**CARD)))


def busy_intervals(unit: str) -> list[tuple[float, float]]:
    """When one of UNITS was or will be busy in the timed mode, by `time.monotonic()`."""
    index = UNITS.index(unit)
    most = _driver.simulation_busy_intervals(index, None, ctypes.c_size_t(0))
    times = (ctypes.c_double * (2 * most))()
    count = min(most, _driver.simulation_busy_intervals(index, times, ctypes.c_size_t(most)))
    return list(zip(times[: 2 * count : 2], times[1 : 2 * count : 2], strict=True))


def configure(**settings: float) -> None:
    """Takes the fields of SimulationConfig, and resets the counts of calls and copies."""
    _driver.simulation_configure(ctypes.byref(_Config(**settings)))


def counts() -> Counts:
    result = Counts()
    _driver.simulation_counts(ctypes.byref(result))
    return result


def take_race() -> str | None:
    """Describes the last race on one of hostadam's streams, if any came since the last call."""
    global _known_races
    before, _known_races = _known_races, counts().races
    return _driver.simulation_last_race().decode() if _known_races > before else None


def fail(symbol: str, nth: int, result: int) -> None:
    """Makes the `nth` call of a driver function fail. An empty `symbol` counts every call."""
    _driver.simulation_fail(symbol.encode(), ctypes.c_int64(nth), result)


def compute(seconds: float) -> None:
    """Keeps torch's current stream busy, as a kernel would, at no cost to the CPU."""
    import torch

    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    _driver.simulation_compute(stream, ctypes.c_double(seconds * 1e6))


def peek(tensor: Any) -> Any:
    """A CPU copy of a contiguous CUDA tensor as it is now. It waits for nothing and is no race."""
    import torch

    with torch._C.DisableTorchFunction():
        copy = torch.empty_like(tensor, device="cpu", requires_grad=False)
        target, source = ctypes.c_void_p(copy.data_ptr()), ctypes.c_void_p(tensor.data_ptr())
    _driver.simulation_peek(target, source, ctypes.c_size_t(copy.nbytes))
    return copy
