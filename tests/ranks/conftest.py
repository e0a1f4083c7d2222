"""These tests run on every rank of a job, on up to two GPUs. job.py has the mechanism."""

import datetime
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hostadam
import job
from toys import DEVICE


def pytest_configure(config):
    if not job.IS_RANK:
        config.pluginmanager.register(job.Dispatcher(config))


def pytest_runtestloop(session):
    if not job.IS_RANK or session.testsfailed:
        return None
    job.serve(session)
    return True


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.frameworks)


@pytest.fixture(scope="session", autouse=True)
def _process_group():
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo",
        f"file://{os.environ['STORE_FILE']}",
        datetime.timedelta(seconds=job.TEST_SECONDS),
        world_size=int(os.environ["WORLD_SIZE"]),
        rank=int(os.environ["RANK"]),
    )
    yield
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _clean_slate():
    with mock.patch.dict(os.environ):
        yield
    hostadam.deepspeed.disable()


@pytest.fixture
def shared():
    """One folder for all ranks, and for later jobs of the same file."""
    return Path(os.environ["SHARED_FOLDER"])


@pytest.fixture
def folder(shared, request):
    return shared / re.sub(r"\W", "_", request.node.nodeid.partition("tests/ranks/")[2])


@pytest.fixture
def deepspeed_engines(monkeypatch):
    """Destroys each engine that a test starts, since its hooks would keep its GPU memory."""
    import deepspeed

    engines, initialize = [], deepspeed.DeepSpeedEngine.__init__

    def remember(engine, *args, **kwargs):
        initialize(engine, *args, **kwargs)
        engines.append(engine)

    monkeypatch.setattr(deepspeed.DeepSpeedEngine, "__init__", remember)
    deepspeed.init_distributed()
    yield
    while engines:
        engines.pop().destroy()
