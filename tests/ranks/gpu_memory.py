"""The promise about GPU memory, and a model with enough layers to test it."""

import gc

import torch
import torch.distributed as dist
from torch import nn

from hostadam._optim.attach import ours
from hostadam._torch import shards
from toys import assert_same

LAYERS, WIDTH = 16, 256
PARAMETERS = LAYERS * WIDTH * WIDTH
# Two fp32 moments and an fp32 master, which is the most that a parameter has.
LAYER_STATE_BYTES = 12 * WIDTH * WIDTH
# Bytes a parameter to train: weights, gradients, and DDP's buckets or the layers that FSDP gathers.
DDP_BYTES, FSDP_BYTES = 6, 5
# DeepSpeed's defaults would each hold the whole model many times.
SMALL_BUCKETS = {
    "reduce_bucket_size": WIDTH * WIDTH,
    "allgather_bucket_size": WIDTH * WIDTH,
    "sub_group_size": WIDTH * WIDTH,
    "stage3_prefetch_bucket_size": WIDTH * WIDTH,
    "stage3_max_reuse_distance": 0,
    "stage3_param_persistence_threshold": 0,
}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Linear(WIDTH, WIDTH // 2, bias=False)
        self.up = nn.Linear(WIDTH // 2, WIDTH, bias=False)

    def forward(self, inputs):
        return inputs + self.up(self.down(inputs).tanh())


class Model(nn.Module):
    """Its batch is one row, so activations take no memory to speak of."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS))).bfloat16()

    def forward(self, inputs):
        return {"loss": self.layers(inputs).float().square().mean()}


def batch(device="cuda"):
    return torch.linspace(-1, 1, WIDTH).to(device, torch.bfloat16)[None]


class Peaks(dict):
    """The most bytes that torch's allocator held in each phase of a job, beyond earlier jobs'."""

    def __init__(self):
        super().__init__()
        # cuBLAS takes its workspaces from the allocator at a thread's first product.
        Layer().to("cuda", torch.bfloat16)(batch()).sum().backward()
        # Collecting an earlier job's garbage during this one would hide some of its peak.
        gc.freeze()
        self.start_a_phase()
        self._held_before = torch.cuda.memory_allocated()

    def start_a_phase(self):
        torch.cuda.synchronize()
        # A block that another stream has used is released only by a later allocation.
        torch.empty(1, device="cuda")
        torch.cuda.reset_peak_memory_stats()

    def end(self, phase):
        peak = torch.cuda.max_memory_allocated() - self._held_before
        self[phase] = max(self.get(phase, 0), peak)
        self.start_a_phase()


def step(model, optimizer):
    model(batch())["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()


def loop(start, save, load):
    """A job for `check`, with a training loop of its own."""

    def job(peaks, resume):
        model, optimizer = start()
        if resume:
            load(model, optimizer)
        else:
            step(model, optimizer)
            peaks.end("train")
            save(model, optimizer)
            peaks.end("save")
        step(model, optimizer)
        peaks.end("train")
        return getattr(optimizer, "optim", None) or ours(optimizer)

    return job


def state_of(optimizer):
    entries = (entry for entry in optimizer.state.values() if entry)
    return [shards.local_array(entry[key]) for entry in entries for key in sorted(entry)]


def check(job, training_bytes, sharded=True):
    """`job(peaks, resume)` returns its optimizer after step 2. It either takes step 1 and saves,
    or resumes from that save. `training_bytes` is what the stack itself needs to train, for each
    of a rank's parameters."""
    try:
        first = job(unbroken := Peaks(), resume=False)
        dist.barrier()
        second = job(resumed := Peaks(), resume=True)
    finally:
        gc.unfreeze()

    peaks = {**unbroken, "resume": max(resumed.values())}
    parameters = PARAMETERS / (dist.get_world_size() if sharded else 1)
    # Every rank reaches the same verdict, so that none is left waiting in the next test.
    highest = torch.tensor(list(peaks.values()), device="cuda")
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    peaks = dict(zip(peaks, highest.tolist(), strict=True))
    report = ", ".join(f"{phase} {peak / parameters:.1f}" for phase, peak in peaks.items())
    print(f"Peak bytes a parameter: {report}")
    # More than the weights, and too little for even one moment beside what the stack needs.
    assert 2 < peaks["train"] / parameters < training_bytes + 3.5, report
    assert max(peaks.values()) <= peaks["train"] + LAYER_STATE_BYTES, report
    assert_same(state_of(second), state_of(first))
    assert second.updated_elements > 0
