"""DDP, ZeroRedundancyOptimizer, FSDP1, FSDP2 and torch.distributed.checkpoint."""

import copy
import functools
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, parallel
from torch.nn.parallel import DistributedDataParallel

import hostadam
import toys
from toys import DEVICE, PARAMETERS, SETTINGS, assert_near, assert_same

LIMIT = 0.5
DTYPES = [torch.float32, torch.bfloat16]


def fsdp1(module, **options):
    return FSDP(module, device_id=torch.cuda.current_device(), **options)


def fsdp2(module, mesh_shape=None, **options):
    shape = mesh_shape or (dist.get_world_size(),)
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    fully_shard(module[0], mesh=mesh, **options)
    return fully_shard(module, mesh=mesh, **options)


# Each wrapper, and what the caller says that the ranks hold.
WRAPPERS = {
    "ddp": (DistributedDataParallel, "replicated"),
    "fsdp1": (fsdp1, "world"),
    "fsdp1-original": (lambda m: fsdp1(m, use_orig_params=True), "world"),
    "fsdp1-offload": (lambda m: fsdp1(m, cpu_offload=CPUOffload(True)), "world"),
    "fsdp2": (fsdp2, None),
    "fsdp2-offload": (lambda m: fsdp2(m, offload_policy=CPUOffloadPolicy()), None),
    "fsdp2-replicas": (lambda m: fsdp2(m, (dist.get_world_size(), 1)), None),
}


def start(name, dtype=torch.float32, outputs=1):
    wrap, group = WRAPPERS[name]
    module = wrap(toys.model(dtype, outputs))
    extras = {"max_grad_norm": LIMIT, "grad_norm_group": group}
    return module, hostadam.AdamW(module.parameters(), **SETTINGS, **extras)


def unsharded(dtype, steps):
    """Losses, the last norm and the optimizer of one process, with torch's clipping."""
    module = toys.model(dtype)
    kind = torch.optim.AdamW if dtype == torch.float32 else hostadam.AdamW
    optimizer, norms = kind(module.parameters(), **SETTINGS), []

    def clip():
        for p in module.parameters():
            grad, p.grad, p.grad_dtype = p.grad.float(), None, None
            p.grad = grad
        norms.append(torch.nn.utils.clip_grad_norm_(module.parameters(), LIMIT).item())

    losses = toys.train(module, optimizer, range(steps), dtype, clip)
    assert norms[-1] > LIMIT
    return losses, norms[-1], optimizer


def whole_moments(module, optimizer):
    options = StateDictOptions(full_state_dict=True)
    state = get_state_dict(module, optimizer, options=options)[1]["state"]
    return [state[name][key] for name, _ in toys.model().named_parameters() for key in toys.MOMENTS]


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_losses_norm_and_moments_equal_the_unsharded_run(name, dtype):
    module, optimizer = start(name, dtype)
    losses = toys.train(module, optimizer, range(4), dtype)
    expected_losses, norm, reference = unsharded(dtype, 4)
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    assert_near(losses, expected_losses, tolerance)
    assert optimizer.grad_norm == pytest.approx(norm, rel=tolerance)
    assert_near(whole_moments(module, optimizer), toys.moments(reference), tolerance)
    copies = dist.get_world_size() if name in ("ddp", "fsdp2-replicas") else 1
    toys.assert_kernel_ran_on_shards(optimizer, PARAMETERS * copies, 4)


