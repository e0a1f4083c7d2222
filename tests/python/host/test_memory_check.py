"""State that cannot fit is refused before a page is touched, and state that fits never is."""

import os
import subprocess
import sys

import pytest
import torch

import hostadam
from hostadam._host import memory as host_memory
from machines import MIB
from twins import Twins, memory


def limit(machine, version, folder, most, used, cache=0):
    names = [
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ("memory.max", "memory.current", ""),
    ]
    limit_file, usage_file, prefix = names[version - 1]
    stat = f"{prefix}inactive_file {cache * MIB // 2}\n{prefix}active_file {cache * MIB // 2}"
    most = most * MIB if most else (9223372036854771712, "max")[version - 1]
    machine.write({limit_file: most, usage_file: used * MIB, "memory.stat": stat}, folder)


def wanting_400_mib():
    param = torch.zeros(50 * MIB)
    param.grad = param.detach()
    return hostadam.AdamW([param])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("scheduler", ["slurm", "kubernetes"])
def test_four_ranks_of_400_mib_under_1_gib(machine, version, scheduler):
    if scheduler == "slurm":
        machine.join_cgroup(version, "/job_7/step_0/task_2")
        limit(machine, version, "cg/job_7/step_0/task_2", None, 10)
        limit(machine, version, "cg/job_7", 1024, 100)
    else:
        machine.join_cgroup(version, "/kubepods/pod1/app", mounted="/kubepods/pod1/app")
        limit(machine, version, "cg", 1024, 100)
    machine.rank(2, 4)
    optimizer, before = wanting_400_mib(), memory()
    with pytest.raises(MemoryError) as caught:
        optimizer.step()
    assert memory() - before < 20 * MIB
    assert not optimizer.state
    assert f"needs {1600 * MIB} more bytes (1.56 GiB) for 4 local ranks" in str(caught.value)
    assert f"but {924 * MIB} bytes (0.90 GiB) are available under the 1.00 GiB" in str(caught.value)
    assert "fit: state_dtype='bfloat16' (0.78 GiB), state_dtype='int8' (0.42 GiB)." in str(
        caught.value
    )

    optimizer.param_groups[0]["state_dtype"] = "bfloat16"
    optimizer.step()
    assert optimizer.updated_elements == 50 * MIB


def test_no_format_is_suggested_that_fsdp1_would_refuse(machine):
    machine.write({"proc/meminfo": f"MemAvailable: {300 * 1024} kB"})
    optimizer = wanting_400_mib()
    optimizer.param_groups[0]["params"][0]._fsdp_flattened = True
    with pytest.raises(MemoryError, match="No state_dtype or weight_bits would fit"):
        optimizer.step()


@pytest.mark.parametrize("version", [1, 2])
def test_cache_counts_as_free(machine, version):
    machine.join_cgroup(version, "/")
    limit(machine, version, "cg", 1024, 1000, cache=380)
    host_memory.check(400 * MIB, {})
    with pytest.raises(MemoryError, match="No state_dtype or weight_bits would fit"):
        host_memory.check(410 * MIB, {})


def test_what_other_ranks_hold_is_not_counted_twice(machine, monkeypatch):
    machine.write({"proc/meminfo": f"MemAvailable: {850 * 1024} kB"})
    machine.rank(0, 4)
    slab = f"Anonymous: {400 * 1024} kB\nSwap: 0 kB\nVmFlags: rd wr dc hg"
    heap = f"Anonymous: {900 * 1024} kB\nVmFlags: rd wr"
    machine.write({"smaps": "Anonymous: 0 kB\nVmFlags: rd wr dc"}, f"proc/{os.getpid()}")
    for pid, parent in ((1000001, os.getppid()), (1000002, 1000009)):
        machine.write({"status": f"PPid:\t{parent}", "smaps": f"{heap}\n{slab}"}, f"proc/{pid}")
    with pytest.raises(MemoryError, match=f"needs {1200 * MIB} more bytes"):
        host_memory.check(400 * MIB, {})
    machine.write({"status": f"PPid:\t{os.getppid()}"}, "proc/1000002")
    host_memory.check(400 * MIB, {})

    monkeypatch.setenv("HOSTADAM_MEMORY_CHECK", "0")
    host_memory.check(9000 * MIB, {})


def test_a_late_rank_is_not_refused_where_the_kernel_does_not_mark_slabs(machine):
    """These are gVisor's flags. Of the two other processes, only one can be a rank."""
    machine.rank(1, 2)
    for pid, mib in ((os.getpid(), 900), (1000001, 450), (1000002, 100)):
        smaps = f"Anonymous: {mib * 1024} kB\nVmFlags: rd wr mr mw me ac"
        machine.write({"status": f"PPid:\t{os.getppid()}", "smaps": smaps}, f"proc/{pid}")
    machine.write({"proc/meminfo": f"MemAvailable: {600 * 1024} kB"})
    host_memory.check(400 * MIB, {})
    with pytest.raises(MemoryError, match=f"needs {650 * MIB} more bytes"):
        host_memory.check(550 * MIB, {})


def test_a_real_ranks_state_is_found():
    code = """if True:
        import torch, hostadam
        param = torch.ones(10 << 20)
        param.grad = torch.ones(10 << 20)
        optimizer = hostadam.AdamW([param])
        optimizer.step()
        input("ready\\n")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as rank:
        rank.stdout.readline()
        assert rank.pid in host_memory._other_ranks()
        assert host_memory._are_slabs_marked()
        assert host_memory._pooled_bytes(rank.pid) == pytest.approx(80 * MIB, rel=0.01)
        rank.communicate(b"\n")


def test_a_load_counts_the_state_that_it_replaces(machine):
    twins = Twins(torch.clone, shapes=[(MIB,)])
    twins.train(1)
    other = hostadam.AdamW([torch.zeros(MIB)])
    other.load_state_dict(twins.ours.state_dict())
    machine.write({"proc/meminfo": "MemAvailable: 1 kB"})
    twins.ours.load_state_dict(other.state_dict())
    twins.train(1)
    with pytest.raises(MemoryError, match="the machine's memory"):
        hostadam.AdamW([torch.zeros(MIB)]).load_state_dict(other.state_dict())


def test_a_throttling_limit_under_a_mount_point_with_a_space(machine):
    mount = r"3 2 0:1 / /my\040cg rw - cgroup2 none rw"
    machine.write({"proc/self/cgroup": "0::/job", "proc/self/mountinfo": mount})
    machine.write({"memory.high": 1000, "memory.max": "max", "memory.current": 400}, "my cg/job")
    assert [room.free_bytes for room in hostadam._host.memory.rooms()][1:] == [600]
