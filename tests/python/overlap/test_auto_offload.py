"""By default, the gradients that fit stay on the GPU, and a job fits if it does without any."""

import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import hostadam
from hostadam._gradients import keeper
from twins import assert_same_bits, snapshot

pytestmark = pytest.mark.gpu
WIDTH, LAYERS = 512, 64
LAYER_BYTES = 2 * WIDTH * WIDTH
WEIGHT_BYTES = LAYERS * LAYER_BYTES


class Stack(nn.Module):
    def __init__(self, segments=0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
        self.length = segments and LAYERS // segments

    def run(self, x, first, last):
        for layer in self.layers[first:last]:
            x = x + 0.05 * layer(x)
        return x

    def forward(self, *, x):
        if not self.length:
            return self.run(x, 0, LAYERS).float().square().mean()
        for first in range(0, LAYERS, self.length):
            x = checkpoint(self.run, x, first, first + self.length, use_reentrant=False)
        return x.float().square().mean()


def stack(segments=0):
    return Stack(segments).to("cuda", torch.bfloat16)


def rows(count):
    return torch.linspace(-1, 1, count * WIDTH).view(count, WIDTH).to("cuda", torch.bfloat16)


@pytest.fixture
def leave_free(leave_bytes_free):
    """Caps the card so that this multiple of the weights' bytes is free beside them."""
    # cuBLAS takes a workspace for each thread at its first product.
    stack()(x=rows(1)).backward()
    return lambda multiple: leave_bytes_free(multiple * WEIGHT_BYTES)


def on_the_gpu(model):
    return sum(p.grad.__class__ is torch.Tensor for p in model.parameters()) / LAYERS


def train(model, optimizer, steps):
    """Each step is a list of lengths. Returns the share of gradients that stayed in each."""
    shares = []
    for lengths in steps:
        optimizer.zero_grad()
        for length in lengths:
            model(x=rows(length)).backward()
        shares.append(on_the_gpu(model))
        optimizer.step()
    return shares


def result(model, optimizer):
    found = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t.cpu().clone(), snapshot(optimizer)
    )
    model.zero_grad()
    return found


def test_where_all_fit_nothing_leaves(leave_free, simulator):
    model = stack()
    leave_free(2)
    optimizer, before = hostadam.AdamW(model.parameters()), simulator.counts().downloaded_bytes
    assert train(model, optimizer, [[4, 4], [4, 5]]) == [1, 1]
    assert optimizer.stats()["host_bytes"]["gradients"] == 0
    assert simulator.counts().downloaded_bytes - before == 2 * 2 * WEIGHT_BYTES


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("segments", [0, 2, 16])
def test_a_part_stays_and_the_sums_are_torchs(leave_free, overlap, segments):
    steps = [[2, 2], [2, 1, 2], [2]]
    model = stack(segments)
    train(model, optimizer := hostadam.AdamW(model.parameters(), offload_gradients=False), steps)
    expected = result(model, optimizer)

    optimizer = hostadam.AdamW((model := stack(segments)).parameters(), overlap=overlap)
    leave_free(0.8)
    assert all(0.3 < share < 0.8 for share in train(model, optimizer, steps)[1:])
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same_bits(result(model, optimizer), expected)


@pytest.mark.parametrize("offloads", [True, "auto", False])
@pytest.mark.parametrize("free", [0.9, 1.3])
def test_a_much_longer_batch_fits_if_it_does_with_no_gradient_on_the_gpu(
    leave_free, offloads, free
):
    options = {"offload_gradients": offloads, "bytes_in_flight": LAYER_BYTES}
    optimizer = hostadam.AdamW((model := stack()).parameters(), **options)
    leave_free(free)
    steps = [[2, 2], [2, 160], [2, 2], [160, 2]]
    if offloads is False:
        with pytest.raises(torch.OutOfMemoryError):
            train(model, optimizer, steps)
    else:
        shares = train(model, optimizer, steps)
        assert (shares[2] > 0.4) == (offloads == "auto")


