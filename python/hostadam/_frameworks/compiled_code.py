"""torch.compile and CUDA graphs read weights with no torch call that overlap could watch."""

from typing import Any

from hostadam._frameworks import table
from hostadam._frameworks.patching import Function
from hostadam._frameworks.table import When
from hostadam._optim import attach

_GRAPHS = "torch.cuda.graphs"
_TO_WAIT = "to wait for an overlapped update"


@table.wraps("torch._dynamo.eval_frame", "_callback_from_stance", _TO_WAIT)
def wait_before_compiled_code(choose: Function, callback: Any) -> Any:
    """Every compiled call asks this function what to run. Without the wait, dynamo would also meet
    overlap's function mode, and fall back to eager code."""
    if callback is not None:
        attach.wait_for_overlapped_updates()
    return choose(callback)


@table.wraps(_GRAPHS, "CUDAGraph.capture_begin", "to learn that a graph owns memory", When.IMPORT)
def capture_when_idle(capture_begin: Function, *args: Any, **kwargs: Any) -> Any:
    attach.before_cuda_graph_capture()
    return capture_begin(*args, **kwargs)


@table.wraps(_GRAPHS, "CUDAGraph.replay", _TO_WAIT)
def replay_with_new_weights(replay: Function, *args: Any, **kwargs: Any) -> Any:
    attach.wait_for_overlapped_updates()
    return replay(*args, **kwargs)
