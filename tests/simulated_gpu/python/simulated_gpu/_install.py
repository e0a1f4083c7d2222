"""Replaces the parts of torch and the frameworks that would need real kernels."""

import atexit
import ctypes
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

from simulated_gpu import _collectives, _control, _optimizers, _threads

_CYCLES_PER_SECOND = 2e9


def _adapt_torch(torch: ModuleType) -> None:
    ctypes.CDLL(str(_control.LIBRARIES / "libsimulated_kernels.so")).simulation_replace_kernels()
    torch.cuda._sleep = lambda cycles: _control.compute(cycles / _CYCLES_PER_SECOND)
    # These have no CPU kernels. Attention falls back to its definition, unless it is only timed.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(_control.CARD is not None)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    # The profiler's CUPTI needs a real driver.
    torch.autograd._supported_activities = lambda: {torch.autograd.ProfilerActivity.CPU}
    _collectives.replace_nccl(torch)


def _hide_triton(import_utils: ModuleType) -> None:
    """TRL asks transformers whether it can use Triton, which needs a real driver."""
    vars(import_utils)["is_triton_available"] = lambda *_, **__: False


def _avoid_mixed_products(trl_kernels: ModuleType) -> None:
    """A product of 16-bit matrices into an fp32 one has no CPU kernel, and TRL has another way."""
    vars(trl_kernels)["_MM_OUT_DTYPE_DEVICES"] = ()


def _fail_after_a_race() -> None:
    if race := _control.take_race():
        print(f"simulated GPU: exiting with 1, because {race}", file=sys.stderr)
        sys.stderr.flush()
        os._exit(1)


def install() -> None:
    if "torch" in sys.modules:
        raise ImportError("simulated_gpu must be imported before torch")
    # torch would ask NVML, which is not simulated, how to share an expandable segment.
    os.environ["TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC"] = "0"
    # It is loaded by its path, because importing hostadam would import torch in every process.
    imports = Path(__file__).parents[4] / "python/hostadam/_frameworks/imports.py"
    when_imported = runpy.run_path(str(imports))["when_imported"]
    when_imported("torch", _adapt_torch)
    when_imported("deepspeed.ops.adam.fused_adam", _optimizers.replace_fused_adam)
    when_imported("bitsandbytes", _optimizers.replace_bitsandbytes)
    when_imported("transformers.utils.import_utils", _hide_triton)
    when_imported("trl.kernels.chunked_logprob", _avoid_mixed_products)
    # The timed mode looks for no races, and must not be slowed.
    if _control.CARD is None:
        _threads.follow_python()
        when_imported("torch", _threads.follow_autograd)
        when_imported("hostadam._core", _threads.follow_hostadam)
        when_imported("hostadam._weights.pending", _threads.follow_pending_tensors)
    atexit.register(_fail_after_a_race)
