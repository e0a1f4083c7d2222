"""The first tests save on several ranks, and the last ones resume their files on one."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, parallel
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._pytree import tree_map

import engines
import hostadam
import toys
from hostadam._cli.convert import convert
from hostadam._torch import shards
from test_torch_parallel import fsdp1, fsdp2, start, whole_moments
from toys import assert_near, assert_same

SMALL = {"state_dtype": "int8", "weight_bits": 24}
FULL = StateDictOptions(full_state_dict=True)


def tensor_parallel(module):
    plan = {"0": parallel.ColwiseParallel(use_local_output=False), "2": parallel.RowwiseParallel()}
    mesh = init_device_mesh(toys.DEVICE, (dist.get_world_size(),))
    return parallel.parallelize_module(module, mesh, plan)


def start_wide(wrap=fsdp2, **options):
    """One weight has int8 moments, in uneven shards that are small by themselves. Another is as
    large, but its rows are no whole blocks. The last has an empty shard."""
    torch.manual_seed(0)
    layers = nn.Linear(9, 64), nn.Tanh(), nn.Linear(64, 65), nn.Linear(65, 64), nn.Linear(64, 1)
    module = wrap(nn.Sequential(*layers).to(toys.DEVICE, torch.bfloat16))
    return module, hostadam.AdamW(module.parameters(), **toys.SETTINGS, **options)


def train(pair, steps):
    return toys.train(*pair, steps, torch.bfloat16)


def gathered(pair):
    return copy.deepcopy(get_state_dict(*pair, options=FULL))


def restore(pair, weights, state, options=None):
    set_state_dict(*pair, model_state_dict=weights, optim_state_dict=state, options=options)


def restore_from(pair, folder):
    saved = dict(zip("mo", get_state_dict(*pair), strict=True))
    dcp.load(saved, checkpoint_id=folder)
    restore(pair, saved["m"], saved["o"])


def assert_same_state(pair, saved):
    found = gathered(pair)
    for actual, expected in ((found[0], saved[0]), (found[1]["state"], saved[1]["state"])):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def decoded(pair):
    """Every whole moment, as code that was written for torch's AdamW would read it."""
    values = [state[key] for state in pair[1].state.values() for key in toys.MOMENTS]
    return [v.to(toys.DEVICE).full_tensor() if isinstance(v, DTensor) else v for v in values]


@pytest.mark.parametrize("wrap", [fsdp2, tensor_parallel])
def test_sharded_int8_moments_are_torchs_rounded_and_resume_to_the_same_bits(shared, wrap):
    pair, (module, _) = start_wide(wrap, **SMALL), start_wide(wrap)
    reference = module, torch.optim.AdamW(module.parameters(), **toys.SETTINGS, foreach=False)
    train(pair, [0])
    train(reference, [0])
    in_int8 = [list(p.shape) for p, s in pair[1].state.items() if "exp_avg_int8" in s]
    assert [65, 64] in in_int8
    assert [64, 9] not in in_int8
    assert ([64, 65] in in_int8) == (wrap is tensor_parallel)
    for ours, theirs in zip(decoded(pair), decoded(reference), strict=True):
        floor = theirs.abs().max().item() * 2**-15
        torch.testing.assert_close(ours.float().cpu(), theirs.float().cpu(), rtol=0.14, atol=floor)

    train(pair, range(1, 3))
    folder, halfway = shared / f"{wrap.__name__}_int8", gathered(pair)
    assert halfway[1]["param_groups"][0]["hostadam_format"] == 2
    dcp.save(dict(zip("mo", get_state_dict(*pair), strict=True)), checkpoint_id=folder)
    losses = train(pair, range(3, 6))
    if dist.get_rank() == 0:
        torch.save((halfway, losses), folder / "expected.pt")
    for load in (lambda new: restore_from(new, folder), lambda new: restore(new, *halfway, FULL)):
        resumed = start_wide(wrap, **SMALL)
        load(resumed)
        assert_same(train(resumed, range(3, 6)), losses)
        assert_same_state(resumed, gathered(pair))


