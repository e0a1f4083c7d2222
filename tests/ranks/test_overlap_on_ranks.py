"""Overlap under DDP and FSDP."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hostadam
import toys
from test_torch_parallel import DTYPES, LIMIT, WRAPPERS, start
from toys import assert_same


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "fsdp2-offload", "fsdp2-replicas"])
@pytest.mark.parametrize("early", [False, True])
def test_overlap_acts_on_reduced_gradients(name, dtype, early):
    # Accumulation in bf16 rounds, where overlap sums in fp32.
    micro_batches = 2 if dtype == torch.float32 else 1

    def run(overlaps):
        module, optimizer = start(name, dtype)
        optimizer.max_grad_norm = None if early else LIMIT
        if overlaps:
            optimizer.overlap(module, micro_batches=micro_batches if early else None)
        losses = []
        for step in range(5):
            for part in range(micro_batches):
                losses.append(toys.loss_at(module, 100 * dist.get_rank() + 2 * step + part, dtype))
                losses[-1].backward()
            optimizer.step()
            module.zero_grad(set_to_none=step != 2)
        parked = optimizer.stats()["host_bytes"]["gradients"]
        assert (parked > 0) == (overlaps and name != "ddp")
        return [*losses, *toys.moments(optimizer)]

    if name == "ddp" and early:
        with pytest.raises(ValueError, match="as under DDP"):
            run(True)
    else:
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
        optimizer.overlap(module if overlaps else None)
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


def test_overlap_refuses_fsdp1_and_the_inside_of_ddp():
    module, optimizer = start("fsdp1")
    with pytest.raises(ValueError, match="use FSDP2"):
        optimizer.overlap(module)
    module, optimizer = start("ddp")
    optimizer.overlap(module.module)
    with pytest.raises(RuntimeError, match=r"give overlap\(\) the wrapped model"):
        toys.loss_at(module, 0).backward()


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
def test_the_next_forward_waits_for_a_long_update(name):
    def run(overlaps):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 1 << 20))
        module = WRAPPERS[name][0](layers.to(toys.DEVICE))
        optimizer = hostadam.AdamW(module.parameters(), lr=0.1)
        optimizer.overlap(module if overlaps else None)
        return toys.train(module, optimizer, range(4))

    assert_same(run(True), run(False))
