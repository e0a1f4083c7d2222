"""The first tests save on several ranks, and the last ones resume their files on one."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import engines
import hostadam
import toys
from test_torch_parallel import start, whole_moments
from toys import assert_near, assert_same


def test_save_a_distributed_checkpoint(shared):
    module, optimizer = start("fsdp2", torch.bfloat16)
    optimizer.max_grad_norm = None
    toys.train(module, optimizer, range(3), torch.bfloat16)
    saved = dict(zip("mo", get_state_dict(module, optimizer), strict=True))
    dcp.save(saved, checkpoint_id=shared / "fsdp2")
    losses = toys.train(module, optimizer, range(3, 6), torch.bfloat16)
    expected = losses, whole_moments(module, optimizer)
    if dist.get_rank() == 0:
        torch.save(expected, shared / "fsdp2.pt")


@pytest.mark.usefixtures("deepspeed_engines")
@pytest.mark.parametrize("stage", [2, 3])
def test_save_a_universal_checkpoint(shared, stage):
    hostadam.deepspeed.enable()
    engine = engines.start(engines.config(stage))
    engines.train(engine, range(3))
    folder = shared / f"zero{stage}"
    engine.save_checkpoint(folder, "plain")
    expected = engines.train(engine, range(3, 6))
    if dist.get_rank() == 0:
        torch.save(expected, folder / "expected.pt")
    engines.make_universal(folder)


@pytest.mark.job(ranks=1)
def test_a_distributed_checkpoint(shared):
    module, optimizer = start("fsdp2", torch.bfloat16)
    optimizer.max_grad_norm = None
    saved = dict(zip("mo", get_state_dict(module, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=shared / "fsdp2")
    set_state_dict(module, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    losses, moments = torch.load(shared / "fsdp2.pt")
    assert_same(toys.train(module, optimizer, range(3, 6), torch.bfloat16), losses)
    assert_same(whole_moments(module, optimizer), moments)


@pytest.mark.job(ranks=1)
@pytest.mark.usefixtures("deepspeed_engines")
@pytest.mark.parametrize("stage", [2, 3])
def test_a_universal_checkpoint(shared, stage):
    hostadam.deepspeed.enable()
    engine = engines.start(engines.config(stage, checkpoint={"load_universal": True}))
    folder = shared / f"zero{stage}"
    engine.load_checkpoint(folder, "universal")
    # DeepSpeed adds up the norm rank by rank, so the clip factor may differ in its last bit.
    assert_near(engines.train(engine, range(3, 6)), torch.load(folder / "expected.pt"), 1e-5)
    toys.assert_kernel_ran_on_shards(engine.basic_optimizer, toys.PARAMETERS, 3)
