"""Tabulates hostadam-bench for every format at 128M parameters, on AVX-512 and AVX2 or on NEON."""

import harness  # isort: skip

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hostadam import _core


def runs_on(isa: str, environment: dict[str, str]) -> list[dict[str, Any]]:
    threads = _core.Engine(0).num_threads
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.json")
        options = [f"--benchmark_filter=host.*/{isa}/threads:{threads}/", f"--benchmark_out={file}"]
        command = [str(harness.BUILD / "bench/hostadam-bench"), str(1 << 27), *options]
        subprocess.run(command, check=True, capture_output=True, env=environment)
        return list(json.loads(file.read_text())["benchmarks"])


def main() -> None:
    runs = [run for each in harness.environments().items() for run in runs_on(*each)]
    rows: dict[tuple[str, str], list[str]] = {}
    header = ["Weights", "State"]
    for run in runs:
        _, _, weight, state, isa, *_ = (part.rpartition(":")[2] for part in run["name"].split("/"))
        if f"{isa}: of the ceiling" not in header:
            header += [f"{isa}: of the ceiling", "over fused", "through LibTorch"]
        rows.setdefault((weight, state), [weight, state]).extend(
            [
                f"{run['of_ceiling']:.0%} of {run['GB_per_s'] / run['of_ceiling']:.0f} GB/s",
                f"{run['fused_time_ratio']:.2f}x",
                f"{run['libtorch_api_time_ratio'] - 1:+.0%}",
            ]
        )
    harness.print_table(header, rows.values())


if __name__ == "__main__":
    main()
