"""Which cores, how many threads and which NUMA node a rank takes."""

import ctypes
import math
import os
from typing import NamedTuple

import torch

from hostadam._host import system


class Share(NamedTuple):
    """One rank's part of the machine. Empty `cpus` and a node of -1 bind nothing.

    `threads` counts the calling thread, which also launches the GPU's work.
    """

    threads: int
    cpus: list[int]
    numa_node: int


def cpu_quota() -> float:
    """In CPUs; infinite if there is none."""
    quotas = [math.inf]
    for folder in system.cgroup_folders("cpu"):
        v1 = [system.read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = system.read(folder / "cpu.max").split() or v1
        if quota.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas)


def node_cpus() -> dict[int, set[int]]:
    folder = "/sys/devices/system/node"
    nodes = system.id_list(system.read(f"{folder}/online"))
    return {n: set(system.id_list(system.read(f"{folder}/node{n}/cpulist"))) for n in nodes}


def gpu_nodes() -> tuple[list[int], int]:
    """The NUMA node of each visible GPU, and the current GPU. CUDA is never started for this."""
    if not torch.cuda.is_initialized():
        return [], 0
    nodes = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        nodes.append(int(system.read(f"/sys/bus/pci/devices/{address}/numa_node") or -1))
    return nodes, torch.cuda.current_device()


def _job_cpus() -> int:
    """How many CPUs all the local ranks have between them. Slurm gives each task a cpuset too."""
    for folder in system.cgroup_folders("cpuset"):
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus"):
            if not folder.name.startswith("task_") and (cpus := system.read(folder / name)):
                return len(system.id_list(cpus))
    return len(system.id_list(system.read("/sys/devices/system/cpu/online")))


def _by_core(cpus: set[int]) -> list[int]:
    """Hyperthreads of one core side by side, so that a slice takes whole cores."""

    def core(cpu: int) -> list[int]:
        siblings = f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        return [*(system.id_list(system.read(siblings)) or [cpu]), cpu]

    return sorted(cpus, key=core)


def _openmp_places() -> list[set[int]]:
    """The sets of CPUs among which torch's OpenMP binds its threads. By default there are none."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "omp_get_num_places"):
        return []
    places = []
    for place in range(process.omp_get_num_places()):
        cpus = (ctypes.c_int * process.omp_get_place_num_procs(place))()
        process.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


def behind_openmps_binding() -> list[int]:
    """The CPUs of all of OpenMP's places, if it has bound this thread to the first of them.

    It does so as torch loads, under OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY. New threads
    inherit that binding, unless they are given these CPUs.
    """
    places = _openmp_places()
    is_bound = places[:1] == [os.sched_getaffinity(0)]
    return sorted(set().union(*places)) if is_bound else []


def share() -> Share:
    """OMP_NUM_THREADS plays no part: launchers set it to 1 whatever the machine."""
    widened = behind_openmps_binding()
    usable = set(widened) or os.sched_getaffinity(0)
    gpus, current = gpu_nodes()
    ranks, rank = system.local_ranks(len(gpus))
    nodes = node_cpus()
    node = gpus[current] if gpus and len(nodes) > 1 else -1
    near = usable & nodes.get(node, set())
    if not near:
        node, near = -1, usable

    if len(usable) * ranks <= _job_cpus() and (ranks > 1 or node < 0):
        threads, cpus = len(usable), widened  # The launcher has bound this rank, or it is alone.
    elif node >= 0 and len(gpus) < ranks:
        # Each rank sees only its own GPU, so which others share the node is not known.
        threads, cpus = len(near) // math.ceil(ranks / len(nodes)), sorted(near)
    else:
        # Rank i drives GPU i.
        sharing = [i for i in range(ranks) if node < 0 or gpus[i] == node or i == rank]
        first, last = (len(near) * (sharing.index(rank) + k) // len(sharing) for k in (0, 1))
        cpus = _by_core(near)[first:last]
        threads = len(cpus)
    return Share(max(int(min(threads, cpu_quota() / ranks)), 1), cpus, node)
