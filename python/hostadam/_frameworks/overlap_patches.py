"""The patches that overlap needs: for code that reads weights where it cannot watch, and for code
that treats gradients in its own way."""

from typing import Any

from hostadam._frameworks import table
from hostadam._frameworks.patching import Function
from hostadam._frameworks.table import When
from hostadam._optim import attach_overlap

_GRAPHS = "torch.cuda.graphs"
_TO_WAIT = "to wait for an overlapped update"


@table.wraps("torch._dynamo.eval_frame", "_callback_from_stance", _TO_WAIT)
def wait_before_compiled_code(choose: Function, callback: Any) -> Any:
    """Every compiled call asks this function what to run. Without the wait, dynamo would also meet
    overlap's function mode, and fall back to eager code."""
    if callback is not None:
        attach_overlap.stop_watching_weights()
    return choose(callback)


@table.wraps(_GRAPHS, "CUDAGraph.capture_begin", "to learn that a graph owns memory", When.IMPORT)
def capture_when_idle(capture_begin: Function, *args: Any, **kwargs: Any) -> Any:
    attach_overlap.before_cuda_graph_capture()
    return capture_begin(*args, **kwargs)


@table.wraps(_GRAPHS, "CUDAGraph.replay", _TO_WAIT)
def replay_with_new_weights(replay: Function, *args: Any, **kwargs: Any) -> Any:
    attach_overlap.wait_for_overlapped_updates()
    return replay(*args, **kwargs)


@table.wraps("torch.nn.modules.module", "Module.state_dict", _TO_WAIT)
def wait_before_saving(state_dict: Function, *args: Any, **kwargs: Any) -> Any:
    """Overlap's function mode is not active on other threads, nor always in a signal handler."""
    attach_overlap.wait_for_overlapped_updates()
    return state_dict(*args, **kwargs)


@table.wraps(
    "torch.nn.parallel.distributed",
    "DistributedDataParallel._ddp_init_helper",
    "to learn which gradients DDP reduces in place",
    When.IMPORT,
)
def note_replicas(
    initialize: Function, self: Any, parameters: Any, *args: Any, **kwargs: Any
) -> Any:
    attach_overlap.add_replicas(self, parameters)
    return initialize(self, parameters, *args, **kwargs)


@table.extends(
    "torch.utils._foreach_utils",
    "_foreach_supported_types",
    "to clip offloaded gradients in one call",
)
def accept_offloaded_gradients(types: list[type]) -> None:
    types.append(attach_overlap.OffloadedGradient)
