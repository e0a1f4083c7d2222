"""Does ZeRO-Offload's passes over host memory (unscale and clip, Adam, narrow, clear) as one.

DeepSpeed's `step()` still runs. It finds the norm and the factor, and hostadam then updates all
masters in one call, which writes the model's weights too.
"""

import contextlib
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hostadam._frameworks.deepspeed.mixin import Mixin, overrides
from hostadam._frameworks.deepspeed.releases import STAGE_1_AND_2, STAGE_3
from hostadam._frameworks.patching import replaced
from hostadam._optim import attach
from hostadam._optim.attach import Segment, Segments, StepRequest


class Partition(NamedTuple):
    """One rank's part of a parameter group or a sub-group."""

    master: Tensor
    # The same elements in the model's dtype, where the model's parameters find them.
    weights: Tensor
    params: list[Tensor]


class OnePass(Mixin):
    """The part of the one-pass step that all stages share."""

    _multiplier = 1.0
    _is_stepping = False

    def _partitions(self) -> list[Partition]:
        """Returns the partitions whose masters are on the host."""
        raise NotImplementedError

    def _clears_gradients(self) -> bool:
        """A parameter that gets no gradient in the next step must not find this step's, which is
        still multiplied by the loss scale."""
        return True

    def _segments(self) -> Segments:
        wholes = [Segment(p.master, 0, p.master.numel(), p.weights) for p in self._partitions()]
        return Segments(wholes, self._clears_gradients())

    def _update(self) -> None:
        request = StepRequest(self._multiplier, segments=self._segments())
        with attach.requested(self.optimizer, request):
            self.optimizer.step()

    @overrides()
    def step(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "_is_stepping", True):
            result = super().step(*args, **kwargs)
        if self.overflow and self._clears_gradients():
            for partition in self._partitions():
                assert partition.master.grad is not None
                partition.master.grad.zero_()
        return result


def _one() -> Tensor:
    """DeepSpeed scales this in place of the gradient, which yields exactly its factor."""
    return torch.ones(1, dtype=torch.float32, device="cpu")


class _Done:
    """The stand-in for a tensor or a list of them, which ignores whatever is done to it."""

    def _itself(self, *args: Any, **kwargs: Any) -> "_Done":
        return self

    __getattr__ = __getitem__ = __call__ = _itself


class OnePassStage1And2(OnePass):
    """The one-pass step of ZeRO-1 and ZeRO-2."""

    # `step()` copies from the first of these lists to the last, and then clears the gradients.
    _LISTS = (
        "single_partition_of_fp32_groups",
        "param_buffer_of_bit16_for_cpu_offload_groups",
        "parallel_partitioned_bit16_groups",
    )

    def _partitions(self) -> list[Partition]:
        return [
            Partition(master, self.get_bit16_param_group(i)[0].detach(), self.bit16_groups[i])
            for i, master in enumerate(self.single_partition_of_fp32_groups)
        ]

    @overrides(STAGE_1_AND_2)
    def step(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as self._skipped_copies:
            return super().step(*args, **kwargs)

    @overrides(STAGE_1_AND_2)
    def unscale_and_clip_grads(self, grad_groups_flat: Any, total_norm: Any) -> None:
        super().unscale_and_clip_grads([factor := _one()], total_norm)
        self._multiplier = factor.item()

    @overrides(STAGE_1_AND_2)
    def _optimizer_step(self, group_no: int) -> None:
        if group_no > 0:
            return
        self._update()
        self._lazy_init_hp_params_optimizer_state()
        for name in filter(vars(self).__contains__, self._LISTS):
            done = [_Done()] * len(self.bit16_groups)
            self._skipped_copies.enter_context(replaced(self, name, done))

    @overrides(STAGE_1_AND_2)
    def reset_cpu_buffers(self) -> None:
        """`step()` calls this after its copies, and before it gathers the weights."""
        super().reset_cpu_buffers()
        if self._is_stepping:
            self._skipped_copies.close()


class OnePassStage3(OnePass):
    """The one-pass step of ZeRO-3."""

    def _host_sub_groups(self) -> list[int]:
        """`offload_optimizer.ratio` leaves the first sub-groups on the GPU, and to DeepSpeed."""
        return [i for i, device in self.subgroup_to_device.items() if device == "cpu"]

    def _partitions(self) -> list[Partition]:
        masters, weights = self.fp32_partitioned_groups_flat, self.fp16_partitioned_groups_flat
        return [
            Partition(masters[i], weights[i].detach(), self.fp16_groups[i])
            for i in self._host_sub_groups()
        ]

    def _clears_gradients(self) -> bool:
        # With this method, DeepSpeed itself clears the gradients that a step has not written.
        return not hasattr(self, "_fill_missing_grad_partitions")

    @overrides(STAGE_3)
    def unscale_and_clip_grads(self, sub_group_id: int, total_norm: Any) -> None:
        if self.subgroup_to_device[sub_group_id] != "cpu":
            super().unscale_and_clip_grads(sub_group_id, total_norm)
            return
        master = SimpleNamespace(grad=_one())
        with replaced(self, "fp32_partitioned_groups_flat", {sub_group_id: master}):
            super().unscale_and_clip_grads(sub_group_id, total_norm)
        self._multiplier = master.grad.item()

    @overrides(STAGE_3)
    def _optimizer_step(self, sub_group_id: int) -> None:
        if self.subgroup_to_device[sub_group_id] != "cpu":
            super()._optimizer_step(sub_group_id)
        elif sub_group_id == len(self.fp16_groups) - 1:
            try:
                for i in self._host_sub_groups():
                    group = self.optimizer.param_groups[self.sub_group_to_group_id[i]]
                    group["params"].append(self.fp32_partitioned_groups_flat[i])
                self._update()
            finally:
                self._clear_fp32_optimizer_param_groups()

    @overrides(STAGE_3)
    def _reassign_or_swap_out_partitioned_parameters(self, sub_group_id: int) -> None:
        if self._is_stepping and self.subgroup_to_device[sub_group_id] == "cpu":
            self._unflatten_partitioned_parameters(sub_group_id)
        else:
            super()._reassign_or_swap_out_partitioned_parameters(sub_group_id)
