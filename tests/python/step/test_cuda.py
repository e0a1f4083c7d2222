"""The CUDA pipeline from Python, on a real GPU or the simulated one."""

import os
import warnings

import pytest
import torch

import hostadam
from twins import Twins, assert_same_bits, run_python, snapshot

pytestmark = pytest.mark.gpu


def test_two_gpus_and_the_cpu_in_one_optimizer(to_gpu):
    places = iter([to_gpu, torch.clone, lambda t: to_gpu(t, 1)] * 100)
    shapes = [(1_000_003,), (500,), (700_000,), (3,), (40, 40), (9,)]
    twins = Twins(lambda t: next(places)(t), torch.bfloat16, shapes, extras={"max_grad_norm": 1e6})
    twins.train()


def test_late_gradients_on_a_side_stream_freed_at_once(to_gpu, late_copies):
    late_copies(300, 2000)
    starts = [torch.randn(n).bfloat16() for n in (1_500_000, 10, 20, 30)]
    blocking = hostadam.AdamW([start.clone() for start in starts])
    racing = hostadam.AdamW([to_gpu(start) for start in starts])
    pairs = list(zip(*(o.param_groups[0]["params"] for o in (blocking, racing)), strict=True))
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            for host, device in pairs:
                host.grad = torch.randn_like(host)
                device.grad = to_gpu(torch.full_like(host, float("nan")))
            for host, device in reversed(pairs):
                pinned = host.grad.pin_memory()
                torch.cuda._sleep(40_000_000)
                device.grad.copy_(pinned, non_blocking=True)
            racing.step()
            racing.zero_grad()
            blocking.step()
    assert_same_bits(snapshot(racing), snapshot(blocking))


def test_each_byte_crosses_once_and_small_tensors_share_calls(simulator):
    twins = Twins(torch.Tensor.cuda, torch.bfloat16, [(64,)] * 300)
    twins.ours.max_grad_norm = 1e6
    twins.give_grads()
    simulator.configure()
    twins.step()
    counts = simulator.counts()
    # torch also fetches each gradient's norm, as a double.
    assert (counts.downloaded_bytes, counts.uploaded_bytes) == (300 * (64 * 4 + 8), 300 * 64 * 2)
    assert counts.copy_calls == 2
    twins.check()


@pytest.mark.parametrize(("value", "calls"), [("0", 30), ("OFF", 30), ("True", 2), ("", 2)])
def test_a_variable_turns_batched_copies_off(simulator, monkeypatch, value, calls):
    monkeypatch.setenv("HOSTADAM_BATCH_COPIES", value)
    Twins(torch.Tensor.cuda, shapes=[(64,)] * 10).train(1)
    assert simulator.counts().copy_calls == calls


def test_an_unclear_value_of_that_variable_is_refused(simulator, monkeypatch):
    twins = Twins(torch.Tensor.cuda)
    monkeypatch.setenv("HOSTADAM_BATCH_COPIES", "sometimes")
    with pytest.raises(
        ValueError, match="HOSTADAM_BATCH_COPIES must be 0 or 1, but is 'sometimes'"
    ):
        twins.train(1)
    monkeypatch.delenv("HOSTADAM_BATCH_COPIES")
    twins.train()


@pytest.mark.parametrize("overlaps", [False, True])
def test_an_optimizer_for_each_parameter_adds_no_pinned_memory_stream_or_thread(
    simulator, overlaps
):
    model = torch.nn.Sequential(*(torch.nn.Linear(300, 300, bias=False) for _ in range(40))).cuda()
    before = [param.detach().clone() for param in model.parameters()]
    optimizers = [hostadam.AdamW([p], lr=1.0, weight_decay=0) for p in model.parameters()]

    def usage_after_stepping(some):
        for optimizer in some:
            optimizer.overlap(model if overlaps else None, offload_gradients=True)
            (param,) = optimizer.param_groups[0]["params"]
            param.sum().backward()
            optimizer.step()
        counts = simulator.counts()
        return counts.pinned_bytes, counts.streams, len(os.listdir("/proc/self/task"))

    pinned_bytes, streams, threads = usage_after_stepping(optimizers[:1])
    assert (pinned_bytes, streams) == (96 << 20, 2)
    assert usage_after_stepping(optimizers[1:]) <= (pinned_bytes, streams, threads)
    torch.testing.assert_close(list(model.parameters()), [weight - 1 for weight in before])


