"""Leaves ZeRO-Offload an fp32 master and one gradient buffer on the host, and nothing else.

DeepSpeed sums micro-batches in the model's dtype and widens only the result, so a gradient in that
dtype loses no bit. These classes act while the ZeRO optimizer is built, so that the other buffers
are never pinned: torch rounds a pinned block up to a power of two, and keeps it once it is freed.
"""

import os
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from hostadam._frameworks.deepspeed.mixin import Mixin, overrides
from hostadam._frameworks.deepspeed.releases import STAGE_1_AND_2, STAGE_3
from hostadam._frameworks.patching import Function, replaced
from hostadam._optim import attach

_CUDA_HOST_REGISTER_PORTABLE = 1


def _unpin(memory: Tensor, process: int) -> None:
    if os.getpid() == process:
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def _set_gradient(master: Tensor, gradient: Tensor) -> None:
    master.grad_dtype = gradient.dtype
    master.grad = gradient


class SmallBuffers(Mixin):
    """The part of the smaller buffers that all stages share."""

    _pins_gradients = False

    def construct(self, initialize: Function, *args: Any, **kwargs: Any) -> None:
        """Runs DeepSpeed's constructor. Only gradients cross the link, so only they are pinned."""
        offload = kwargs["offload_optimizer_config"]
        self._pins_gradients = offload.pin_memory and self._uses_cuda()
        kwargs["offload_optimizer_config"] = offload.model_copy(update={"pin_memory": False})
        initialize(self, *args, **kwargs)

    @staticmethod
    def _uses_cuda() -> bool:
        from deepspeed import get_accelerator

        return bool(get_accelerator().device_name() == "cuda")

    def _gradient_buffer(self, numel: int, dtype: torch.dtype) -> Tensor:
        memory = attach.zeros(self.optimizer, numel, dtype)
        if not self._pins_gradients or numel == 0:
            return memory
        address, flags = memory.data_ptr(), _CUDA_HOST_REGISTER_PORTABLE
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, memory.nbytes, flags))
        # The alias has a storage of its own, so the memory outlives it until it is unpinned.
        alias = from_dlpack(memory)
        weakref.finalize(alias.untyped_storage(), _unpin, memory, os.getpid()).atexit = False
        return alias


class SmallBuffersStage1And2(SmallBuffers):
    """The smaller buffers of ZeRO-1 and ZeRO-2."""

    @overrides(STAGE_1_AND_2)
    def initialize_optimizer_states(self) -> None:
        """In DeepSpeed this only creates the fp32 gradients."""
        self.param_buffer_of_bit16_for_cpu_offload_groups: list[Tensor] = []
        # DeepSpeed never reads this one.
        self.temp_grad_buffer_for_cpu_offload = torch.empty(0, device="cpu")
        self.cpu_offload_pin_memory = self._pins_gradients

        # Some releases do not check an fp16 sum for overflow until they widen it.
        dtypes = {self.gradient_accumulation_dtype, *(g.dtype for g in self.bit16_groups_flat)}
        dtype = torch.bfloat16 if dtypes == {torch.bfloat16} else torch.float32
        # The masters exist by now, and these two are read only on the gradients' way to the host.
        self.master_weights_and_grads_dtype = dtype
        self.low_precision_master_weights_and_grads = dtype != torch.float32
        for master in self.single_partition_of_fp32_groups:
            _set_gradient(master, self._gradient_buffer(master.numel(), dtype))


class SmallBuffersStage3(SmallBuffers):
    """The smaller buffers of ZeRO-3, where a gradient is a part of the sum of micro-batches."""

    @overrides(STAGE_3)
    def initialize_optimizer_states(self) -> None:
        """In DeepSpeed this only creates the fp32 gradients."""

    @overrides(STAGE_3)
    def _setup_for_real_optimizer(self) -> None:
        super()._setup_for_real_optimizer()
        sums = self._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        # There is a second buffer where some modules are kept in fp32.
        only = {self.grad_partitions_flat_buffer.dtype: self.grad_partitions_flat_buffer}
        buffers = getattr(self, "grad_partitions_flat_buffers", only)
        for buffer in buffers.values():
            buffer.data = self._gradient_buffer(buffer.numel(), buffer.dtype)

        used = dict.fromkeys(buffers, 0)
        for master, params in zip(self.fp32_partitioned_groups_flat, self.fp16_groups, strict=True):
            dtype = sums[params[0].ds_id].dtype
            gradient = buffers[dtype].narrow(0, used[dtype], master.numel())
            used[dtype] += master.numel()
            _set_gradient(master, gradient)
            parts = gradient.split([param.partition_numel() for param in params])
            sums.update(zip((param.ds_id for param in params), parts, strict=True))
        if len(buffers) == 1:
            # DeepSpeed converts each finished sum to this dtype, and copies it to the gradient.
            (self.master_weights_and_grads_dtype,) = buffers

    @overrides(STAGE_3)
    def _fp32_state_allgather(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "master_weights_and_grads_dtype", torch.float32):
            return super()._fp32_state_allgather(*args, **kwargs)

    @overrides(STAGE_3)
    def get_fp32_grad_partitions(self, *args: Any, **kwargs: Any) -> dict[int, dict[int, Tensor]]:
        groups = super().get_fp32_grad_partitions(*args, **kwargs)
        return {i: {j: grad.float() for j, grad in grads.items()} for i, grads in groups.items()}
