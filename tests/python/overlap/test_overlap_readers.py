"""Nobody sees a weight that the background has yet to update."""

import copy
import ctypes
import functools
import io
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import hostadam
from overlapped import Awkward, Pair, batches
from twins import assert_same_bits, run_python


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def evaluated(model):
    with torch.inference_mode():
        return model.eval()(1)


def within_vmap(weight):
    """The weight is wrapped where overlap cannot see that, and used where it can."""
    with torch._C.DisableTorchFunction():
        wrapped = torch._C._functorch._add_batch_dim(weight.detach(), 0, 1)
    torch._C._functorch._vmap_increment_nesting(len(weight), "error")
    try:
        return torch._C._functorch.get_unwrapped(wrapped.neg())
    finally:
        torch._C._functorch._vmap_decrement_nesting()


def on_a_thread(read):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(read).result()


def in_a_signal_handler(read):
    """The signal arrives within a torch call, where torch has taken overlap's mode off."""
    results = []

    class Interrupted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, *_):
            return signal.raise_signal(signal.SIGUSR1) if func is torch.neg else 0

    previous = signal.signal(signal.SIGUSR1, lambda *_: results.append(read()))
    try:
        torch.neg(Interrupted())
    finally:
        signal.signal(signal.SIGUSR1, previous)
    return results[0]


READERS = {
    "an operation": lambda model, _: model.shared.weight + 0,
    "a keyword": lambda model, _: torch.add(torch.zeros(()), other=model.shared.weight),
    "a list": lambda model, _: torch._foreach_mul(list(model.parameters()), 1.0),
    "data": lambda model, _: model.shared.weight.data.clone(),
    "tolist": lambda model, _: model.shared.weight.tolist(),
    "vmap": lambda model, _: torch.vmap(torch.neg)(model.shared.weight),
    "a tensor within vmap": lambda model, _: within_vmap(model.shared.weight),
    "evaluation": lambda model, _: evaluated(model),
    "the model's state": lambda model, _: saved(model.state_dict()),
    "the optimizer's state": lambda _, optimizer: saved(optimizer.state_dict())["state"],
    "a moment": lambda model, optimizer: optimizer.state[model.gain]["exp_avg"].clone(),
    "a copy": lambda model, _: copy.deepcopy(model.shared.weight),
    "a pickle": lambda model, _: saved(model.shared.weight),
    "a new parameter": lambda model, _: nn.Parameter(model.shared.weight).clone(),
    "an index": lambda model, _: model.shared.weight[1],
    "a module's save": lambda model, _: saved(model.shared.state_dict()),
    "a handler's save": lambda m, o: in_a_signal_handler(
        lambda: saved([m.state_dict(), o.state_dict()["state"]])
    ),
}


@pytest.fixture
def late(request, simulator):
    """A pair whose last step has only just been queued."""
    pair = Pair(nn.Module.cuda, torch.bfloat16)
    pair.train(batches(2))
    pair.ours.synchronize()
    pair.plain_backward(3)
    pair.plain.step()
    pair.backward(3)
    pair.ours.synchronize()
    simulator.configure(copy_us=getattr(request, "param", 2500))
    pair.ours.step()
    return pair


@pytest.mark.parametrize("late", [60_000], indirect=True)
def test_step_returns_before_the_weights_are_in_place(late, simulator):
    weights = [simulator.peek(model.shared.weight) for model in (late.model, late.plain_model)]
    assert not torch.equal(*weights)
    late.check()


@pytest.mark.parametrize("name", READERS)
def test_readers_wait(late, name):
    read = READERS[name]
    assert_same_bits(read(late.model, late.ours), read(late.plain_model, late.plain))


@pytest.mark.parametrize("name", [n for n in READERS if "handler" not in n and "within" not in n])
def test_readers_on_another_thread_wait(late, name):
    read = READERS[name]
    found, expected = (
        on_a_thread(lambda: read(late.model, late.ours)),
        read(late.plain_model, late.plain),
    )
    assert_same_bits(found, expected)
    assert type(found) is type(expected)


def test_a_parameter_keeps_its_class(late):
    weight = late.model.shared.weight
    assert (weight.__class__, type(weight).__name__) == (nn.Parameter, "Parameter")
    late.ours.synchronize()
    assert {type(p) for p in late.model.parameters()} == {nn.Parameter}


def test_a_thread_that_exchanges_two_weights_exchanges_their_updates(late):
    def exchange(model):
        first, second = model.shared.weight, model.sometimes.weight
        first.data, second.data = second.data, first.data
        return first.clone(), second.clone()

    assert_same_bits(on_a_thread(lambda: exchange(late.model)), exchange(late.plain_model))


@pytest.mark.parametrize("late", [60_000], indirect=True)
def test_an_update_keeps_the_memory_that_it_writes(late):
    with torch._C.DisableTorchFunction():
        weight = late.model.shared.weight
        late.model.zero_grad()
        weight.data = torch.zeros_like(weight)
        others = [torch.zeros_like(weight) for _ in range(50)]
    late.ours.synchronize()
    assert not torch.stack([weight, *others]).any()


