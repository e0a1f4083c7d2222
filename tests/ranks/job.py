"""Runs each test of this folder on every rank of a distributed job, and reports it as one test.

The pytest that the user starts collects the tests as usual, but sends each test's name to the ranks
in place of running it. Each rank is a pytest process too. A failure ends the job, since the other
rank may be left waiting in a collective, and the next test starts a new one.
"""

import contextlib
import os
import subprocess
import sys
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path

import pytest
import torch
from _pytest.runner import runtestprotocol

MOST_RANKS = min(torch.cuda.device_count(), 2)
IS_RANK = "HOSTADAM_TEST_PIPE" in os.environ
# The first DeepSpeed test compiles the stock optimizer.
TEST_SECONDS = 600
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


def serve(session):
    """The test loop of a rank."""
    items = {item.nodeid: item for item in session.items}
    pipe = Connection(int(os.environ["HOSTADAM_TEST_PIPE"]))
    while (name := pipe.recv()) is not None:
        # With a parent as the next item, the fixtures of the session and the module stay.
        reports = runtestprotocol(items[name], log=False, nextitem=items[name].parent)
        pipe.send([report._to_json() for report in reports])


class Job:
    """The ranks for one file. They get `environment` on top of this process's own."""

    def __init__(self, file, folder, shared, ranks=MOST_RANKS, **environment):
        self.logs = [folder / f"rank-{rank}.log" for rank in range(ranks)]
        self.pipes, self.processes = [], []
        for rank, log in enumerate(self.logs):
            ours, theirs = Pipe()
            settings = {
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": ranks,
                "LOCAL_WORLD_SIZE": ranks,
                # The frameworks demand a port, but the ranks meet through a file.
                "MASTER_PORT": 0,
                "STORE_FILE": folder / "store",
                "SHARED_FOLDER": shared,
                "HOSTADAM_TEST_PIPE": theirs.fileno(),
                "OMP_NUM_THREADS": 1,
                "DS_ACCELERATOR": "cuda",
                "DS_SKIP_CUDA_CHECK": 1,
                **LOOPBACK,
                **environment,
            }
            inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
            options = ["--tb=short", "-p", "no:cacheprovider", "--disable-warnings"]
            with theirs, log.open("w") as output:
                process = subprocess.Popen(
                    [sys.executable, "-m", "pytest", *options, file],
                    cwd=Path(__file__).parents[2],
                    env={**inherited, **{key: str(value) for key, value in settings.items()}},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    pass_fds=[theirs.fileno()],
                )
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, item):
        """Returns the reports of the first rank that fails, or else those of the last to pass."""
        waiting, deadline = list(self.pipes), time.monotonic() + TEST_SECONDS
        try:
            for pipe in waiting:
                pipe.send(item.nodeid)
            while waiting:
                if not (ready := wait(waiting, deadline - time.monotonic())):
                    return self._failure(item, f"no result after {TEST_SECONDS} s")
                waiting.remove(ready[0])
                reports = list(map(pytest.TestReport._from_json, ready[0].recv()))
                if any(report.failed for report in reports):
                    break
        except (EOFError, ConnectionError):
            return self._failure(item, "a rank has died")
        return reports

    def _failure(self, item, cause):
        text = "\n".join([cause, *(f"{log}:\n{log.read_text()[-5000:]}" for log in self.logs)])
        phases = (("setup", "passed", None), ("call", "failed", text), ("teardown", "passed", None))
        return [
            pytest.TestReport(item.nodeid, item.location, {}, outcome, message, phase)
            for phase, outcome, message in phases
        ]

    def end(self, wait_seconds):
        for pipe in self.pipes:
            with contextlib.suppress(ConnectionError):
                pipe.send(None)
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(wait_seconds)
            process.kill()
            process.wait()


class Dispatcher:
    """The pytest plugin of the process that the user has started."""

    def __init__(self, config):
        self._config = config
        self._job = self._job_is_for = self._shared = None

    def _job_for(self, item):
        marker = item.get_closest_marker("job")
        wanted = item.path, marker.kwargs if marker else {}
        if self._job is None or wanted != self._job_is_for:
            self._end_job(wait_seconds=30)
            folders = self._config._tmp_path_factory
            self._shared = self._shared or folders.mktemp("shared")
            self._job = Job(item.path, folders.mktemp("job"), self._shared, **wanted[1])
            self._job_is_for = wanted
        return self._job

    def _end_job(self, wait_seconds):
        if self._job is not None:
            self._job.end(wait_seconds)
        self._job = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if item.path.parent != Path(__file__).parent or MOST_RANKS == 0:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports = self._job_for(item).run(item)
        if any(report.failed for report in reports):
            self._end_job(wait_seconds=0)
        elif nextitem is None or nextitem.path != item.path:
            self._end_job(wait_seconds=30)
        # This process has set nothing up, but the test before this one may have.
        item.session._setupstate.teardown_exact(nextitem)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_sessionfinish(self):
        self._end_job(wait_seconds=0)
