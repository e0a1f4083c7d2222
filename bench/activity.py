"""Records what the GPU was doing, and shows where the job left it idle."""

import json
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

_SAMPLE_SECONDS = 0.002
_SHADES = " .:-=+*#"
_COLUMNS = 100

Times = NDArray[np.float64]
# Each has its start and its end, in seconds of `time.monotonic()`.
Intervals = list[tuple[float, float]]


class Activity(NamedTuple):
    compute: Intervals
    download: Intervals
    upload: Intervals
    downloaded_bytes: int
    uploaded_bytes: int


def busy_seconds(intervals: Intervals, edges: Any) -> Times:
    """How much of the time between each two neighbouring edges lies in some interval."""
    times, totals = [0.0], [0.0]
    for start, end in sorted(intervals):
        if end > (start := max(start, times[-1])):
            times += [start, end]
            totals += [totals[-1], totals[-1] + end - start]
    return np.asarray(np.diff(np.interp(edges, times, totals)))


class SimulatorRecorder:
    """The timed GPU keeps a record anyway, so this costs the job nothing."""

    def __init__(self, simulator: Any) -> None:
        self._simulator, self._before = simulator, simulator.counts()

    def stop(self) -> Activity:
        compute, download, upload = map(self._simulator.busy_intervals, self._simulator.UNITS)
        before, after = self._before, self._simulator.counts()
        down = after.downloaded_bytes - before.downloaded_bytes
        return Activity(
            compute, download, upload, down, after.uploaded_bytes - before.uploaded_bytes
        )


def read_trace(trace: dict[str, Any], offset_seconds: float) -> Activity:
    """Reads the profiler's Chrome trace. Adding the offset to its times gives monotonic ones."""
    lanes: dict[str, Intervals] = {"": [], "DtoH": [], "HtoD": []}
    copied: Counter[str] = Counter()
    base = trace.get("baseTimeNanoseconds", 0) / 1e9 + offset_seconds
    for event in trace["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memset", "gpu_memcpy"):
            lane = next(
                (name for name in ("DtoH", "HtoD") if f"Memcpy {name}" in event["name"]), ""
            )
            start = base + event["ts"] / 1e6
            lanes[lane].append((start, start + event["dur"] / 1e6))
            copied[lane] += event.get("args", {}).get("bytes", 0)
    return Activity(lanes[""], lanes["DtoH"], lanes["HtoD"], copied["DtoH"], copied["HtoD"])


class ProfilerRecorder:
    """On hardware the profiler records. It slows each launch, so it gets a step of its own."""

    def __init__(self) -> None:
        self._profiler = torch.profiler.profile()
        self._profiler.start()

    def stop(self) -> Activity:
        self._profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            self._profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
            return read_trace(json.loads(path.read_bytes()), time.monotonic() - time.time())


def _place(frame: FrameType | None) -> str:
    """Names the innermost line outside torch. For one of hostadam's, it adds the job's own line."""
    places: list[str] = []
    while frame is not None:
        path = Path(frame.f_code.co_filename)
        is_ours = "hostadam" in path.parts[-4:-1]
        if "torch" not in path.parts and not (is_ours and places):
            places.append(f"{path.parent.name}/{path.name}:{frame.f_lineno}")
            if not is_ours:
                break
        frame = frame.f_back
    return " from ".join(places) or "torch"


class Sampler(threading.Thread):
    """Notes where the launching thread is: the main one, or during backward autograd's own."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._samples: list[tuple[float, float, str]] = []
        self.start()

    def run(self) -> None:
        main = threading.main_thread().ident or 0
        while True:
            frames = sys._current_frames()
            pythons = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy")}
            place = _place(frames[next(iter(frames.keys() - pythons), main)])
            # A frame keeps the tensors of its function alive.
            del frames
            self._samples.append(
                (time.monotonic(), time.process_time() - time.thread_time(), place)
            )
            time.sleep(_SAMPLE_SECONDS)

    def timeline(self, activity: Activity, start: float, end: float) -> str:
        times, cpu, places = zip(*self._samples.copy(), strict=True)
        edges = np.linspace(start, end, _COLUMNS + 1)
        lanes = {
            "GPU": busy_seconds(activity.compute, edges),
            "download": busy_seconds(activity.download, edges),
            "upload": busy_seconds(activity.upload, edges),
            "CPUs": np.diff(np.interp(edges, times, cpu)) / torch.get_num_threads(),
        }
        lines = [f"One step of {end - start:.2f} s, where '{_SHADES}' runs from idle to busy:"]
        for name, seconds in lanes.items():
            levels = np.clip(seconds / np.diff(edges), 0, 1) * (len(_SHADES) - 1)
            strip = "".join(_SHADES[round(level)] for level in levels)
            lines.append(f"{name:>8} [{strip}] {seconds.sum() / (end - start):4.0%}")

        edges = np.clip(times, start, end)
        idle: dict[str, float] = dict.fromkeys(places, 0.0)
        gaps = np.diff(edges) - busy_seconds(activity.compute, edges)
        for place, gap in zip(places[1:], gaps, strict=True):
            idle[place] += gap
        lines.append("The GPU was idle while the launching thread was at:")
        worst = sorted(idle, key=idle.__getitem__, reverse=True)[:6]
        return "\n".join([*lines, *(f"{idle[place]:8.3f} s  {place}" for place in worst)])
