"""These tests run on every rank of a job, started by tests/python/test_frameworks.py."""

import datetime
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import hostadam
from on_the_cpu import HAS_GPU


@pytest.fixture(scope="session", autouse=True)
def _job():
    if HAS_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "cpu:gloo,cuda:nccl" if HAS_GPU else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=300))
    yield
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor)
        monkeypatch.setattr(torch.cpu.Stream, "synchronize", lambda _: None, raising=False)
        # FSDP1 counts on this to copy out of a buffer that it reuses, as it does from a GPU.
        monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor, **_: tensor.clone())
    with mock.patch.dict(os.environ):
        yield
    hostadam.deepspeed.disable()


@pytest.fixture
def shared():
    """One folder for all ranks, and for later jobs of the same test."""
    return Path(os.environ["SHARED_FOLDER"])


@pytest.fixture
def folder(shared, request):
    return shared / re.sub(r"\W", "_", request.node.name)