def _replace_the_storage(weight):
    weight.data = weight.data.clone()


@pytest.mark.parametrize(
    "prepare", [torch.Tensor.detach, torch.Tensor.untyped_storage, _replace_the_storage]
)
def test_step_waits_for_just_the_weights_that_it_cannot_watch(simulator, prepare):
    weights = [torch.zeros(1 << 18, device="cuda", requires_grad=True) for _ in range(8)]
    optimizer = hostadam.AdamW(weights, lr=1, overlap=True)
    sum(weight.sum() for weight in weights).backward()
    optimizer.synchronize()
    _kept = prepare(weights[5])
    simulator.configure(copy_us=20_000)
    optimizer.step()
    is_updated = [bool(simulator.peek(weight).all()) for weight in weights]
    assert is_updated[5]
    assert not all(is_updated)


@pytest.mark.parametrize("lend", [lambda w: w.detach().numpy(), lambda w: w.share_memory_()])
def test_a_weight_that_numpy_or_another_process_has_is_not_left_pending(lend):
    weight = torch.zeros(1 << 22, requires_grad=True)
    _kept = lend(weight)
    optimizer, last = (
        hostadam.AdamW([weight], lr=1, overlap=True),
        weight.data_ptr() + weight.nbytes - 4,
    )
    for steps in (1, 2):
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert ctypes.c_float.from_address(last).value == pytest.approx(-steps, rel=0.02)


def test_a_step_within_backward_waits(simulator):
    weight = torch.zeros(64, device="cuda", requires_grad=True)
    optimizer = hostadam.AdamW([weight], lr=1, overlap=True)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    simulator.configure(copy_us=20_000)
    weight.sum().backward()
    assert simulator.peek(weight).all()


@pytest.mark.parametrize("late", [60_000], indirect=True)
def test_a_read_that_does_not_wait_is_reported_as_a_race(late, simulator):
    with torch._C.DisableTorchFunction():
        late.model.shared.weight + 0
    late.ours.synchronize()
    assert "aten::add" in simulator.take_race()


def test_a_write_waits_and_stays(late):
    late.model.shared.weight.data.fill_(3)
    late.ours.synchronize()
    assert late.model.shared.weight.eq(3).all()


@pytest.mark.parametrize("child", [None, nn.Identity()])
def test_a_module_whose_extension_bypasses_torch(late, child):
    late.model.shared.child = child

    def forward():
        with torch._C.DisableTorchFunction():
            return late.model.shared.weight.clone()

    late.model.shared.forward = forward
    assert_same_bits(late.model.shared(), late.plain_model.shared.weight)


def test_clearing_and_metadata_do_not_wait(late):
    waited = late.ours.stats()["overlap"]["seconds_waited_for_weights"]
    late.ours.zero_grad(set_to_none=False)
    late.model.zero_grad()
    weight = late.model.shared.weight
    assert (weight.shape, weight.dtype, weight.numel()) == ((16, 16), torch.bfloat16, 256)
    assert late.ours.stats()["overlap"]["seconds_waited_for_weights"] == waited


@pytest.mark.parametrize("late", [60_000], indirect=True)
def test_tensors_without_an_address_do_not_wait(late):
    """FSDP2 uses freed storages, and transformers 4.57 builds padded masks with vmap."""
    waited = late.ours.stats()["overlap"]["seconds_waited_for_weights"]
    torch.empty(3, device="meta").neg()
    torch.vmap(lambda row: row > 0)(torch.ones(2, 2, device="cuda"))
    freed = torch.ones(8, device="cuda")
    freed.untyped_storage().resize_(0)
    freed.data_ptr()
    assert late.ours.stats()["overlap"]["seconds_waited_for_weights"] == waited


@pytest.mark.parametrize("is_functional", [False, True])
def test_data_parallel_copies_the_new_weights(simulator, is_functional):
    def run(overlaps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1)).cuda()
        optimizer, outputs = hostadam.AdamW(model.parameters(), lr=0.1, overlap=overlaps), []
        spread = functools.partial(nn.parallel.data_parallel, model)
        spread = spread if is_functional else nn.DataParallel(model)
        for batch in torch.randn(3, 4, 64).cuda():
            outputs.append(spread(batch))
            outputs[-1].sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return outputs

    simulator.configure(copy_us=5000)
    assert_same_bits(run(True), run(False))


def test_a_layer_waits_only_for_its_own_weights(simulator):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8))).cuda()
    optimizer = hostadam.AdamW(reversed(list(model.parameters())))
    optimizer.overlap(model)
    model(torch.ones(512, device="cuda")).sum().backward()
    optimizer.synchronize()
    before = [p.cpu() for p in model.parameters()]
    simulator.configure(copy_us=20_000)
    optimizer.step()
    model[0](torch.ones(512, device="cuda"))
    pairs = zip(map(simulator.peek, model.parameters()), before, strict=True)
    changed = [not torch.equal(now, old) for now, old in pairs]
    assert (changed[0], changed[-1]) == (True, False)