def test_an_evaluation_finds_room_beside_gradients_that_have_not_been_cleared(leave_free):
    optimizer = hostadam.AdamW((model := stack()).parameters())
    leave_free(1.4)
    assert train(model, optimizer, [[2], [2]])[-1] == 1
    expected = [p.grad.cpu() for p in model.parameters()]
    with torch.inference_mode():
        outputs = [model.layers[0](rows(1024)) for _ in range(30)]
    del outputs
    assert on_the_gpu(model) < 0.6
    assert_same_bits([p.grad.cpu() for p in model.parameters()], expected)
    assert train(model, optimizer, [[2, 2]])[0] > 0.8


def test_a_model_that_moves_to_the_gpu_later_and_is_never_called(leave_free):
    optimizer = hostadam.AdamW((model := Stack().bfloat16()).parameters())
    leave_free(1.8)
    model.cuda()
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(2):
            x = rows(16)
            for layer in model.layers:
                x = x + 0.05 * x @ layer.weight
            x.float().sum().backward()
        optimizer.step()
    assert 0.2 < on_the_gpu(model) < 0.8


def test_small_gradients_are_not_watched():
    gc.collect()
    model = nn.Linear(8, 8).cuda()
    _optimizer = hostadam.AdamW(model.parameters())
    assert not model.weight._post_accumulate_grad_hooks
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_a_wider_sum_is_made_on_the_host():
    model = nn.Linear(1, 1, bias=False).to("cuda", torch.bfloat16)
    optimizer = hostadam.AdamW(model.parameters(), accumulation_dtype="float32", betas=(0, 0))
    for value in (256, 1, 1):
        model(model.weight.new_full((1,), value)).backward()
    optimizer.step()
    assert optimizer.state[model.weight]["exp_avg"].item() == 258


@pytest.mark.parametrize(("free", "least", "most"), [(0.8, 0, 0), (4, 1.5, 3), (12, 5, 5)])
def test_the_state_may_have_what_is_left(leave_free, free, least, most):
    optimizer = hostadam.AdamW((model := stack()).parameters(), gpu_state_bytes="auto")
    leave_free(free)
    shares = train(model, optimizer, [[4, 4]] * 3)
    assert least <= optimizer.stats()["gpu_state_bytes"] / WEIGHT_BYTES <= most
    assert (shares[-1] == 1) == (free > 1)


@settings(max_examples=4)
@given(
    st.lists(st.lists(st.sampled_from([1, 7, 40, 160]), min_size=1, max_size=2), max_size=3),
    st.booleans(),
)
def test_no_order_of_lengths_runs_out_of_memory(leave_free, steps, overlap):
    torch.cuda.set_per_process_memory_fraction(1.0)
    optimizer = hostadam.AdamW((model := stack()).parameters(), overlap=overlap)
    leave_free(1.0)
    train(model, optimizer, [*steps, [160]])
    assert optimizer.updated_elements == (len(steps) + 1) * WEIGHT_BYTES // 2


def test_compiled_blocks_are_compiled_once_and_their_gradients_leave(leave_free):
    class Block(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    graphs, model = [], stack()
    for layer in model.layers:
        layer.__class__ = Block
        layer.compile(backend=backend, fullgraph=True)
    optimizer = hostadam.AdamW(model.parameters())
    leave_free(0.8)
    assert 0.3 < train(model, optimizer, [[2, 2]] * 2)[-1] < 0.8
    # The first block's input alone needs no gradient.
    assert len(graphs) == 2


@pytest.mark.parametrize("free", [0.8, 4])
def test_weights_that_are_swapped_to_the_cpu_after_their_turn(leave_free, free):
    def move(layers, device):
        for layer in layers:
            layer.weight.data = layer.weight.data.to(device)

    def run(swapped):
        optimizer = hostadam.AdamW((model := stack()).parameters(), overlap=bool(swapped))
        if swapped:
            leave_free(free)
        for step in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                move(model.layers[:swapped], "cuda")
                model(x=rows(2)).backward()
                move(model.layers[:swapped], "cpu")
                if step == 1 and swapped:
                    keeper.make_room_everywhere(1 << 40)
            optimizer.step()
        torch.cuda.set_per_process_memory_fraction(1.0)
        return result(model, optimizer)

    assert_same_bits(run(LAYERS // 2), run(0))