def test_refused_pinning_warns_once(simulator):
    twins = Twins(torch.Tensor.cuda)
    simulator.fail("cuMemHostRegister_v2", 3, simulator.OUT_OF_MEMORY)
    with warnings.catch_warnings(record=True, action="always") as caught:
        twins.train()
    assert ["cannot pin" in str(warning.message) for warning in caught] == [True]


def test_a_failure_before_the_first_write_loses_nothing(simulator):
    twins = Twins(torch.Tensor.cuda)
    twins.train()
    simulator.fail("cuEventSynchronize", 1, simulator.ILLEGAL_ADDRESS)
    with pytest.raises(RuntimeError, match="cuEventSynchronize failed: CUDA_ERROR_ILLEGAL_ADDRESS"):
        twins.ours.step()
    twins.train()


def test_a_failure_mid_step_blocks_steps_and_saves_until_a_load(simulator):
    twins = Twins(torch.Tensor.cuda, shapes=[(1_000_000,)])
    twins.train()
    simulator.fail("cuMemcpyHtoDAsync_v2", 3, simulator.ILLEGAL_ADDRESS)
    with pytest.raises(RuntimeError, match="only some tensors updated"):
        twins.ours.step()
    for use in (twins.ours.step, twins.ours.state_dict):
        with pytest.raises(RuntimeError, match="load a checkpoint of both"):
            use()
    twins.params[0].detach().copy_(twins.copies[0])
    twins.ours.load_state_dict(twins.theirs.state_dict())
    twins.train()


@pytest.mark.usefixtures("simulator")
def test_no_driver_call_at_import_in_a_forked_child_or_during_exit():
    output = run_python("""
        import atexit, os, torch, simulated_gpu as simulator
        held = []
        def last():
            calls = simulator.counts().calls
            held.clear()
            print(simulator.counts().calls - calls, simulator.counts().streams)
        atexit.register(last)

        import hostadam
        param = torch.ones(9, device="cuda")
        param.grad = torch.ones(9, device="cuda")
        held.append(hostadam.AdamW([param]))
        assert simulator.counts().calls == 0
        held[0].step()
        calls = simulator.counts().calls
        if os.fork() == 0:
            held.clear()
            try:
                hostadam.AdamW([param]).step()
            except RuntimeError as error:
                os._exit(0 if "spawn" in str(error) and simulator.counts().calls == calls else 1)
            os._exit(2)
        assert os.wait()[1] == 0
    """)
    assert output.split() == ["0", "2"]


def test_no_state_on_the_gpu_even_after_a_load():
    param = torch.randn(1 << 24, device="cuda", dtype=torch.bfloat16)
    param.grad = torch.randn_like(param)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer = hostadam.AdamW([param], max_grad_norm=1.0)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < 1 << 20


def test_pinned_cpu_parameters():
    Twins(lambda t: t.clone().pin_memory(), torch.bfloat16).train()


def test_weights_and_gradients_in_expandable_segments():
    """axolotl and LLaMA-Factory turn them on. A tensor then spans several mappings of 20 MiB."""
    code = """
        import torch
        from twins import Twins
        for overlap in (False, True):
            shapes = [(6 << 20,), *[(64,)] * 10]
            twins = Twins(torch.Tensor.cuda, shapes=shapes, extras={"overlap": overlap})
            twins.train(2)
            assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
            del twins
            torch.cuda.empty_cache()
    """
    run_python(code, PYTORCH_ALLOC_CONF="expandable_segments:True")
