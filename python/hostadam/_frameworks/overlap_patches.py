"""The rows for code that reads weights where the guard cannot watch, and for code that treats
gradients in its own way."""

import functools
import gc
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hostadam import _core
from hostadam._features import Feature
from hostadam._frameworks import table
from hostadam._frameworks.patching import Function, Undo
from hostadam._optim import attach
from hostadam._torch import shards

_GRAPHS = "torch.cuda.graphs"
_OFFLOAD, _OVERLAP = Feature.OFFLOAD, Feature.OVERLAP
_TO_WAIT = "to wait for an overlapped update"
_is_converting = ContextVar("is_converting", default=False)


@table.wraps("torch._dynamo.eval_frame", "_callback_from_stance", _TO_WAIT, _OVERLAP, _OVERLAP)
def wait_before_compiled_code(choose: Function, callback: Any, *args: Any, **kwargs: Any) -> Any:
    """Every compiled call asks this function what to run. Without the wait, dynamo would also meet
    the guard's function mode, and fall back to eager code."""
    if callback is not None:
        attach.GUARD.wait_and_rest()
    return choose(callback, *args, **kwargs)


@table.wraps(_GRAPHS, "CUDAGraph.replay", _TO_WAIT, _OVERLAP, _OVERLAP)
@table.wraps("torch.nn.modules.module", "Module.state_dict", _TO_WAIT, _OVERLAP, _OVERLAP)
def with_new_weights(read: Function, *args: Any, **kwargs: Any) -> Any:
    """The guard does not see into a graph. Nor does it see the calls of a signal handler that has
    interrupted one of torch's."""
    _core.await_every_update()
    return read(*args, **kwargs)


@table.wraps("torch.nn.parameter", "Parameter.__new__", _TO_WAIT, _OVERLAP, _OVERLAP)
def of_its_own_class(make: Function, *args: Any, **kwargs: Any) -> Any:
    """It demands that the given tensor keeps its class through `detach()`."""
    attach.settle(args, kwargs)
    return make(*args, **kwargs)


def capture_when_idle(capture_begin: Function, *args: Any, **kwargs: Any) -> Any:
    attach.note_cuda_graph_capture()
    return capture_begin(*args, **kwargs)


def note_replicas(initialize: Function, self: Any, parameters: Any, *more: Any, **kw: Any) -> Any:
    attach.add_replicas(self, parameters)
    return initialize(self, parameters, *more, **kw)


# Either feature has work in the background, and DDP's first steps matter to both.
for _feature in (_OFFLOAD, _OVERLAP):
    _reason = f"to learn that a graph owns memory, for {_feature.value}"
    table.wraps(_GRAPHS, "CUDAGraph.capture_begin", _reason, _feature, _feature)(capture_when_idle)
    _reason = f"to learn which gradients DDP reduces in place, for {_feature.value}"
    _row = "torch.nn.parallel.distributed", "DistributedDataParallel._ddp_init_helper"
    table.wraps(*_row, _reason, _feature, _feature)(note_replicas)

_reason = "to recognise the parameters whose hooks see unreduced gradients"
table.uses(shards.FSDP1_MODULE, shards.FSDP1_MARK, _reason, _OFFLOAD, _OFFLOAD)


@table.wraps("torch.nn.modules.module", "Module._apply", "to keep gradients off a GPU", _OFFLOAD)
def move_without_the_gradients(apply: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
    """`cuda()` and `to()` call this for each module, and bring its gradients along."""
    was_within = _is_converting.set(True)
    try:
        result = apply(module, *args, **kwargs)
    finally:
        _is_converting.reset(was_within)
    for param in module.parameters(recurse=False):
        if param.is_cuda:
            attach.offload_again(param)
    if was_within.old_value is not True:
        attach.follow_moved(module.parameters())
    return result


@table.wraps("torch.nn.modules.module", "Module.state_dict", "to make room for a save", _OFFLOAD)
def with_room_for_a_save(save: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
    """A save may gather or copy the weights on the GPU. Only a module's children get a prefix."""
    if not kwargs.get("prefix") and not torch.compiler.is_compiling():
        attach.make_room_to_save(module.parameters())
    return save(module, *args, **kwargs)


def with_a_new_limit(set_fraction: Function, *args: Any, **kwargs: Any) -> None:
    set_fraction(*args, **kwargs)
    attach.follow_all_groups()


for _module in ("torch.cuda", "torch.cuda.memory"):
    _reason = "to notice that gradients may not fit"
    table.wraps(_module, "set_per_process_memory_fraction", _reason, _OFFLOAD)(with_a_new_limit)


def find_what_came_before() -> None:
    """DDP usually wraps a model before it has an optimizer, and a graph may be captured then."""
    if torch.distributed.is_initialized() or torch.cuda.is_initialized():
        for found in gc.get_objects():
            if issubclass(type(found), DistributedDataParallel) and hasattr(found, "module"):
                attach.add_replicas(found, found.parameters())
            elif issubclass(type(found), torch.cuda.CUDAGraph):
                attach.note_cuda_graph_capture()


@table.extends(
    "torch.utils._foreach_utils",
    "_foreach_supported_types",
    "to clip offloaded gradients in one call",
    _OFFLOAD,
)
def accept_offloaded_gradients(types: list[type]) -> Undo:
    types.append(attach.OffloadedGradient)
    return functools.partial(types.remove, attach.OffloadedGradient)
