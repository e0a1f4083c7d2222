"""Which cores and which NUMA node a rank takes, and what a step reports."""

import os
import time

import pytest
import torch

import hostadam
from hostadam._host import cores, system
from twins import Twins, run_python


def shares(machine, ranks, gpu_nodes=()):
    found = []
    for rank in range(ranks):
        machine.rank(rank, ranks, gpu_nodes)
        found.append(cores.share())
    return found


def test_four_ranks_divide_sixteen_cores_whatever_the_launcher_set(machine, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    machine.cpus(16)
    assert shares(machine, 4) == [(4, list(range(4 * r, 4 * r + 4)), -1) for r in range(4)]


def test_hyperthreads_of_a_core_go_to_one_rank(machine):
    machine.cpus(8)
    siblings = {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    machine.write(siblings, "sys/devices/system/cpu")
    assert [share.cpus for share in shares(machine, 2)] == [[0, 4, 1, 5], [2, 6, 3, 7]]


@pytest.mark.parametrize(
    ("version", "files"),
    [
        (2, {"cpu.max": "400000 100000"}),
        (1, {"cpu.cfs_quota_us": 400000, "cpu.cfs_period_us": 100000}),
    ],
)
def test_a_quota_is_divided(machine, version, files):
    machine.cpus(192)
    machine.join_cgroup(version, "/pod/app")
    machine.write(files, "cg/pod")
    machine.write({"cpu.max": "max 100000"} if version == 2 else {}, "cg/pod/app")
    assert [share.threads for share in shares(machine, 2)] == [2, 2]
    assert shares(machine, 8)[0].threads == 1


def test_cores_bound_per_rank_are_not_divided_again_but_a_jobs_are(machine):
    machine.cpus(64, usable=range(8))
    assert shares(machine, 4)[0].threads == 8
    machine.join_cgroup(2, "/job/task_0")
    machine.write(
        {"task_0/cpuset.cpus.effective": "0-7", "cpuset.cpus.effective": "0-31"}, "cg/job"
    )
    assert shares(machine, 4)[0].threads == 8
    machine.write({"cpuset.cpus.effective": "0-7"}, "cg/job")
    assert shares(machine, 4)[0].threads == 2


def test_ranks_divide_openmps_places_unless_the_program_has_bound_them(machine, monkeypatch):
    monkeypatch.setattr(cores, "_openmp_places", lambda: [{n, n + 1} for n in range(0, 8, 2)])
    machine.cpus(8, usable=[0, 1])
    assert shares(machine, 1) == [(8, list(range(8)), -1)]
    assert shares(machine, 2) == [(4, [0, 1, 2, 3], -1), (4, [4, 5, 6, 7], -1)]
    machine.cpus(8, usable=[4, 5, 6])
    assert shares(machine, 1) == [(3, [], -1)]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_the_update_is_not_kept_to_the_core_to_which_openmp_binds_the_main_thread():
    code = """
        import os, sys
        os.sched_setaffinity(0, two := set(sorted(os.sched_getaffinity(0))[:2]))
        import torch, hostadam

        def threads():
            return set(map(int, os.listdir("/proc/self/task")))

        (first,) = os.sched_getaffinity(0)
        param = torch.ones(1 << 22, requires_grad=True)
        param.sum().backward()
        assert hostadam.AdamW([param], num_threads=64).stats()["threads"] == 2
        optimizer, before = hostadam.AdamW([param], overlap=True), threads()
        optimizer.step()
        optimizer.synchronize()
        assert optimizer.stats()["threads"] == 2
        # They are oneTBB's worker, which is bound only while it works, and the background thread.
        new = threads() - before
        assert len(new) == 2 and two in map(os.sched_getaffinity, new), new
        assert os.sched_getaffinity(0) == {first}
    """
    run_python(code, OMP_PROC_BIND="true", OMP_PLACES="threads", OMP_NUM_THREADS="1")


def test_each_rank_gets_its_own_cores_near_its_gpu(machine):
    machine.cpus(16, nodes=[range(0, 16, 2), range(1, 16, 2)])
    assert shares(machine, 4, [1, 0, 0, 1]) == [
        (4, [1, 3, 5, 7], 1),
        (4, [0, 2, 4, 6], 0),
        (4, [8, 10, 12, 14], 0),
        (4, [9, 11, 13, 15], 1),
    ]
    assert shares(machine, 1, [1]) == [(8, list(range(1, 16, 2)), 1)]
    assert shares(machine, 4, [1])[3] == (4, list(range(1, 16, 2)), 1)
    assert shares(machine, 2, [-1, -1]) == [(8, list(range(8)), -1), (8, list(range(8, 16)), -1)]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (1, 0)),
        ({"LOCAL_SIZE": "4", "LOCAL_RANK": "3", "WORLD_SIZE": "32"}, (4, 3)),
        ({"WORLD_SIZE": "32", "LOCAL_RANK": "1"}, (8, 1)),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_LOCALID": "2"}, (3, 2)),
        ({"SLURM_NTASKS_PER_NODE": "4", "SLURM_LOCALID": "0"}, (1, 0)),
    ],
)
def test_launchers(machine, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert system.local_ranks(gpus=8) == expected


def test_an_explicit_setting_wins(monkeypatch):
    def threads(**extras):
        return hostadam.AdamW([torch.ones(1)], **extras).stats()["threads"]

    usable = threads()
    monkeypatch.setattr(cores, "share", lambda: cores.Share(1, [0], -1))
    monkeypatch.setenv("HOSTADAM_NUM_THREADS", str(usable))
    assert (threads(), threads(num_threads=1)) == (usable, 1)
    monkeypatch.setenv("HOSTADAM_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="HOSTADAM_NUM_THREADS must be a number"):
        threads()


def test_a_refused_binding_is_not_fatal(monkeypatch, place):
    monkeypatch.setattr(cores, "share", lambda: cores.Share(2, [8000, 8001], 77))
    Twins(place, shapes=[(1 << 20,)]).train()


def test_state_asks_for_its_node(monkeypatch):
    monkeypatch.setattr(cores, "share", lambda: cores.Share(1, [], 0))
    twins = Twins(torch.clone, shapes=[(1 << 20,)])
    twins.train(1)
    address = twins.ours.state[twins.params[0]]["exp_avg"].data_ptr()
    policies = dict(line.split()[:2] for line in system.read("/proc/self/numa_maps").splitlines())
    if not policies:
        pytest.skip("this kernel has no NUMA support")
    assert policies[f"{address - address % 4096:x}"] == "prefer:0"


def test_idle_workers_sleep():
    Twins(torch.clone, shapes=[(1 << 22,)]).train(1)
    time.sleep(0.3)
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.1


def test_stats_and_the_profiler(place):
    twins = Twins(place, torch.bfloat16, [(1 << 20,)], amsgrad=True, extras={"max_grad_norm": 1e9})
    with torch.profiler.profile() as profile:
        twins.train(1)
    spans = {"Optimizer.step#AdamW.step", "hostadam::grad_norm", "hostadam::update"}
    assert spans <= {event.name for event in profile.events()}

    stats, piped = twins.ours.stats(), place is not torch.clone
    sizes = {"moments": 8, "amsgrad": 4, "weight_precision": 2, "staging": 96 * piped}
    sizes["total"] = sum(sizes.values())
    assert stats["host_bytes"] == {
        "gradients": 0,
        **{use: size << 20 for use, size in sizes.items()},
    }
    ran = {phase for phase, seconds in stats["last_step_seconds"].items() if seconds > 0}
    copies = {"waiting", "copy_in", "copy_out"} if piped else set()
    assert ran == {"total", "norm", "update", "other", *copies}


def test_a_step_starts_no_process_and_writes_no_file():
    run_python(
        """
        import os, sys, torch
        torch.optim.SGD([torch.ones(1)])  # What torch itself does for any optimizer.
        seen = []
        def watch(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
            starts = event in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system")
            if writes or starts or event == "os.mkdir":
                seen.append((event, args))
        sys.addaudithook(watch)
        from twins import Twins
        Twins(torch.clone, shapes=[(1 << 20,)]).train()
        assert not seen, seen
        """,
        PATH="",
        CUDA_HOME="",
        HOME="/nonexistent",
        PYTHONDONTWRITEBYTECODE="1",
    )
