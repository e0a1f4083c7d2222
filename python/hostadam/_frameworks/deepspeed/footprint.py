"""Counts what an engine keeps on the host, for the line that it logs."""

from typing import Any

from hostadam import _options
from hostadam._optim import attach
from hostadam._placement import cost


def of(engine: Any) -> tuple[int, int]:
    """Returns the elements that this rank updates, and its host bytes once it has stepped.

    DeepSpeed's buffers exist by now, and the moments do not.
    """
    worker = attach.ours(engine.basic_optimizer)
    assert worker is not None
    zero, groups = engine.optimizer, worker.param_groups
    # ZeRO-3 lists its masters in the groups only during a step.
    sub_groups = enumerate(getattr(zero, "fp32_partitioned_groups_flat", ()))
    masters = [(master, groups[zero.sub_group_to_group_id[i]]) for i, master in sub_groups]
    masters += [(param, group) for group in groups for param in group["params"]]
    if hasattr(zero, "backup_optimizer"):
        masters = [(master, group) for master, group in masters if master.is_cpu]
    moments = sum(
        master.numel() * cost.state_bytes(master.dtype, _options.Precision.of(group))
        for master, group in masters
    )

    buffers = [tensor for master, _ in masters for tensor in (master, master.grad)]
    buffers += getattr(zero, "param_buffer_of_bit16_for_cpu_offload_groups", ())
    buffers.append(getattr(zero, "grad_partitions_flat_buffer", None))
    storages = [t.untyped_storage() for t in buffers if t is not None and t.is_cpu]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    return sum(master.numel() for master, _ in masters), round(moments) + held
