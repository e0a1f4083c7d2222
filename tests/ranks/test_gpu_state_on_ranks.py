"""`gpu_state_bytes` under DDP and FSDP."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import hostadam
import toys
from test_torch_parallel import LIMIT, SETTINGS, start, whole_moments

BUDGET = "18KiB"


def with_budget(name, budget, dtype=torch.float32, **extras):
    module, plain = start(name, dtype)
    extras.update(max_grad_norm=LIMIT, grad_norm_group=plain.grad_norm_group)
    return module, hostadam.AdamW(module.parameters(), gpu_state_bytes=budget, **SETTINGS, **extras)


def load(run, folder):
    saved = dict(zip("mo", get_state_dict(*run), strict=True))
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(*run, model_state_dict=saved["m"], optim_state_dict=saved["o"])


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
@pytest.mark.parametrize("overlap", [False, True])
def test_the_run_follows_one_without_a_budget(name, overlap):
    ours, plain = with_budget(name, BUDGET, overlap=overlap), start(name)
    toys.assert_near(toys.train(*ours, range(4)), toys.train(*plain, range(4)))
    toys.assert_near(*([m.cpu() for m in whole_moments(*run)] for run in (ours, plain)))
    stats = ours[1].stats()
    assert min(stats["gpu_state_bytes"], stats["host_bytes"]["moments"]) > 0


@pytest.mark.parametrize("budgets", [(BUDGET, BUDGET), (BUDGET, 0), (0, BUDGET)])
@pytest.mark.parametrize("extras", [{}, {"state_dtype": "int8", "weight_bits": 24}])
def test_a_distributed_checkpoint_loads_under_another_budget(folder, budgets, extras):
    first = with_budget("fsdp2", budgets[0], torch.bfloat16, **extras)
    toys.train(*first, range(3), torch.bfloat16)
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    expected = toys.train(*first, range(3, 6), torch.bfloat16)
    del first
    second = with_budget("fsdp2", budgets[1], torch.bfloat16, **extras)
    load(second, folder)
    losses = toys.train(*second, range(3, 6), torch.bfloat16)
    toys.assert_near(expected, losses, 0 if budgets[0] == budgets[1] else 0.02)
    assert (second[1].stats()["gpu_state_bytes"] > 0) == bool(budgets[1])


def test_a_distributed_checkpoint_loads_after_another_optimizer_has_taken_the_budget(folder):
    first, second = (with_budget("fsdp2", BUDGET) for _ in range(2))
    toys.train(*first, range(3))
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    load(second, folder)
    toys.assert_near(*(toys.train(*run, range(3, 6)) for run in (first, second)))
    assert second[1].stats()["gpu_state_bytes"] < first[1].stats()["gpu_state_bytes"]


def test_fsdp1_refuses_it():
    with pytest.raises(ValueError, match="needs FSDP2"):
        toys.train(*with_budget("fsdp1", BUDGET), range(1))
