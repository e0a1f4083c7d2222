"""Says which of an optimizer's options have turned out to do nothing."""

from collections.abc import Iterator
from typing import Any

import torch

from hostadam._advice import voice
from hostadam._advice.sizes import size
from hostadam._optim import attach
from hostadam._options import Precision
from hostadam._torch import gpu_memory


def _causes(optimizer: Any) -> Iterator[tuple[str, str]]:
    config, stats, groups = attach.config_of(optimizer), optimizer.stats(), optimizer.param_groups
    params = [param for group in groups for param in group["params"] if param.requires_grad]
    gpus = {param.device.index for param in params if param.is_cuda}
    is_all_on_the_gpu = not stats["host_bytes"]["moments"]

    if not stats["host_bytes"]["gradients"]:
        for name in ("accumulation_dtype", "bytes_in_flight"):
            yield name, "no gradient has had to leave the GPU"
        if config.offloads_gradients:
            yield "offload_gradients", "DDP or a hook of the program's holds the gradients"
    if not any(param.dtype == torch.bfloat16 for param in params):
        yield "weight_bits", "no weight is in bfloat16"
    for name in ("state_dtype", "weight_bits") if is_all_on_the_gpu else ():
        yield name, "no state is in RAM"
    rounds = any(Precision.of(group) != Precision() for group in groups)
    if not rounds and config.accumulation_dtype != "bfloat16":
        yield "seed", "none of these formats rounds at random"
    if config.max_grad_norm is None:
        yield "grad_norm_group", "max_grad_norm is not set"
    if attach.habits_of(optimizer).unwatched >= len(params):
        yield "overlap", "the program holds other tensors with the weights' memory, or moves them"
    if not stats["gpu_state_bytes"]:
        yield (
            "gpu_state_bytes",
            "no parameter's state fits in it" if gpus else "no weight is on a GPU",
        )
    elif config.gpu_state_bytes > (card := min(map(gpu_memory.limit, gpus))):
        yield "gpu_state_bytes", f"it is no limit on a card of {size(card)}"


def report(optimizer: Any) -> None:
    """DeepSpeed's engines refuse the options that they cannot use."""
    given, level = attach.config_of(optimizer).changes(), voice.level_for(optimizer)
    if given and voice.is_heard(level) and not attach.is_driven(optimizer):
        for name, cause in dict(_causes(optimizer)).items():
            if name in given:
                voice.say(f"{name}={given[name]} has had no effect so far, as {cause}", level)
