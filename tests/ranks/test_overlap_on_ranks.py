"""Overlap under DDP and FSDP."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hostadam
import late_layers
import toys
from hostadam._gradients import offloaded_gradient
from hostadam._optim import attach
from hostadam._torch import shards
from test_torch_parallel import DTYPES, LIMIT, SETTINGS, WRAPPERS, start
from toys import assert_same


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "fsdp2-offload", "fsdp2-replicas"])
@pytest.mark.parametrize("waits", [False, True])
def test_overlap_acts_on_reduced_gradients(name, dtype, waits):
    # Accumulation in bf16 rounds, where overlap sums in fp32.
    micro_batches = 2 if dtype == torch.float32 else 1

    def run(overlaps):
        module, optimizer = start(name, dtype)
        if overlaps:
            attach.configure(optimizer, {"overlap": not waits, "offload_gradients": True})
        losses = []
        for step in range(5):
            for part in range(micro_batches):
                losses.append(toys.loss_at(module, 100 * dist.get_rank() + 2 * step + part, dtype))
                losses[-1].backward()
            optimizer.step()
            module.zero_grad(set_to_none=step != 2)
        offloaded = optimizer.stats()["host_bytes"]["gradients"]
        assert (offloaded > 0) == (overlaps and name != "ddp")
        return [*losses, *toys.moments(optimizer)]

    assert_same(run(True), run(False))


@pytest.mark.parametrize("static_graph", [False, True])
def test_ddp_rebuilds_its_buckets_with_the_old_ones_freed(late_copies, static_graph):
    def transient_bytes(overlaps):
        gc.collect()
        layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(32)))
        module = DistributedDataParallel(
            layers.cuda(), gradient_as_bucket_view=True, static_graph=static_graph
        )
        optimizer = hostadam.AdamW(module.parameters())
        optimizer.overlap(module if overlaps else None, offload_gradients=True)
        for step in range(5):
            if step == 1:
                torch.cuda.reset_peak_memory_stats()
            module(torch.ones(1, 128, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.synchronize()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    late_copies(1000, 1000)
    assert transient_bytes(True) <= transient_bytes(False) + 4 * 128 * 128


@pytest.mark.parametrize("views", [False, True])
def test_a_ddp_wrapper_that_was_frozen_before_overlap_was_on(views):
    def run(overlaps):
        gc.collect()
        hostadam.disable()
        module = DistributedDataParallel(toys.model(), gradient_as_bucket_view=views)
        gc.freeze()
        try:
            optimizer = hostadam.AdamW(
                module.parameters(), overlap=overlaps, offload_gradients=overlaps, **SETTINGS
            )
            assert gc.get_freeze_count() > 0
        finally:
            gc.unfreeze()
        for step in range(4):
            toys.loss_at(module, 100 * dist.get_rank() + step, torch.float32).backward()
            optimizer.step()
            optimizer.zero_grad()
        return toys.moments(optimizer)

    assert_same(run(True), run(False))


def test_fsdp1_refuses_the_method_and_overrules_the_option(caplog):
    module, plain = start("fsdp1")
    with pytest.raises(ValueError, match="use FSDP2"):
        plain.overlap(module)
    expected = toys.train(module, plain, range(3))
    module, optimizer = start("fsdp1")
    extras = {"max_grad_norm": LIMIT, "grad_norm_group": "world", "overlap": True}
    optimizer = hostadam.AdamW(module.parameters(), **SETTINGS, **extras)
    assert_same(toys.train(module, optimizer, range(3)), expected)
    assert caplog.text.count("goes on without overlap") == 1
    assert optimizer.stats()["overlap"] is None


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "fsdp2-replicas", "by hand"])
def test_an_unchanged_loop_with_the_option_alone(monkeypatch, name):
    if name != "by hand":
        monkeypatch.setattr(offloaded_gradient, "_run_on_copies", None)

    def run(overlaps):
        module = toys.model().to(toys.DEVICE) if name == "by hand" else start(name)[0]
        optimizer = hostadam.AdamW(
            module.parameters(), **SETTINGS, overlap=overlaps, offload_gradients=overlaps
        )
        scaler, results = torch.amp.GradScaler(init_scale=4.0), []
        for step in range(4):
            for part in range(2):
                loss = toys.loss_at(module, 100 * dist.get_rank() + 2 * step + part)
                scaler.scale(loss * (torch.inf if step == 1 else 1)).backward()
            for param in module.parameters() if name == "by hand" else ():
                dist.all_reduce(param.grad, async_op=True).wait()
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(module.parameters(), LIMIT)
            results += [] if step == 1 else [shards.local(norm)]
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert (optimizer.stats()["host_bytes"]["gradients"] > 0) == (overlaps and name != "ddp")
        return [*results, *toys.moments(optimizer)]

    toys.assert_near(run(True), run(False))


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_the_next_forward_waits_for_a_long_update(name):
    def run(overlaps):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 1 << 20))
        module = WRAPPERS[name][0](layers.to(toys.DEVICE))
        optimizer = hostadam.AdamW(module.parameters(), lr=0.1)
        optimizer.overlap(module if overlaps else None, offload_gradients=True)
        return toys.train(module, optimizer, range(4))

    assert_same(run(True), run(False))


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_the_forward_waits_layer_by_layer(simulator, name):
    layers = late_layers.Layers().cuda()
    for module in (*layers, layers) if name == "fsdp2" else ():
        fully_shard(module)
    model = DistributedDataParallel(layers) if name == "ddp" else layers
    optimizer = hostadam.AdamW(model.parameters(), overlap=True, offload_gradients=True)
    watch = late_layers.Watch(layers, simulator)
    for _ in range(5):
        model(torch.ones(1, late_layers.WIDTH, device="cuda"))["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    watch.assert_a_forward_ran_beside_the_update()


def test_ddp_is_found_whether_it_comes_before_or_after_the_optimizer():
    def run(offloads, wraps_first):
        gc.collect()
        hostadam.disable()
        module = toys.model()
        wrapped = DistributedDataParallel(module) if wraps_first else None
        optimizer = hostadam.AdamW(module.parameters(), **SETTINGS, offload_gradients=offloads)
        wrapped = wrapped or DistributedDataParallel(module)
        losses = toys.train(wrapped, optimizer, range(dist.get_rank(), dist.get_rank() + 3))
        assert optimizer.stats()["host_bytes"]["gradients"] == 0
        return losses

    for wraps_first in (True, False):
        assert_same(run(True, wraps_first), run(False, wraps_first))


@pytest.mark.parametrize("alias", [lambda grad: grad, lambda grad: grad.data])
def test_replicas_stay_equal_if_a_hook_reduces_in_the_background(alias):
    def run(offloads):
        module, works = toys.model(torch.bfloat16), []
        for param in module.parameters():
            param.register_post_accumulate_grad_hook(
                lambda p: works.append(dist.all_reduce(alias(p.grad), async_op=True))
            )
        optimizer = hostadam.AdamW(module.parameters(), **SETTINGS, offload_gradients=offloads)

        def wait_and_clip():
            while works:
                works.pop().wait()
            torch.nn.utils.clip_grad_norm_(module.parameters(), LIMIT)

        steps = range(10 * dist.get_rank(), 10 * dist.get_rank() + 3)
        toys.train(module, optimizer, steps, torch.bfloat16, wait_and_clip)
        return toys.moments(optimizer)

    assert_same(run(True), run(False))


def test_ranks_that_send_each_other_a_gradient_do_not_wait_for_each_other():
    if dist.get_world_size() < 2:
        pytest.skip("needs two ranks")
    group, other = dist.new_group(backend="gloo"), 1 - dist.get_rank()
    weight, received = torch.zeros(8, requires_grad=True), torch.empty(8)
    _optimizer = hostadam.AdamW([weight], offload_gradients=True)
    (weight * dist.get_rank()).sum().backward()
    sending = dist.isend(weight.grad, other, group)
    dist.recv(received, other, group)
    sending.wait()
    assert received.tolist() == [other] * 8


def test_replicas_agree_if_only_one_rank_is_short_of_memory(leave_bytes_free):
    def run(offloads):
        gc.collect()
        torch.manual_seed(0)
        layers = (torch.nn.Linear(512, 512, bias=False) for _ in range(32))
        module = torch.nn.Sequential(*layers).to(toys.DEVICE, torch.bfloat16)
        rows = torch.randn(2, 2, 2, 512).to(toys.DEVICE, torch.bfloat16) * (dist.get_rank() + 1e6)
        module(rows[0, 0]).sum().backward()
        module.zero_grad()
        if offloads and dist.get_rank() == 0:
            leave_bytes_free(12 << 20)
        optimizer = hostadam.AdamW(module.parameters(), offload_gradients=offloads)
        for micro_batches in rows:
            optimizer.zero_grad()
            for batch in micro_batches:
                module(batch).sum().backward()
            for param in module.parameters():
                dist.all_reduce(param.grad)
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1e-3)
            optimizer.step()
        is_short = bool(offloads) and dist.get_rank() == 0
        assert (optimizer.stats()["host_bytes"]["gradients"] > 0) == is_short
        return toys.moments(optimizer)

    expected = run(False)
    assert_same(run("auto"), expected)


def test_an_fsdp2_model_can_move_between_steps():
    def run(overlaps):
        module, _ = start("fsdp2")
        options = {"overlap": overlaps, "offload_gradients": overlaps}
        optimizer, losses = hostadam.AdamW(module.parameters(), **SETTINGS, **options), []
        for step in range(3):
            losses += toys.train(module, optimizer, [step])
            module.cpu().to(toys.DEVICE)
        return losses

    assert_same(run(True), run(False))


def test_fsdp2_keeps_the_shards_of_gradients_that_fit(leave_bytes_free):
    def run(offloads):
        gc.collect()
        torch.manual_seed(0)
        layers = (torch.nn.Linear(512, 512, bias=False) for _ in range(48))
        model = torch.nn.Sequential(*layers).to(toys.DEVICE)
        for module in (*model, model):
            fully_shard(module)
        model(rows := torch.full((2, 512), 1e9, device=toys.DEVICE)).sum().backward()
        model.zero_grad()
        shard_bytes = (48 << 20) // dist.get_world_size()
        if offloads:
            leave_bytes_free(0.8 * shard_bytes)
        optimizer = hostadam.AdamW(model.parameters(), offload_gradients=offloads)
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(2):
                model(rows).sum().backward()
            optimizer.step()
        left = attach.habits_of(optimizer).offloaded_bytes
        assert (0 < left < shard_bytes) == bool(offloads)
        return toys.moments(optimizer)

    expected = run(False)
    assert_same(run("auto"), expected)
