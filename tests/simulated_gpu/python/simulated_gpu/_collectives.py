"""NCCL needs real kernels, so gloo stands in for it, on CUDA tensors only."""

from types import ModuleType
from typing import Any

# torch removes a library's kernels when the library is freed.
_libraries: list[Any] = []


def replace_nccl(torch: ModuleType) -> None:
    c10d = torch.distributed.distributed_c10d
    c10d.Backend.default_device_backend_map["cuda"] = "gloo"
    create = c10d._new_process_group_helper

    def create_on_gloo(
        size: int, rank: int, ranks: Any, backend: str, *args: Any, **kw: Any
    ) -> Any:
        if "nccl" in backend or backend == c10d.Backend.UNDEFINED:
            # Like NCCL's, the group refuses CPU tensors unless gloo was asked for beside it.
            backend = "gloo" if "gloo" in backend else "cuda:gloo"
        return create(size, rank, ranks, c10d.Backend(backend), *args, **kw)

    def all_gather(part: Any, size: int, group: Any) -> Any:
        """DTensor's gather would take gloo's coalesced path, which is for CPU tensors only."""
        if isinstance(group, str):
            group = c10d._resolve_process_group(group)
        whole = part.new_empty(size * part.size(0), *part.shape[1:])
        group.allgather([list(whole.tensor_split(size))], [part.contiguous()]).wait()
        return whole

    c10d._new_process_group_helper = create_on_gloo
    _libraries.append(library := torch.library.Library("_c10d_functional", "IMPL"))
    library.impl("all_gather_into_tensor", all_gather, "CUDA")