def test_fsdp1_refuses_24_bit_weights_and_resumes_16_bit_ones():
    with pytest.raises(ValueError, match="weight_bits=24 needs FSDP2"):
        start_wide(fsdp1, weight_bits=24)
    pair, resumed = (start_wide(fsdp1, weight_bits=16) for _ in range(2))
    train(pair, range(2))
    assert pair[1].stats()["host_bytes"]["weight_precision"] == 0
    restore(resumed, *gathered(pair), FULL)
    assert_same(train(resumed, range(2, 5)), train(pair, range(2, 5)))


@pytest.mark.parametrize(
    ("saves_shards", "loads_shards", "broadcasts"),
    [(False, True, False), (True, True, True), (True, False, False), (False, False, True)],
)
@pytest.mark.parametrize(("old", "new"), [(SMALL, SMALL), (SMALL, {}), ({}, SMALL)])
def test_a_full_state_dict_converts_on_loading(old, new, saves_shards, loads_shards, broadcasts):
    def begin(shards, options):
        return start_wide(fsdp2 if shards else lambda module: module, **options)

    source, target, converted = begin(saves_shards, old), begin(loads_shards, new), begin(False, {})
    train(source, range(3))
    weights, state = gathered(source)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
    restore(target, weights, {} if broadcasts and dist.get_rank() else state, options)
    assert_near(decoded(target), decoded(source), 2**-4 if new else 0)

    def remainders(pair):
        converted[1].load_state_dict(gathered(pair)[1])
        return [entry["remainder"].int() for entry in converted[1].state.values()]

    error = 255 if new != old and new else 0
    torch.testing.assert_close(remainders(target), remainders(source), rtol=0, atol=error)


def by_parameter(pair):
    """Every whole moment in fp32, in the order of the parameters."""
    values = (pair[1].state[p][key] for p in pair[0].parameters() for key in toys.MOMENTS)
    values = (value.to(toys.DEVICE) for value in values)
    return [(v.full_tensor() if isinstance(v, DTensor) else v).float() for v in values]


def save_to(pair, folder):
    dcp.save(dict(zip("mo", get_state_dict(*pair), strict=True)), checkpoint_id=folder)


def with_torch(wrap):
    module, _ = start_wide(wrap)
    return module, torch.optim.AdamW(module.parameters(), foreach=False)


@pytest.mark.parametrize(
    ("saver", "old", "loader", "new"),
    [
        (fsdp2, None, fsdp2, SMALL),
        (DDP, None, DDP, {}),
        (fsdp2, SMALL, fsdp2, {}),
        (fsdp2, {}, DDP, SMALL),
        (fsdp2, SMALL, DDP, SMALL),
        (DDP, SMALL, fsdp2, SMALL),
        (DDP, {}, fsdp2, {}),
    ],
)
def test_a_distributed_checkpoint_converts_on_loading(folder, saver, old, loader, new):
    source = with_torch(saver) if old is None else start_wide(saver, **old)
    train(source, range(2))
    save_to(source, folder)
    restore_from(target := start_wide(loader, **new), folder)
    rtol = 2**-4 if new else 0
    for ours, theirs in zip(by_parameter(target), by_parameter(source), strict=True):
        floor = theirs.abs().max().item() * rtol * 2**-11
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=floor)
    if old == new:
        found = [gathered(pair)[1]["state"].values() for pair in (target, source)]
        key = "remainder_int8" if new else "remainder"
        assert_same(*([shards.local_array(entry[key]) for entry in one] for one in found))
    train(target, [2])


