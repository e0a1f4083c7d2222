"""Gets the frameworks past their CUDA-only guards. As a program, it then runs a script."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()


def skip_where_fsdp1_cannot_offload_a_full_model():
    """On a CPU, torch 2.11 crashes in the model's own state_dict(), whatever the optimizer."""
    if not HAS_GPU and torch.__version__ < "2.16":
        pytest.skip("needs a GPU or a later torch")


def start_deepspeed():
    import deepspeed

    # A shared-memory all-reduce for CPUs, which would be compiled at start-up.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("nccl" if HAS_GPU else "gloo")


if __name__ == "__main__":
    start_deepspeed()
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
    # gloo may abort at exit while another rank is still talking to it.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
