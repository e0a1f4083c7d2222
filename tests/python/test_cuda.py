"""The CUDA pipeline from Python: on a GPU if there is one, and otherwise on the test double."""

import contextlib
import warnings

import pytest
import torch

import hostadam
from twins import Twins, assert_same_bits, run_python, snapshot

pytestmark = pytest.mark.gpu
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_two_gpus_and_the_cpu_in_one_optimizer(to_gpu):
    places = iter([to_gpu, torch.clone, lambda t: to_gpu(t, 1)] * 100)
    shapes = [(1_000_003,), (500,), (700_000,), (3,), (40, 40), (9,)]
    twins = Twins(lambda t: next(places)(t), torch.bfloat16, shapes, extras={"max_grad_norm": 1e6})
    twins.train()


@contextlib.contextmanager
def real_side_stream():
    def copy_late(target, source):
        source = source.cuda()
        torch.cuda._sleep(40_000_000)
        target.copy_(source)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield copy_late


def test_late_gradients_on_a_side_stream_freed_at_once(request, to_gpu):
    if torch.cuda.is_available():
        side_stream = real_side_stream
    else:
        double = request.getfixturevalue("double")
        double.configure(download_jitter_us=300, upload_jitter_us=2000)
        side_stream = double.side_stream
    starts = [torch.randn(n).bfloat16() for n in (1_500_000, 10, 20, 30)]
    blocking = hostadam.AdamW([start.clone() for start in starts])
    racing = hostadam.AdamW([to_gpu(start) for start in starts])
    pairs = list(zip(*(o.param_groups[0]["params"] for o in (blocking, racing)), strict=True))
    with side_stream() as copy_late:
        for _ in range(3):
            for host, device in pairs:
                host.grad = torch.randn_like(host)
                device.grad = to_gpu(torch.full_like(host, float("nan")))
            for host, device in reversed(pairs):
                copy_late(device.grad, host.grad)
            racing.step()
            racing.zero_grad()
            blocking.step()
    assert_same_bits(snapshot(racing), snapshot(blocking))


def test_each_byte_crosses_once_and_small_tensors_share_calls(double):
    twins = Twins(lambda t: double.adopt(t.clone()), torch.bfloat16, [(64,)] * 300)
    twins.ours.max_grad_norm = 1e6
    twins.train(1)
    counts = double.counts()
    assert (counts.downloaded_bytes, counts.uploaded_bytes) == (300 * 64 * 4, 300 * 64 * 2)
    assert counts.copy_calls == 2


def test_refused_pinning_warns_once(double):
    twins = Twins(lambda t: double.adopt(t.clone()))
    double.fail("cuMemHostRegister_v2", 3, double.OUT_OF_MEMORY)
    with warnings.catch_warnings(record=True, action="always") as caught:
        twins.train()
    assert ["cannot pin" in str(warning.message) for warning in caught] == [True]


def test_a_failure_before_the_first_write_loses_nothing(double):
    twins = Twins(lambda t: double.adopt(t.clone()))
    twins.train()
    double.fail("cuEventSynchronize", 1, double.ILLEGAL_ADDRESS)
    with pytest.raises(RuntimeError, match="cuEventSynchronize failed: CUDA_ERROR_ILLEGAL_ADDRESS"):
        twins.ours.step()
    twins.train()


def test_a_failure_mid_step_blocks_steps_and_saves_until_a_load(double):
    twins = Twins(lambda t: double.adopt(t.clone()), shapes=[(1_000_000,)])
    twins.train()
    double.fail("cuMemcpyHtoDAsync_v2", 3, double.ILLEGAL_ADDRESS)
    with pytest.raises(RuntimeError, match="only some tensors updated"):
        twins.ours.step()
    for use in (twins.ours.step, twins.ours.state_dict):
        with pytest.raises(RuntimeError, match="load a checkpoint of both"):
            use()
    twins.params[0].detach().copy_(twins.copies[0])
    twins.ours.load_state_dict(twins.theirs.state_dict())
    twins.train()


@pytest.mark.usefixtures("double")
def test_no_driver_call_at_import_in_a_forked_child_or_during_exit():
    output = run_python("""
        import atexit, os, torch, driver_double as double
        held = []
        def last():
            calls = double.counts().calls
            held.clear()
            print(double.counts().calls - calls, double.counts().streams)
        atexit.register(last)

        import hostadam
        param = double.adopt(torch.ones(9))
        param.grad = double.adopt(torch.ones(9))
        held.append(hostadam.AdamW([param]))
        assert double.counts().calls == 0
        held[0].step()
        calls = double.counts().calls
        if os.fork() == 0:
            held.clear()
            try:
                hostadam.AdamW([param]).step()
            except RuntimeError as error:
                os._exit(0 if "spawn" in str(error) and double.counts().calls == calls else 1)
            os._exit(2)
        assert os.wait()[1] == 0
    """)
    assert output.split() == ["0", "2"]


@needs_gpu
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


@needs_gpu
def test_pinned_cpu_parameters():
    Twins(lambda t: t.clone().pin_memory(), torch.bfloat16).train()
