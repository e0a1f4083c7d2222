"""GPU memory under DDP, ZeroRedundancyOptimizer, FSDP1 and FSDP2."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import hostadam
from gpu_memory import (
    DDP_BYTES,
    FSDP_BYTES,
    PARAMETERS,
    Layer,
    Model,
    check,
    loop,
    state_of,
    step,
)
from toys import SETTINGS, assert_same


def fsdp1(units=(Layer,), **options):
    policy = ModuleWrapPolicy(units)
    return FSDP(Model(), auto_wrap_policy=policy, device_id=torch.cuda.current_device(), **options)


def fsdp2():
    model = Model()
    for layer in model.layers:
        fully_shard(layer)
    return fully_shard(model)


def mesh():
    return init_device_mesh("cuda", (dist.get_world_size(),))


def with_adamw(model):
    return model, hostadam.AdamW(model.parameters(), **SETTINGS)


def with_zero_redundancy(model):
    return model, ZeroRedundancyOptimizer(model.parameters(), hostadam.AdamW, **SETTINGS)


@pytest.mark.parametrize("optimize", [with_adamw, with_zero_redundancy])
def test_ddp(folder, optimize):
    def save(model, optimizer):
        if optimize is with_zero_redundancy:
            optimizer.consolidate_state_dict()
        if dist.get_rank() == 0:
            torch.save((model.state_dict(), optimizer.state_dict()), folder)

    def load(model, optimizer):
        weights, state = torch.load(folder, map_location="cpu")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)

    job = loop(lambda: optimize(DistributedDataParallel(Model().cuda())), save, load)
    check(job, DDP_BYTES, sharded=False)


# Each way to shard, and the bytes a parameter that it needs to train. A model that is one FSDP
# unit is gathered whole, and so are its gradients.
SHARDINGS = {
    "fsdp1": (fsdp1, FSDP_BYTES),
    "fsdp1-original": (lambda: fsdp1(use_orig_params=True), FSDP_BYTES),
    "fsdp1-mesh": (lambda: fsdp1(use_orig_params=True, device_mesh=mesh()), FSDP_BYTES),
    "fsdp1-one-unit": (lambda: fsdp1(()), 14),
    "fsdp1-one-unit-original": (lambda: fsdp1((), use_orig_params=True), 14),
    "fsdp2": (fsdp2, FSDP_BYTES),
}


def check_sharding(name, save, load):
    if "one-unit" in name and torch.__version__ < "2.16":
        pytest.skip(
            "torch's own load of these weights takes more than training, with any optimizer"
        )
    shard, training_bytes = SHARDINGS[name]
    check(loop(lambda: with_adamw(shard()), save, load), training_bytes)


@pytest.mark.parametrize("name", SHARDINGS)
def test_a_sharded_checkpoint(folder, name):
    def save(model, optimizer):
        weights, state = dsd.get_state_dict(model, optimizer)
        dcp.save({"weights": weights, "state": state}, checkpoint_id=folder)

    def load(model, optimizer):
        weights, state = dsd.get_state_dict(model, optimizer)
        dcp.load({"weights": weights, "state": state}, checkpoint_id=folder)
        dsd.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)

    check_sharding(name, save, load)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *itertools.product(["fsdp1", "fsdp1-original", "fsdp2"], ["every rank", "rank 0"]),
        ("fsdp1-one-unit", "rank 0"),
        ("fsdp1-one-unit-original", "every rank"),
    ],
)
def test_a_full_checkpoint(folder, name, ranks):
    """The weights are saved as shards, since gathering them is torch's affair."""
    rank_0_only = ranks == "rank 0"
    saving = dsd.StateDictOptions(full_state_dict=True, cpu_offload=rank_0_only)
    loading = dsd.StateDictOptions(full_state_dict=True, broadcast_from_rank0=rank_0_only)

    def save(model, optimizer):
        dcp.save(dsd.get_model_state_dict(model), checkpoint_id=folder)
        state = dsd.get_optimizer_state_dict(model, optimizer, options=saving)
        torch.save(state, folder / f"{dist.get_rank()}.pt")

    def load(model, optimizer):
        dcp.load(weights := dsd.get_model_state_dict(model), checkpoint_id=folder)
        dsd.set_model_state_dict(model, weights)
        state = torch.load(folder / f"{dist.get_rank()}.pt")
        dsd.set_optimizer_state_dict(model, optimizer, state, options=loading)

    check_sharding(name, save, load)


@pytest.mark.parametrize("name", ["fsdp1", "fsdp1-original", "fsdp2"])
def test_only_our_full_state_is_gathered_on_the_host(name):
    for kind, device in ((hostadam.AdamW, "cpu"), (torch.optim.AdamW, "cuda")):
        model = SHARDINGS[name][0]()
        options = dsd.StateDictOptions(full_state_dict=True)
        state = dsd.get_optimizer_state_dict(model, kind(model.parameters()), options=options)
        assert {entry["exp_avg"].device.type for entry in state["state"].values()} == {device}


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_a_full_state_holds_no_view_of_a_whole_unit(use_orig_params):
    model, optimizer = with_adamw(fsdp1((), use_orig_params=use_orig_params))
    step(model, optimizer)
    state = FSDP.full_optim_state_dict(model, optimizer, rank0_only=False)["state"]
    storages = [entry["exp_avg"].untyped_storage() for entry in state.values()]
    assert sum(storage.nbytes() for storage in storages) == 4 * PARAMETERS


def test_a_save_before_the_first_step_changes_no_update():
    def run(saves):
        model, optimizer = with_adamw(fsdp2())
        if saves:
            dsd.get_optimizer_state_dict(model, optimizer)
        step(model, optimizer)
        return state_of(optimizer)

    assert_same(run(saves=True), run(saves=False))


def test_zero_redundancy_gathers_int8_state_in_its_layout():
    def run(optimize):
        params = [torch.ones(1400, 3, device="cuda").t() for _ in range(dist.get_world_size())]
        optimizer = optimize(params)
        for index, param in enumerate(params):
            param.grad = torch.arange(index, index + 4200.0, device="cuda").view(3, 1400)
        optimizer.step()
        return optimizer

    alone = run(lambda params: hostadam.AdamW(params, state_dtype="int8"))
    shared = run(lambda params: ZeroRedundancyOptimizer(params, hostadam.AdamW, state_dtype="int8"))
    shared.consolidate_state_dict()
    if dist.get_rank() == 0:
        states = shared.state_dict()["state"], alone.state_dict()["state"]
        torch.testing.assert_close(*states, rtol=0, atol=0, check_stride=True)
