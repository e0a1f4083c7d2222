"""Overlap holds no GPU memory longer than it must, and none that a CUDA graph will reuse."""

import gc
import time

import pytest
import torch
from torch import nn

import hostadam
from hostadam._frameworks import overlap_patches
from hostadam._frameworks.patching import around
from hostadam._gradients import cuda_graphs
from overlapped import Pair, batches
from twins import assert_same_bits

pytestmark = pytest.mark.gpu
WIDTH, LAYERS = 256, 32
LAYER_BYTES = 4 * WIDTH * WIDTH


def stack():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


@pytest.fixture
def allocated():
    """Returns a function for the peak, or the present use, of the GPU memory that a test adds."""
    # cuBLAS keeps the workspace that each thread's first product takes.
    stack().cuda()(torch.ones(1, WIDTH, device="cuda")).sum().backward()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return lambda measure=torch.cuda.max_memory_allocated: measure() - before


@pytest.mark.parametrize("overlap", [False, True])
def test_training_saving_and_loading_hold_the_weights_and_a_few_gradients(allocated, overlap):
    model = stack().cuda()
    options = {"offload_gradients": True, "bytes_in_flight": 2 * LAYER_BYTES}
    optimizer = hostadam.AdamW(model.parameters(), overlap=overlap, **options)
    for _ in range(3):
        model(torch.ones(1, WIDTH, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.overlap(None)
    assert LAYERS < allocated() / LAYER_BYTES < LAYERS + 4


@pytest.mark.parametrize("clears", [False, True])
def test_dropping_the_model_and_the_optimizer_frees_the_weights(allocated, late_copies, clears):
    late_copies(1000, 1000)
    model = stack().cuda()
    optimizer = hostadam.AdamW(model.parameters())
    optimizer.overlap(model, offload_gradients=True)
    model(torch.ones(1, WIDTH, device="cuda")).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    optimizer.step()
    if clears:
        optimizer.zero_grad()
    del model, optimizer
    gc.collect()
    assert allocated(torch.cuda.memory_allocated) == 0


def test_a_loop_that_clips_logs_and_masks_holds_one_gradient_at_a_time(allocated):
    model = stack().cuda()
    optimizer = hostadam.AdamW(model.parameters())
    optimizer.overlap(model, offload_gradients=True, bytes_in_flight=LAYER_BYTES)
    for _ in range(2):
        model(torch.ones(1, WIDTH, device="cuda")).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        nn.utils.clip_grad_value_(model.parameters(), 1e-3)
        views = [param.grad.view(-1) for param in model.parameters()]
        assert all(view.max() <= 1e-3 for view in views)
        optimizer.step()
    assert LAYERS < allocated() / LAYER_BYTES < LAYERS + 4


def test_gradients_are_freed_once_copied_with_no_call_of_ours(allocated, late_copies):
    late_copies(2000, 0)
    model = stack().cuda()
    optimizer = hostadam.AdamW(model.parameters(), overlap=True, offload_gradients=True)
    model(torch.ones(1, WIDTH, device="cuda")).sum().backward()
    deadline = time.monotonic() + 30
    while allocated(torch.cuda.memory_allocated) > LAYERS * LAYER_BYTES:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert optimizer.stats()["overlap"]["peak_bytes_in_flight"] > LAYER_BYTES


def test_all_optimizers_share_the_bytes_in_flight(allocated, late_copies):
    late_copies(2000, 0)
    model, options = stack().cuda(), {"offload_gradients": True, "bytes_in_flight": LAYER_BYTES}
    optimizers = [hostadam.AdamW([param], **options) for param in model.parameters()]
    model(torch.ones(1, WIDTH, device="cuda")).sum().backward()
    assert LAYERS < allocated() / LAYER_BYTES < LAYERS + 3
    assert all(o.stats()["host_bytes"]["gradients"] == LAYER_BYTES for o in optimizers)


def test_a_gradient_larger_than_the_budget_does_not_stall_those_behind_it(simulator):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4096, bias=False)).cuda()
    optimizer = hostadam.AdamW(model.parameters())
    optimizer.overlap(model, offload_gradients=True, bytes_in_flight=1000)
    loss = model(torch.ones(8, device="cuda")).sum()
    simulator.configure(copy_us=50_000)
    loss.backward()
    assert optimizer.stats()["overlap"]["seconds_waited_for_gradients"] == 0


def test_accumulating_a_large_gradient_holds_no_other_beside_it_and_its_copy(allocated, simulator):
    model = nn.Sequential(nn.Linear(8 * WIDTH, WIDTH, bias=False), *stack()[:8]).cuda()
    optimizer = hostadam.AdamW(model.parameters())
    optimizer.overlap(model, offload_gradients=True, bytes_in_flight=4 * LAYER_BYTES)
    simulator.configure(copy_us=20_000)
    for _ in range(2):
        model(torch.ones(1, 8 * WIDTH, device="cuda")).sum().backward()
    weights, large = 16, 8
    assert allocated() / LAYER_BYTES < weights + 2 * large + 1


