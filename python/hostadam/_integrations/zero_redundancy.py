"""torch's ZeroRedundancyOptimizer."""

from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hostadam import _tensors
from hostadam._integrations.patching import Function, around, ours, wrapped


def _broadcast_by_tensor(
    broadcast: Function, state_dict: Any, src_rank: int, group: Any, device: torch.device
) -> Any:
    """The original puts a rank's whole state on the GPU as one pickle, and unpickles it there.
    Here that pickle has only the shapes, and the tensors follow one at a time."""
    is_source = dist.get_rank() == src_rank
    outline = tree_map_only(Tensor, lambda value: value.to("meta"), state_dict)
    outline = broadcast(outline, src_rank=src_rank, group=group, device=device)
    values = (leaf for leaf in tree_leaves(state_dict) if isinstance(leaf, Tensor))

    def fill(like: Tensor) -> Tensor:
        # As bytes, since NCCL has no int16, and in memory order, on which int8 state depends.
        in_transit = torch.empty(like.nbytes, dtype=torch.uint8, device=device)
        value = in_transit.view(like.dtype).as_strided(like.shape, _tensors.dense_strides(like))
        if is_source:
            value.copy_(original := next(values))
        dist.broadcast(in_transit, src_rank, group)
        return original if is_source else value.cpu()

    return tree_map_only(Tensor, fill, outline)


def patch(module: ModuleType) -> None:
    @around(module.ZeroRedundancyOptimizer, "_init_local_optimizer")
    def clip_across_partitions(build: Function, self: Any) -> None:
        build(self)
        if inner := ours(self.optim):
            inner._runtime.grad_norm_group = self.process_group

    @around(module.ZeroRedundancyOptimizer, "consolidate_state_dict")
    def gather_on_the_host(consolidate: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if ours(getattr(self, "optim", None)) is None:
            return consolidate(self, *args, **kwargs)
        with wrapped(module, "_broadcast_object", _broadcast_by_tensor):
            return consolidate(self, *args, **kwargs)

    @around(module.ZeroRedundancyOptimizer, "load_state_dict")
    def load_on_the_host(load: Function, self: Any, state_dict: dict[str, Any]) -> None:
        """The original puts each state on its parameter's device, twice."""
        inner = ours(getattr(self, "optim", None))
        if inner is None:
            load(self, state_dict)
            return
        load(self, {**state_dict, "state": {}})
        groups = [
            {**group, "params": [self._param_to_index[p] for p in group["params"]]}
            for group in inner.param_groups
        ]
        mine = {index for group in groups for index in group["params"]}
        state = {index: entry for index, entry in state_dict["state"].items() if index in mine}
        inner.load_state_dict({"state": state, "param_groups": groups})