def test_the_last_layers_wait_takes_the_mode_off(simulator):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(2))).cuda()
    optimizer, x = hostadam.AdamW(model.parameters(), overlap=True), torch.ones(512, device="cuda")
    model(x).sum().backward()
    optimizer.synchronize()
    simulator.configure(copy_us=20_000)
    optimizer.step()
    assert torch._C._len_torch_function_stack() == 1
    model(x)
    assert torch._C._len_torch_function_stack() == 0


def test_an_alias_made_before_the_step():
    model = nn.Linear(4096, 4096, bias=False)
    alias = model.weight.detach().view(-1)[-3:]
    before = alias.clone()
    optimizer = hostadam.AdamW(model.parameters(), lr=1.0, weight_decay=0)
    optimizer.overlap(model)
    model(torch.ones(4096)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(alias.clone(), before - 1)


def test_other_modes_come_and_go_around_a_step():
    class Passive(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    pair = Pair(lambda m: m)
    torch.set_default_device("cpu")
    with torch.device("cpu"), Passive():
        pair.train(batches(2))
    torch.set_default_device(None)
    (mode,) = torch.overrides._get_current_function_mode_stack()
    assert type(mode).__name__ == "Guard"
    pair.check()


def test_attention_keeps_its_fast_path_in_evaluation(late):
    late.model.eval()
    x = torch.ones(1, 2, 16, dtype=torch.bfloat16, device="cuda")
    late.model.attention(x, x, x)
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize("regional", [False, True])
def test_compiled_code_waits_and_is_compiled_once(recwarn, regional):
    class Head(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x.tanh(), self.weight, self.bias)

    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def run(overlaps):
        torch.manual_seed(0)
        torch._dynamo.reset()
        model = nn.Sequential(nn.Linear(2048, 2048), Head(2048, 2))
        if regional:
            model[1].compile(backend=backend, fullgraph=True)
        else:
            model = torch.compile(model, backend=backend, fullgraph=True)
        optimizer, losses = hostadam.AdamW(model.parameters()), []
        optimizer.overlap(model if overlaps else None)
        for _ in range(4):
            losses.append(model(torch.ones(2048)).square().sum())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses

    assert_same_bits(run(True), run(False))
    assert len(graphs) == 2
    assert not [warning for warning in recwarn if "global hooks" in str(warning.message)]


def test_generate_and_weight_averaging():
    from transformers import GPT2Config, GPT2LMHeadModel

    def run(overlaps):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=128, n_head=2))
        optimizer = hostadam.AdamW(model.parameters(), lr=0.1, max_grad_norm=1.0)
        optimizer.overlap(model if overlaps else None)
        average, tokens, scores = (
            torch.optim.swa_utils.AveragedModel(model),
            torch.arange(9)[None],
            [],
        )
        for step in range(4):
            model.train()(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 2:
                average.update_parameters(model)
            else:
                options = {"output_logits": True, "return_dict_in_generate": True}
                scores.append(model.eval().generate(tokens, max_new_tokens=2, **options).logits)
        return scores, copy.deepcopy(average).state_dict()

    assert_same_bits(run(True), run(False))


@pytest.mark.parametrize("is_taken_over", [False, True])
def test_a_background_error_surfaces_at_the_next_wait_and_blocks_steps(simulator, is_taken_over):
    pair = Pair(nn.Module.cuda, model=Awkward())
    pair.train(batches(2))
    pair.backward(1)
    pair.ours.synchronize()
    simulator.fail("cuEventSynchronize", 1, simulator.ILLEGAL_ADDRESS)
    pair.ours.step()
    with pytest.raises(RuntimeError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        pair.model(0)
    if is_taken_over:
        hostadam.AdamW(pair.model.parameters()).overlap(pair.model)
        pair.model.zero_grad()
    for use in (pair.ours.step, pair.ours.state_dict, pair.ours.synchronize):
        with pytest.raises(RuntimeError, match="load a checkpoint of both"):
            use()
    pair.model.load_state_dict(pair.plain_model.state_dict())
    pair.ours.load_state_dict(pair.plain.state_dict())
    pair.train(batches(2))
    pair.check()


@pytest.mark.usefixtures("simulator")
def test_a_fork_and_the_exit_wait_for_the_update():
    output = run_python("""
        import atexit, os, torch, simulated_gpu as simulator
        def first_weight():
            return simulator.peek(model.weight)[0, 0].round().item()
        atexit.register(lambda: print(first_weight()))
        import hostadam
        model = torch.nn.Linear(9, 9).cuda()
        model.weight.detach().zero_()
        optimizer = hostadam.AdamW(model.parameters(), lr=1.0, weight_decay=0)
        optimizer.overlap(model)
        simulator.configure(copy_us=50_000)
        model(torch.ones(9, device="cuda")).sum().backward()
        optimizer.step()
        if os.fork() == 0:
            weight = first_weight()
            torch.nn.Linear(9, 9)(torch.ones(9))
            del optimizer
            os._exit(0 if weight == -1 else 1)
        assert os.wait()[1] == 0
        optimizer.step()
    """)
    assert output.split() == ["-2.0"]