def test_the_failure_of_a_dropped_optimizers_update_is_still_raised(simulator):
    pair = Pair(nn.Module.cuda)
    pair.backward(1)
    pair.ours.synchronize()
    simulator.configure(copy_us=2000)
    simulator.fail("cuEventSynchronize", 2, simulator.ILLEGAL_ADDRESS)
    pair.ours.step()
    del pair.ours
    with pytest.raises(RuntimeError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        pair.model(0)


@pytest.mark.frameworks
def test_lightning_ends_a_fit_with_no_gradient_back_on_the_gpu(allocated):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = stack()

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return hostadam.AdamW(self.parameters())

    trainer = lightning.Trainer(max_epochs=1, devices=1, gradient_clip_val=1.0, barebones=True)
    hostadam.overlap(trainer, offload_gradients=True, bytes_in_flight=2 * LAYER_BYTES)
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(3, WIDTH)))
    assert LAYERS < allocated() / LAYER_BYTES < LAYERS + 4


@pytest.mark.frameworks
def test_the_transformers_trainer_saves_resumes_and_ends_with_none_either(allocated, tmp_path):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = stack()

        def forward(self, inputs):
            return {"loss": self.net(inputs).square().mean()}

    def train(steps, checkpoint):
        arguments = TrainingArguments(
            tmp_path, max_steps=steps, save_steps=2, per_device_train_batch_size=1
        )
        arguments._n_gpu = 1  # Trainer would wrap the model in DataParallel.
        data = [{"inputs": row} for row in torch.randn(4, WIDTH)]
        trainer = Trainer(
            Model(), arguments, train_dataset=data, optimizer_cls_and_kwargs=(hostadam.AdamW, {})
        )
        hostadam.overlap(trainer, offload_gradients=True, bytes_in_flight=2 * LAYER_BYTES)
        trainer.train(checkpoint)

    train(2, None)
    gc.collect()
    train(4, str(tmp_path / "checkpoint-2"))
    assert LAYERS < allocated() / LAYER_BYTES < LAYERS + 4


@pytest.fixture
def graph_class(monkeypatch):
    """The simulated GPU cannot capture, so this class stands in for torch's."""

    class Graph:
        def capture_begin(self):
            pass

        def replay(self, work):
            with torch._C.DisableTorchFunction():
                return work()

    monkeypatch.setattr(cuda_graphs, "_has_captured", False)
    around(Graph, "capture_begin", overlap_patches.capture_when_idle)
    around(Graph, "replay", overlap_patches.with_new_weights)
    return Graph


def test_a_graph_may_overwrite_a_gradient_at_its_next_replay(graph_class, late_copies):
    graph, output = graph_class(), torch.empty(5, device="cuda")
    graph.capture_begin()

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(context, weight, value):
            context.value = value
            graph.replay(lambda: output.fill_(torch.nan))
            return weight.sum()

        @staticmethod
        def backward(context, _):
            return graph.replay(lambda: output.fill_(context.value).detach()), None

    model = nn.ParameterList([torch.zeros(5)]).cuda()
    optimizer = hostadam.AdamW(model.parameters(), betas=(0.5, 0.5))
    optimizer.overlap(model, offload_gradients=True)
    late_copies(20_000, 0)
    for value in (2.0, 4.0):
        Graphed.apply(model[0], value).backward()
    optimizer.step()
    assert optimizer.state[model[0]]["exp_avg"].tolist() == [3.0] * 5


def test_a_replay_sees_the_new_weights(graph_class, late_copies):
    pair = Pair(nn.Module.cuda)
    weight = pair.model.shared.weight.detach()
    late_copies(0, 5000)
    pair.train(batches(1))
    assert_same_bits(graph_class().replay(weight.clone), pair.plain_model.shared.weight)


def _backward(model):
    model(torch.ones(1, 256, device="cuda")).square().sum().backward()


def _assign_quotients(model, _):
    for param in model.parameters():
        param.grad = param.grad / 2


def _step_another_optimizer(model, options):
    hostadam.AdamW(model.parameters(), **options).step()


def _thaw(model, _):
    model.zero_grad()
    _backward(model.requires_grad_(True))


@pytest.mark.parametrize("is_frozen_at_first", [False, True])
@pytest.mark.parametrize(
    "action", [_assign_quotients, _step_another_optimizer, _thaw, lambda m, _: m.cpu().cuda()]
)
def test_what_a_script_does_between_steps_brings_few_gradients_back(action, is_frozen_at_first):
    def run(**options):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16))).cuda()
        optimizer = hostadam.AdamW(
            model.requires_grad_(not is_frozen_at_first).parameters(), **options
        )
        _backward(model.requires_grad_(True))
        model.requires_grad_(action is not _thaw)
        optimizer.step()
        optimizer.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action(model, options)
        growth = torch.cuda.max_memory_allocated() - before
        return growth, [(p.detach().cpu(), p.grad.cpu()) for p in model.parameters()]

    layer_bytes = 256 * 256 * 4
    growth, values = run(overlap=True, offload_gradients=True, bytes_in_flight=layer_bytes)
    assert growth < 6 * layer_bytes
    assert_same_bits(values, run()[1])
