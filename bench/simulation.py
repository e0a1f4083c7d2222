"""The simulated GPU, for benchmarks. Import it before torch."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/simulated_gpu/python"))
import simulated_gpu as simulated_gpu

# Assumed, not measured: what a copy adds on the link, and the CPU time of a call or a batch entry.
COSTS = {"copy_us": 1.5, "call_us": 3.0, "batch_entry_us": 0.5}
