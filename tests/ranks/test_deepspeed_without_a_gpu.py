"""DeepSpeed's CPU accelerator, under which the kernel writes the model's weights itself."""

import deepspeed
import pytest

import hostadam
from engines import config, forget_releases, start, train
from toys import assert_same

pytestmark = pytest.mark.job(ranks=1, DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("stage", [2, 3])
def test_one_pass_equals_separate_passes(monkeypatch, stage):
    # DeepSpeed would compile a shared-memory all-reduce at start-up.
    monkeypatch.setitem(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)
    hostadam.deepspeed.enable()
    in_one_pass = train(start(config(stage)), range(3))
    forget_releases(monkeypatch)
    assert_same(train(start(config(stage)), range(3)), in_one_pass)