def test_tensor_parallel_layers_beside_replicated_ones():
    module = toys.model()
    plan = {"0": parallel.ColwiseParallel(use_local_output=False), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(module, init_device_mesh(DEVICE, (dist.get_world_size(),)), plan)
    extras = {"max_grad_norm": LIMIT, "grad_norm_group": "replicated"}
    optimizer = hostadam.AdamW(module.parameters(), **SETTINGS, **extras)
    losses, norm, reference = unsharded(torch.float32, 3)
    assert_near(toys.train(module, optimizer, range(3)), losses)
    assert optimizer.grad_norm == pytest.approx(norm, rel=1e-5)
    assert isinstance(optimizer.state[module[0].weight]["exp_avg"], DTensor)
    assert_near(whole_moments(module, optimizer), toys.moments(reference))


@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2"])
def test_all_ranks_skip_when_one_has_a_bad_gradient(name):
    module, optimizer = start(name)
    toys.train(module, optimizer, range(2))
    before = toys.moments(optimizer)
    is_bad = dist.get_rank() == dist.get_world_size() - 1
    # Replicas hold the same gradients, so DDP's bad one must come before its all-reduce.
    (toys.loss_at(module, 2) * (torch.nan if is_bad and name == "ddp" else 1)).backward()
    if is_bad and name != "ddp":
        hostadam._torch.shards.local(next(module.parameters()).grad).view(-1)[-1] = float("nan")
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_same(toys.moments(optimizer), before)


def test_the_norm_crosses_the_ranks_on_the_parameters_own_device():
    if dist.get_world_size() == 1:
        pytest.skip("needs two ranks")
    module, optimizer = start("fsdp2")
    toys.loss_at(module, 0).backward()
    other = 1 - torch.cuda.current_device()
    allocations = torch.cuda.memory_stats(other).get("allocation.all.allocated")
    with torch.cuda.device(other):
        optimizer.step()
    assert torch.cuda.memory_stats(other).get("allocation.all.allocated") == allocations
    assert optimizer.grad_norm == pytest.approx(unsharded(torch.float32, 1)[1], rel=1e-5)


def test_clipping_replicas_with_uneven_inputs():
    def run(clips_by_itself):
        module, optimizer = start("ddp")
        optimizer.max_grad_norm = LIMIT if clips_by_itself else None
        clip = functools.partial(torch.nn.utils.clip_grad_norm_, list(module.parameters()), LIMIT)
        with module.join():
            steps = range(2 + dist.get_rank())
            toys.train(module, optimizer, steps, clip=None if clips_by_itself else clip)
        return toys.moments(optimizer)

    assert_near(run(True), run(False))


def test_a_named_group_and_no_group():
    if dist.get_world_size() == 1:
        pytest.skip("needs two ranks")
    param = torch.ones(3 * dist.get_rank() + 1, device=DEVICE)
    param.grad = torch.full_like(param, 2.0)
    with pytest.raises(ValueError, match="replicas or shards"):
        hostadam.AdamW([param], max_grad_norm=1.0).step()
    for group, elements in ((dist.new_group(), 5), (dist.new_subgroups(1)[0], param.numel())):
        optimizer = hostadam.AdamW([param], max_grad_norm=1.0, grad_norm_group=group)
        optimizer.step()
        assert optimizer.grad_norm == pytest.approx(2 * elements**0.5)


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("full", [False, True])
def test_a_distributed_checkpoint_resumes_to_the_same_bits(folder, name, full):
    dtype, options = torch.bfloat16, StateDictOptions(full_state_dict=full)
    # torch cannot load an FSDP1 checkpoint with an empty shard, whatever the optimizer.
    outputs = 2 if name.startswith("fsdp1") and not full else 1
    module, optimizer = start(name, dtype, outputs)
    toys.train(module, optimizer, range(3), dtype)
    saved = dict(zip("mo", get_state_dict(module, optimizer, options=options), strict=True))
    if full:
        saved = copy.deepcopy(saved)
    else:
        dcp.save(saved, checkpoint_id=folder)
    expected = toys.train(module, optimizer, range(3, 6), dtype), toys.moments(optimizer)

    module, optimizer = start(name, dtype, outputs)
    if not full:
        saved = dict(zip("mo", get_state_dict(module, optimizer), strict=True))
        dcp.load(saved, checkpoint_id=folder)
    set_state_dict(
        module, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"], options=options
    )
    assert_same(toys.train(module, optimizer, range(3, 6), dtype), expected[0])
    assert_same(toys.moments(optimizer), expected[1])


def test_fsdp2_keeps_ten_bytes_a_parameter_and_its_full_state_resumes_unsharded():
    module, optimizer = start("fsdp2", torch.bfloat16)
    optimizer.max_grad_norm = None
    toys.train(module, optimizer, range(3), torch.bfloat16)
    options = StateDictOptions(full_state_dict=True)
    weights, state = copy.deepcopy(get_state_dict(module, optimizer, options=options))
    arrays = [t for entry in state["state"].values() for key, t in entry.items() if key != "step"]
    assert sum(array.nbytes for array in arrays) == 10 * PARAMETERS

    alone = toys.model(torch.bfloat16)
    alone.load_state_dict(weights)
    resumed = hostadam.AdamW(alone.parameters())
    resumed.load_state_dict(state)
    expected = toys.train(module, optimizer, range(3, 6), torch.bfloat16)
    assert_same(toys.train(alone, resumed, range(3, 6), torch.bfloat16), expected)
    assert_same(toys.moments(resumed), whole_moments(module, optimizer))


@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_reduced_state_resumes_and_keeps_replicas_equal_or_is_refused(folder, name, state_dtype):
    def begin():
        module = WRAPPERS[name][0](toys.model(torch.bfloat16))
        return module, hostadam.AdamW(module.parameters(), state_dtype=state_dtype, **SETTINGS)

    if name == "fsdp1":
        with pytest.raises(ValueError, match="FSDP"):
            begin()
        return
    module, optimizer = begin()
    toys.train(module, optimizer, range(3), torch.bfloat16)
    dcp.save(dict(zip("mo", get_state_dict(module, optimizer), strict=True)), checkpoint_id=folder)
    losses = [None] * dist.get_world_size()
    dist.all_gather_object(losses, toys.train(module, optimizer, range(3, 9), torch.bfloat16))
    module, optimizer = begin()
    saved = dict(zip("mo", get_state_dict(module, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(module, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    assert losses == [toys.train(module, optimizer, range(3, 9), torch.bfloat16)] * len(losses)


def test_torchs_own_sharded_checkpoint_loads(folder):
    module = fsdp2(toys.model())
    theirs = torch.optim.AdamW(module.parameters(), **SETTINGS)
    toys.train(module, theirs, range(2))
    dcp.save({"o": get_state_dict(module, theirs)[1]}, checkpoint_id=folder)
    ours = hostadam.AdamW(module.parameters())
    weights, state = get_state_dict(module, ours)
    dcp.load({"o": state}, checkpoint_id=folder)
    set_state_dict(module, ours, model_state_dict=weights, optim_state_dict=state)
    assert_same(toys.moments(ours), toys.moments(theirs))


@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_redundancy_clips_globally_and_resumes(dtype):
    def begin():
        module = DistributedDataParallel(toys.model(dtype))
        return module, ZeroRedundancyOptimizer(
            module.parameters(), hostadam.AdamW, max_grad_norm=LIMIT, **SETTINGS
        )

    module, optimizer = begin()
    losses, norm, _ = unsharded(dtype, 3)
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    assert_near(toys.train(module, optimizer, range(3), dtype), losses, tolerance)
    assert optimizer.optim.grad_norm == pytest.approx(norm, rel=tolerance)
    toys.assert_kernel_ran_on_shards(optimizer.optim, PARAMETERS, 3)
    optimizer.consolidate_state_dict()
    file = io.BytesIO()
    if dist.get_rank() == 0:
        torch.save((module.state_dict(), optimizer.state_dict()), file)
    payload = [file.getvalue()]
    dist.broadcast_object_list(payload)
    expected = toys.train(module, optimizer, range(3, 6), dtype), toys.moments(optimizer.optim)

    module, optimizer = begin()
    weights, state = torch.load(io.BytesIO(payload[0]), map_location="cpu")
    module.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_same(toys.train(module, optimizer, range(3, 6), dtype), expected[0])
    assert_same(toys.moments(optimizer.optim), expected[1])

    assert not optimizer.state
    assert {state["exp_avg"].device.type for state in optimizer.optim.state.values()} == {"cpu"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_of_an_optimizer_takes_the_norm_over_the_same_process_group(duplicate):
    ranks = dist.get_world_size()
    own_group = [dist.new_group([rank]) for rank in range(ranks)][dist.get_rank()]
    for group, members in ((dist.group.WORLD, ranks), (own_group, 1)):
        param = torch.ones(4, device=DEVICE)
        twin = duplicate(hostadam.AdamW([param], max_grad_norm=1.0, grad_norm_group=group))
        twin.param_groups[0]["params"][0].grad = param
        twin.step()
        assert twin.grad_norm == pytest.approx((4 * members) ** 0.5)
