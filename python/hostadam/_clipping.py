"""The global gradient norm, taken where each gradient lives."""

import math
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from hostadam import _core


def global_norm(grads: list[Tensor], engine: _core.Engine) -> float:
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise RuntimeError(
            "hostadam: max_grad_norm cannot tell whether several ranks hold replicas or shards; "
            "leave it None and use your framework's gradient clipping"
        )

    sums = engine.sums_of_squares(grads)
    elsewhere: defaultdict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for i, total in enumerate(sums):
        if total is None:
            elsewhere[grads[i].device, grads[i].dtype].append(i)

    # Every device starts its work before the first result is awaited.
    pending = [
        torch.stack(torch._foreach_norm([grads[i] for i in positions], 2, dtype=torch.float32))
        for positions in elsewhere.values()
    ]
    squares = [total for total in sums if total is not None]
    squares += [norm * norm for norms in pending for norm in norms.tolist()]
    # An exactly rounded sum, so the order of the parameters does not matter.
    return math.sqrt(math.fsum(squares))


def clip_factor(norm: float, max_norm: float) -> float:
    """The factor that torch.nn.utils.clip_grad_norm_ applies."""
    return min(max_norm / (norm + 1e-6), 1.0)