def test_fsdp1_resumes_from_torchs_distributed_checkpoint(folder):
    # torch's planner takes a checkpoint for one of its old releases if a rank has an empty shard.
    modules = [fsdp1(toys.model(torch.bfloat16, outputs=2)) for _ in range(2)]
    source = modules[0], torch.optim.AdamW(modules[0].parameters())
    train(source, range(2))
    save_to(source, folder)
    restore_from(target := (modules[1], hostadam.AdamW(modules[1].parameters())), folder)
    assert_near(toys.moments(target[1]), toys.moments(source[1]), 0)


def test_torch_resumes_from_converted_shards(folder):
    train(source := start_wide(**SMALL), range(2))
    save_to(source, folder / "ours")
    if dist.get_rank() == 0:
        convert(folder / "ours", folder / "torchs")
    dist.barrier()
    restore_from(target := with_torch(fsdp2), folder / "torchs")
    assert_same(by_parameter(target), [m.bfloat16().float() for m in by_parameter(source)])


def test_shards_that_were_moved_to_the_cpu_are_snapshots(folder):
    train(pair := start_wide(**SMALL), range(1))
    offloaded = get_state_dict(*pair, options=StateDictOptions(cpu_offload=True))[1]["state"]
    entry = next(iter(pair[1].state.values()))
    kept = offloaded, entry["exp_avg"].detach().cpu(), entry["exp_avg_sq"].to_local().cpu()
    expected = copy.deepcopy(kept)
    assert type(expected[1]) is DTensor
    assert b"hostadam" not in pickle.dumps(kept)
    train(other := start_wide(**SMALL), [5])
    save_to(other, folder)
    for write in (lambda: restore_from(pair, folder), lambda: train(pair, [1])):
        kept += (now := entry["exp_avg"].cpu(),)
        expected += (now.clone(),)
        write()
        local = (tree_map(shards.local, one) for one in (kept, expected))
        torch.testing.assert_close(*local, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [fsdp2, DDP])
def test_an_asynchronous_save_has_the_state_of_its_own_step(folder, wrap):
    train(pair := start_wide(wrap, **SMALL), range(1))
    expected, saved = gathered(pair), dict(zip("mo", get_state_dict(*pair), strict=True))
    group = dist.new_group(backend="gloo")
    saving = dcp.async_save(saved, checkpoint_id=folder, process_group=group)
    train(pair, [1])
    saving.result()
    restore_from(pair, folder)
    assert_same_state(pair, expected)


def test_converting_under_the_takeover_logs_nothing(caplog):
    source, target = start_wide(), start_wide(**SMALL)
    train(source, range(1))
    hostadam.enable(state_dtype="int8")
    restore(target, *gathered(source), FULL)
    assert_near(decoded(target), decoded(source), 2**-4)
    assert [record.message for record in caplog.records if record.name == "hostadam"] == []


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


@pytest.mark.parametrize(("options", "budget"), [({}, 1 << 16), (SMALL, 1 << 16), (SMALL, 1 << 20)])
@pytest.mark.parametrize("wrap", [fsdp2, lambda module: module])
def test_a_full_state_dict_loads_beside_state_on_the_gpu(wrap, options, budget):
    source, target = (start_wide(wrap, **options, gpu_state_bytes=size) for size in (0, budget))
    train(source, range(3))
    restore(target, *gathered(source), FULL)
    assert target[1].stats()["gpu_state_bytes"] > 0
    by_param = (
        [pair[1].state[p]["exp_avg_sq"] for p in pair[0].parameters()] for pair in (target, source)
    )
    assert_same(*([shards.local(moment) for moment in moments] for moments in by_param))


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
@pytest.mark.parametrize("full", [False, True])
def test_int8_state_and_24_bit_weights(shared, full):
    pair, folder = start_wide(**SMALL), shared / "fsdp2_int8"
    halfway, losses = torch.load(folder / "expected.pt", map_location="cpu")
    if full:
        restore(pair, *copy.deepcopy(halfway), FULL)
    else:
        restore_from(pair, folder)
    assert_same_state(pair, halfway)
    # The rounding noise follows an element's position in its shard.
    assert_near(train(pair, range(3, 6)), losses, 0.02)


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
