"""bench/whole_job.py fits the machine, counts what happens, and outlives a contender's failure."""

import json
import os
import subprocess
import sys

import pytest

import activity


@pytest.fixture
def whole_job(monkeypatch):
    # The benchmarks set variables for the peers.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    import whole_job

    return whole_job


@pytest.mark.parametrize(
    ("name", "gpu_gib", "host_gib", "folds", "expected"),
    [
        ("readme", 24, 64, False, (32, False)),
        ("readme", 24, 23, False, (8, False)),
        ("readme", 24, 23, True, (32, True)),
        ("zero3+hostadam", 24, 23, True, (2, False)),
        ("gpu", 80, 128, False, (32, False)),
        ("gpu", 24, 128, False, (8, False)),
    ],
)
def test_the_model_fits_the_card_and_the_host(whole_job, name, gpu_gib, host_gib, folds, expected):
    assert whole_job.deepest_run(name, 32, gpu_gib, host_gib, folds)[1:] == expected


def test_a_shallow_run_is_scaled_by_its_own_ceiling(whole_job):
    runs = [whole_job.Run(*run) for run in (("gpu", 32), ("gpu", 2), ("zero2", 2))]
    results = whole_job.Results(runs, [case := whole_job.Case(500, 8)])
    for run, seconds in zip(runs, ([2, 2, 2], [0.2, 0.2, 0.2], [0.8, 9, 0.7]), strict=True):
        others = dict.fromkeys(["busy", "gpu_bytes", "host_bytes", "parameters"], 1)
        others.update(downloaded_bytes=1, uploaded_bytes=1)
        results.found[run, case] = [{"seconds": value, **others} for value in seconds]
    assert [row[1:] for row in results.tables()[0][1:]] == [
        ["32", "2,000 (1.00)"],
        ["2", "500 (4.00)"],
    ]


@pytest.mark.usefixtures("whole_job")
def test_the_estimates_are_for_the_benchmarks_own_model_and_flags():
    import estimates
    from hostadam._placement.job import Job, Machine

    job = Job(estimates.llama(32), tokens=512, micro_batches=16)
    assert job.model.params == 8_030_261_248
    gpu, plain = (estimates.estimate(name, job) for name in ("gpu", "plain"))
    readme = estimates.estimate("readme", job._replace(machine=Machine(gpu_memory=18 << 30)))
    # On so small a card, each micro-batch sends 2 bytes a parameter over the link.
    assert gpu < plain < 16 * 2 * job.model.params / job.machine.link_bandwidth < readme
    assert estimates.estimate("torchao", job) is None


def test_a_profilers_trace_gives_busy_time_and_bytes():
    events = [
        {"cat": "kernel", "name": "gemm", "ts": 0, "dur": 3e6},
        {"cat": "kernel", "name": "on another stream", "ts": 2e6, "dur": 2e6},
        {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": 5e6, "dur": 1e6},
        {"cat": "gpu_memcpy", "name": "Memcpy DtoH (Device -> Pinned)", "ts": 6e6, "dur": 1e6},
    ]
    events[-1]["args"] = {"bytes": 70}
    found = activity.read_trace({"baseTimeNanoseconds": 15e9, "traceEvents": events}, -5)
    assert activity.busy_seconds(found.compute, [9, 11, 20]).tolist() == [1, 3]
    assert (found.download, found.downloaded_bytes, found.uploaded_bytes) == ([(16, 17)], 70, 0)


@pytest.mark.usefixtures("simulator")
def test_the_readmes_job_and_a_case_that_runs_out_of_memory(tmp_path, pytestconfig):
    root, file = pytestconfig.rootpath, tmp_path / "figures.json"
    command = [root / "scripts/simulate", "--timed", "4090", sys.executable]
    command += [root / "bench/whole_job.py", "--contenders=readme", "--cases", "8192x1", "64x4"]
    command += ["--layers=8", "--shrink=8", "--rounds=1", "--gpu-gib=0.45", "--json", file]
    result = subprocess.run([*command, "--timeline"], capture_output=True, text=True)
    assert "The GPU was idle while the launching thread was at" in result.stdout, result.stderr

    found = {(m["contender"], m["case"]): m for m in json.loads(file.read_text())["measurements"]}
    assert (result.returncode, found["readme", "8192x1"]["failure"]) == (1, "out of memory")
    assert found["gpu", "8192x1"]["downloaded_bytes"] < 1000
    # The gradients fit, so each goes down only once, and each weight down and up.
    ours = found["readme", "64x4"]
    crossed = (ours["downloaded_bytes"] + ours["uploaded_bytes"]) / ours["parameters"]
    assert crossed == pytest.approx(3 * 2, abs=0.1)


def test_the_readmes_flags_are_those_of_the_manual(whole_job, pytestconfig):
    flags = whole_job.CONTENDERS[whole_job.README].flags
    assert f"hostadam run {flags} --" in (pytestconfig.rootpath / "README.md").read_text()
