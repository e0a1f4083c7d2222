"""Reads /proc and /sys."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
# The package imports this module before torch, whose OpenMP may bind the thread to one core.
CPUS_AT_IMPORT = os.sched_getaffinity(0)


def read(path: str | Path) -> str:
    """Empty for a file that this kernel or container does not offer."""
    try:
        return (ROOT / str(path).lstrip("/")).read_text(errors="replace").strip()
    except OSError:
        return ""


def fields(path: str | Path) -> dict[str, int]:
    """The `name value` or `Name: value kB` lines of a file, in bytes."""
    lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", read(path), re.MULTILINE)
    return {name: int(value) * (1024 if unit else 1) for name, value, unit in lines}


def id_list(text: str) -> list[int]:
    """Reads "0-3,8"."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [n for first, last in ranges for n in range(int(first), int(last or first) + 1)]


def cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and each visible ancestor, innermost first, under v1 and v2."""
    memberships = [line.split(":", 2) for line in read("/proc/self/cgroup").splitlines()]
    for line in read("/proc/self/mountinfo").splitlines():
        left, _, right = line.partition(" - ")
        kind, *_, options = right.split()
        mounted, mount_point = (
            re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
            for field in left.split()[3:5]
        )
        for _, controllers, path in memberships:
            v1 = kind == "cgroup" and controller in {*options.split(",")} & {
                *controllers.split(",")
            }
            if v1 or (kind == "cgroup2" and not controllers):
                # A container may see only the subtree that begins at `mounted`.
                inside = (
                    Path(path).relative_to(mounted)
                    if Path(path).is_relative_to(mounted)
                    else Path()
                )
                yield from (mount_point / folder for folder in (inside, *inside.parents))


def local_ranks(gpus: int) -> tuple[int, int]:
    """How many ranks share this machine, and which this one is."""
    launchers = [
        ("LOCAL_WORLD_SIZE", "LOCAL_RANK"),  # torchrun, Accelerate
        ("LOCAL_SIZE", "LOCAL_RANK"),  # deepspeed
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
        ("WORLD_SIZE", "LOCAL_RANK"),  # Lightning, which starts at most one rank per GPU
        ("SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID"),  # as in "4(x2),3"
    ]
    for size, rank in launchers:
        counts = re.findall(r"(\d+)(?:\(x\d+\))?", os.environ.get(size, ""))
        index = os.environ.get(rank, "")
        if counts and index.isdigit():
            count = min(map(int, counts))
            if size == "WORLD_SIZE":
                count = min(count, gpus)
            if count > 1 or size != "WORLD_SIZE":
                return max(count, int(index) + 1), int(index)
    return 1, 0
