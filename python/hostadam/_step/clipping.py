"""The global gradient norm, taken where each gradient lives."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hostadam import _core
from hostadam._torch import layouts, norm_groups, private, shards


def _squared_norms(grads: list[Any], engine: _core.Engine) -> list[float]:
    """Takes each in double precision, so that the fp32 clip factor is the same on any device."""
    grads = grads.copy()
    sums: list[Any] = engine.sums_of_squares(grads)
    elsewhere: defaultdict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for i, total in enumerate(sums):
        if total is not None:
            continue
        if isinstance(grad := grads[i], _core.GradientBuffer):
            if (total := grad.sum_of_squares) is None:
                (total,) = engine.sums_of_squares([grad.tensor])
            sums[i] = total * grad.scale * grad.scale
        elif layouts.is_opaque(grad):
            sums[i] = float(torch.linalg.vector_norm(grad, dtype=torch.float64)) ** 2
        else:
            grads[i] = torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
            elsewhere[grad.device, grad.dtype].append(i)

    # Every device starts its work before the first result is awaited.
    pending = [
        torch.stack(private.foreach_norm([grads[i] for i in positions], 2, dtype=torch.float64))
        for positions in elsewhere.values()
    ]
    for positions, norms in zip(elsewhere.values(), pending, strict=True):
        for i, norm in zip(positions, norms.tolist(), strict=True):
            sums[i] = norm * norm
    return sums


class _Ranks:
    """The ranks that add up the norm, according to `grad_norm_group`."""

    def __init__(self, setting: Any) -> None:
        self._setting = setting
        self.group = norm_groups.process_group(setting)
        self.members = set(dist.get_process_group_ranks(self.group))
        self._mesh_members: dict[int, set[int]] = {}

    def copies(self, param: Tensor) -> int:
        """Counts the ranks that hold the same elements of `param` as this one."""
        spanned, copies = {dist.get_rank()}, 1
        if shards.is_dtensor(param):
            mesh = param.device_mesh  # type: ignore[attr-defined]
            if id(mesh) not in self._mesh_members:
                self._mesh_members[id(mesh)] = set(mesh.mesh.flatten().tolist())
            spanned = self._mesh_members[id(mesh)]
            pairs = zip(mesh.shape, param.placements, strict=True)  # type: ignore[attr-defined]
            copies = math.prod(size for size, placement in pairs if placement.is_replicate())

        if not spanned <= self.members:
            raise ValueError(
                f"hostadam: grad_norm_group has the ranks {sorted(self.members)}, but a parameter "
                f"is spread over {sorted(spanned)}"
            )
        if self._setting is None and spanned != self.members:
            raise ValueError(
                "hostadam: max_grad_norm cannot tell whether the ranks hold replicas or shards. "
                "Pass grad_norm_group='replicated' (as under DDP), or 'world' or the process group "
                "whose ranks each hold another part (as under FSDP1 or pipeline parallelism)"
            )
        return copies * (len(self.members) // len(spanned) if self._setting == "replicated" else 1)

    def gather(self, value: float, params: list[Tensor]) -> list[float]:
        """Returns every rank's value. Adding the other ranks' zeros to a value is exact."""
        device = torch.device("cpu")
        if "cpu:" not in dist.get_backend_config(self.group):
            # A rank need not have made its GPU current, so its parameters' device comes first.
            own = (part.device for part in map(shards.local, params) if part.is_cuda)
            device = next(own, torch.device("cuda"))
        values = [0.0] * len(self.members)
        values[dist.get_rank(self.group)] = value
        tensor = torch.tensor(values, dtype=torch.float64, device=device)
        dist.all_reduce(tensor, group=self.group)
        return tensor.tolist()


def global_norm(
    params: list[Tensor],
    grads: list[Any],
    all_params: Iterable[Tensor],
    group_setting: Any,
    engine: _core.Engine,
) -> float:
    """`grads` are this rank's parts of the gradients of `params`. All ranks get one result."""
    # Sums are exactly rounded, so that the order of parameters and ranks does not matter.
    squares = _squared_norms(grads, engine)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return math.sqrt(math.fsum(squares))

    ranks = _Ranks(group_setting)
    # Those without a gradient count too, so that no rank waits for one that has raised.
    all_params = list(all_params)
    copies = {id(param): ranks.copies(param) for param in all_params}
    if group_setting == "replicated" and set(copies.values()) <= {len(ranks.members)}:
        # Every rank has the whole gradient. A collective would also hang under DDP's join(), where
        # a rank that has run out of data no longer steps.
        return math.sqrt(math.fsum(squares))
    mine = math.fsum(square / copies[id(p)] for p, square in zip(params, squares, strict=True))
    return math.sqrt(math.fsum(ranks.gather(mine, all_params)))


def clip_factor(norm: float, max_norm: float) -> float:
    """Returns the factor that torch.nn.utils.clip_grad_norm_ applies."""
    return min(max_norm / (norm + 1e-6), 1.0)
