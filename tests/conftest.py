import gc
import os
import sys
from pathlib import Path

import pytest
import torch

# scripts/simulate has imported it before torch.
SIMULATOR = sys.modules.get("simulated_gpu")
# DeepSpeed looks for ninja on PATH.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# Tests compare the bits of two runs, and a GPU's fused attention adds gradients in no fixed order.
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_mem_efficient_sdp(False)
torch.backends.cuda.enable_cudnn_sdp(False)


def pytest_collection_modifyitems(items):
    # Under the simulator nothing is skipped: if it is broken, the tests fail.
    if not (SIMULATOR or torch.cuda.is_available()):
        skip = pytest.mark.skip(reason="needs a GPU, or scripts/simulate")
        for item in items:
            if item.get_closest_marker("gpu") or item.get_closest_marker("frameworks"):
                item.add_marker(skip)


@pytest.fixture(autouse=True)
def _no_race():
    yield
    if SIMULATOR:
        SIMULATOR.configure()
        assert SIMULATOR.take_race() is None


@pytest.fixture
def simulator():
    """For what only the simulated GPU can show, such as a failure or the bytes that were copied."""
    if not SIMULATOR:
        pytest.skip("needs scripts/simulate")
    # An earlier test's optimizer would keep the process's pinned ring alive.
    gc.collect()
    return SIMULATOR


@pytest.fixture
def late_copies():
    """Returns a function that gives the simulated GPU's copies random delays up to these."""

    def delay(download_us, upload_us):
        if SIMULATOR:
            SIMULATOR.configure(download_jitter_us=download_us, upload_jitter_us=upload_us)

    return delay


@pytest.fixture
def leave_bytes_free():
    """Returns a function that caps the card at so much more than is in use, for one test."""

    def cap(nbytes):
        gc.collect()
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        room = torch.cuda.memory_reserved() + nbytes
        torch.cuda.set_per_process_memory_fraction(min(room / total, 1.0))

    yield cap
    torch.cuda.set_per_process_memory_fraction(1.0)
