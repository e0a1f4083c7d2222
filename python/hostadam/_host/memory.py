"""Whether new state fits, asked before a page is touched: Linux would agree, then kill us."""

import os
import re
import resource
from collections.abc import Sequence
from typing import Any, NamedTuple

from hostadam import _core
from hostadam._host import command, cores, system

GIB = 1 << 30
_SMALLEST_CHECKED_BYTES = 1 << 20


class Room(NamedTuple):
    """The memory that is free under one limit."""

    free_bytes: int
    limit: str
    is_shared: bool = True


def gib(nbytes: float) -> str:
    return f"{nbytes / GIB:.2f} GiB"


def rooms() -> list[Room]:
    """What is left under each limit. Cache that the system can drop counts as free."""
    found = []
    machine = system.fields("/proc/meminfo")
    if "MemAvailable" in machine:
        found.append(
            Room(machine["MemAvailable"] + machine.get("SwapFree", 0), "the machine's memory")
        )

    for folder in system.cgroup_folders("memory"):
        stat = system.fields(folder / "memory.stat")
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            # Past this a job is not killed, but stalls.
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = system.read(folder / limit_file), system.read(folder / usage_file)
            # Version 1 spells "no limit" as a number just below 2**63.
            if limit.isdigit() and usage.isdigit() and int(limit) < 2**62:
                kinds = ("inactive_file", "active_file", "slab_reclaimable")
                cache = sum(stat.get(prefix + kind, 0) for kind in kinds)
                name = f"the {gib(int(limit))} limit of cgroup {folder}"
                found.append(
                    Room(int(limit) - int(usage) + cache, name, not folder.name.startswith("task_"))
                )

    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        used = system.fields("/proc/self/status").get("VmSize", 0)
        found.append(Room(address_space - used, "RLIMIT_AS (ulimit -v)", is_shared=False))
    return found


def _anonymous_mappings(pid: int) -> list[tuple[int, bool]]:
    """The anonymous bytes of each of a process's mappings, and whether fork leaves it out."""
    pattern = r"^Anonymous:\s+(\d+) kB$(?:\n(?!VmFlags).*)*\nVmFlags:(.*)$"
    mappings = re.findall(pattern, system.read(f"/proc/{pid}/smaps"), re.MULTILINE)
    return [(int(size) << 10, "dc" in flags.split()) for size, flags in mappings]


def _pooled_bytes(pid: int) -> int:
    """A process's resident state. Its slabs are the anonymous mappings that fork leaves out."""
    return sum(size for size, is_left_out in _anonymous_mappings(pid) if is_left_out)


def _are_slabs_marked() -> bool:
    """gVisor does not show which mappings fork leaves out."""
    _slab = _core.allocate_blocks([1])
    return any(is_left_out for _, is_left_out in _anonymous_mappings(os.getpid()))


def _other_ranks() -> list[int]:
    """A launcher makes the ranks siblings; under Lightning the first is the parent of the rest."""
    me, parent = os.getpid(), os.getppid()
    pids = [int(folder.name) for folder in (system.ROOT / "proc").glob("[0-9]*")]
    related = [p for p in pids if system.fields(f"/proc/{p}/status").get("PPid") in (me, parent)]
    return [pid for pid in (*related, parent) if pid != me]


def _lead_of_the_others(count: int) -> int:
    """How many more bytes of state `count` other ranks hold than if each held this one's."""
    if _are_slabs_marked():
        return sum(map(_pooled_bytes, _other_ranks())) - count * _pooled_bytes(os.getpid())
    # Any of their memory may be state, and a job that fits must not be refused.
    totals = [sum(size for size, _ in _anonymous_mappings(pid)) for pid in _other_ranks()]
    return sum(sorted(totals)[-count:])


def _what_would_fit(fitting: list[tuple[dict[str, Any], str]]) -> str:
    if not fitting:
        return "No state_dtype or weight_bits would fit."
    options, size = fitting[0]
    if whole := command.with_options(options):
        return f"This would fit, in {size}:\n\n    {whole}\n\n"
    listed = (f"{' with '.join(f'{k}={v!r}' for k, v in one.items())} ({n})" for one, n in fitting)
    return f"These would fit: {', '.join(listed)}."


def check(
    needed: int,
    alternatives: Sequence[tuple[dict[str, Any], int]],
    freed: int = 0,
    alone: bool = False,
    advice: str = "",
) -> None:
    """Raises MemoryError unless `needed` more bytes fit, here and on each other local rank.

    `alternatives` has other options, the best first, with the bytes that they need.
    `freed` bytes go before the new ones
    are touched. With `alone`, nothing is assumed of the other ranks. `advice` joins the message.
    """
    if needed < _SMALLEST_CHECKED_BYTES or os.environ.get("HOSTADAM_MEMORY_CHECK") == "0":
        return
    ranks = 1 if alone else system.local_ranks(len(cores.gpu_nodes()[0]))[0]
    limits = rooms()
    if all(needed * (ranks if room.is_shared else 1) <= room.free_bytes + freed for room in limits):
        return

    # Each rank is taken to end up as large as this one. The others are read after the free memory,
    # so that a page which one of them touches in between is never counted twice.
    ahead = _lead_of_the_others(ranks - 1) if ranks > 1 else 0

    def demand(nbytes: int, room: Room) -> int:
        return max(nbytes, nbytes * ranks - ahead) if room.is_shared else nbytes

    def shortfall(nbytes: int, room: Room) -> int:
        return demand(nbytes, room) - room.free_bytes - freed

    room = max(limits, key=lambda room: shortfall(needed, room))
    if shortfall(needed, room) <= 0:
        return
    fitting = [
        (options, gib(demand(nbytes, room)))
        for options, nbytes in alternatives
        if all(shortfall(nbytes, other) <= 0 for other in limits)
    ]
    total, available = demand(needed, room), max(room.free_bytes + freed, 0)
    shared = room.is_shared and ranks > 1
    raise MemoryError(
        f"hostadam: the optimizer state needs {total} more bytes ({gib(total)})"
        + (f" for {ranks} local ranks" if shared else "")
        + f", but {available} bytes ({gib(available)}) are available under {room.limit}. "
        + (f"{advice} " if advice else "")
        + _what_would_fit(fitting)
        + " `hostadam plan` sizes a job before it starts."
        + (" If the other ranks need less, set HOSTADAM_MEMORY_CHECK=0." if shared else "")
    )
