"""torch's ZeroRedundancyOptimizer."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hostadam._features import Feature
from hostadam._frameworks import table
from hostadam._frameworks.patching import Function
from hostadam._optim.attach import ours
from hostadam._torch import layouts

_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"
_BROADCAST = table.uses(_MODULE, "_broadcast_object", "to send our state one tensor at a time")


def _broadcast_by_tensor(
    broadcast: Function,
    state_dict: Any,
    src_rank: int,
    group: Any,
    device: torch.device,
    **more: Any,
) -> Any:
    """The original puts a rank's whole state on the GPU as one pickle, and unpickles it there.
    Here that pickle has only the shapes, and the tensors follow one at a time."""
    is_source = dist.get_rank() == src_rank
    outline = tree_map_only(Tensor, lambda value: value.to("meta"), state_dict)
    outline = broadcast(outline, src_rank=src_rank, group=group, device=device, **more)
    values = (leaf for leaf in tree_leaves(state_dict) if isinstance(leaf, Tensor))

    def fill(like: Tensor) -> Tensor:
        # It travels as bytes, since NCCL has no int16, and in the memory order that int8 needs.
        in_transit = torch.empty(like.nbytes, dtype=torch.uint8, device=device)
        value = in_transit.view(like.dtype).as_strided(like.shape, layouts.dense_strides(like))
        if is_source:
            value.copy_(original := next(values))
        dist.broadcast(in_transit, src_rank, group)
        return original if is_source else value.cpu()

    return tree_map_only(Tensor, fill, outline)


@table.wraps(
    _MODULE,
    "ZeroRedundancyOptimizer._init_local_optimizer",
    "to take the norm over all partitions",
    Feature.NAMES,
)
def clip_across_partitions(build: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    build(self, *args, **kwargs)
    if inner := ours(self.optim):
        inner.grad_norm_group = self.process_group


@table.wraps(
    _MODULE, "ZeroRedundancyOptimizer.consolidate_state_dict", "to gather the state on the host"
)
def gather_on_the_host(consolidate: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    if ours(getattr(self, "optim", None)) is None:
        return consolidate(self, *args, **kwargs)
    with _BROADCAST.wrapped(_broadcast_by_tensor):
        return consolidate(self, *args, **kwargs)


@table.wraps(_MODULE, "ZeroRedundancyOptimizer.load_state_dict", "to keep the state off the GPU")
def load_on_the_host(
    load: Function, self: Any, state_dict: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """The original puts each state on its parameter's device, twice."""
    inner: Any = getattr(self, "optim", None)
    if ours(inner) is None:
        load(self, state_dict, *args, **kwargs)
        return
    load(self, {**state_dict, "state": {}}, *args, **kwargs)
    groups = [
        {**group, "params": [self._param_to_index[p] for p in group["params"]]}
        for group in inner.param_groups
    ]
    mine = {index for group in groups for index in group["params"]}
    state = {index: entry for index, entry in state_dict["state"].items() if index in mine}
    inner.load_state_dict({"state": state, "param_groups": groups})
