"""ZeRO's step, buffers and overlap on hostadam. scripts/check_deepspeed.py runs this file on other
releases of DeepSpeed too."""

import functools
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed import utils
from deepspeed.ops.adam import DeepSpeedCPUAdam as StockCPUAdam
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import engines
import gpu_memory
import hostadam
import toys
from engines import STAGES, TOLERANCE, config, forget_releases, logged, start, train
from hostadam._frameworks.deepspeed import footprint
from toys import PARAMETERS, assert_near, assert_same

pytestmark = pytest.mark.usefixtures("deepspeed_engines")
RELEASE = tuple(map(int, deepspeed.__version__.split(".")[:3]))
# Each release would compile its own CPU Adam, so the others step torch's Adam in the same passes.
IS_PINNED = "DEEPSPEED_RELEASE" not in os.environ
PINNED = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
small_buffers = pytest.mark.skipif(RELEASE < (0, 18, 3), reason="keeps its fp32 gradients")


@pytest.fixture(autouse=True)
def _gather_as_nccl_does(monkeypatch):
    """Older releases gather into a tensor that requires a gradient, and wait for only the last of
    several gathers. NCCL allows both, and the simulator's gloo neither."""
    gather = deepspeed.comm.all_gather_into_tensor

    def in_order(output, part, *args, **kwargs):
        if (work := gather(output.detach(), part.detach(), *args, **kwargs)) is not None:
            work.wait()
        return work

    monkeypatch.setattr(deepspeed.comm, "all_gather_into_tensor", in_order)


def start_stock(settings, **more):
    hostadam.deepspeed.disable()
    optimizer = settings["optimizer"]
    params = {**optimizer["params"], "torch_adam": not IS_PINNED}
    engine = start({**settings, "optimizer": {**optimizer, "params": params}}, **more)
    assert type(engine.basic_optimizer) is (StockCPUAdam if IS_PINNED else torch.optim.AdamW)
    return engine


def start_ours(settings, overlap=False, state_dtype="float32", **more):
    hostadam.deepspeed.enable(overlap=overlap, state_dtype=state_dtype)
    return start(settings, **more)


def test_this_is_the_release_that_was_asked_for():
    assert os.environ.get("DEEPSPEED_RELEASE", "0.20.4") == deepspeed.__version__


def other_passes(engine):
    """How many torch operations of one step scale, narrow or clear a whole partition."""
    wholes = {
        t.data_ptr() for p in engine.basic_optimizer.state for t in (p, p.grad) if t is not None
    }
    found = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.overloadpacket.__name__ in ("mul_", "copy_", "zero_"):
                sizes = {p.numel() for p in engine.basic_optimizer.state}
                tensors = [t for t in args if torch.is_tensor(t) and t.numel() in sizes]
                found.extend(t for t in tensors if t.data_ptr() in wholes)
            return operation(*args, **(kwargs or {}))

    for step in range(engine.gradient_accumulation_steps()):
        engine.backward(toys.loss_at(engine, step, engine.get_data_types()[0]))
        with Watch():
            engine.step()
    return len(found)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_one_pass_equals_separate_passes_and_follows_stock(monkeypatch, caplog, stage, dtype):
    scaling = {"fp16": {"initial_scale_power": 16, "hysteresis": 1}} if dtype == "fp16" else {}
    settings = config(stage, dtype=dtype, zero=PINNED, gradient_accumulation_steps=2, **scaling)
    stock_engine = start_stock(settings)
    stock = train(stock_engine, range(16))
    assert (stock_engine.skipped_steps > 0) == (dtype == "fp16")
    assert logged(caplog) == []

    engine = start_ours(settings)
    in_one_pass = train(engine, range(16))
    (line,) = logged(caplog)
    assert line.startswith(
        "hostadam: took over the config's adamw as hostadam.DeepSpeedCPUAdam, with decoupled "
        f"decay; ZeRO stage {stage}, in one pass{';' if RELEASE >= (0, 18, 3) else ','}"
    )
    assert_near(in_one_pass, stock, TOLERANCE[dtype])
    toys.assert_kernel_ran_on_shards(engine.basic_optimizer, PARAMETERS, 8 - engine.skipped_steps)

    forget_releases(monkeypatch)
    plain = start(settings)
    assert_same(train(plain, range(16)), in_one_pass)
    (line,) = logged(caplog)
    assert "in DeepSpeed's separate passes, as" in line
    assert f"of DeepSpeed {deepspeed.__version__} is not known" in line

    assert (other_passes(engine), other_passes(plain) > 0) == (0, True)


def test_every_way_of_writing_the_weights_gives_the_same_bits():
    expected = train(start_ours(config(3, zero=PINNED)), range(3))
    for zero in (
        {"offload_optimizer": {"device": "cpu", "pin_memory": False}},
        {"offload_param": {"device": "cpu"}},
    ):
        assert_same(train(start(config(3, zero=zero)), range(3)), expected)


def test_a_replaced_method_or_an_unreadable_source_takes_the_plain_path(monkeypatch, caplog):
    expected = train(start_ours(config(2)), range(2))
    module, calls = sys.modules["deepspeed.runtime.zero.stage_1_and_2"], []
    step = module.DeepSpeedZeroOptimizer._optimizer_step
    counted = lambda zero, group: calls.append(group) or step(zero, group)  # noqa: E731
    monkeypatch.setattr(module.DeepSpeedZeroOptimizer, "_optimizer_step", counted)
    assert_same(train(start(config(2)), range(2)), expected)
    assert calls == [0, 1, 0, 1]
    assert "as another library has replaced DeepSpeed's _optimizer_step" in logged(caplog)[-1]

    for name, value in (("__file__", "absent.pyc"), ("__loader__", None), ("__spec__", None)):
        monkeypatch.setattr(module, name, value)
    assert_same(train(start(config(2)), range(2)), expected)
    assert "cannot be read" in logged(caplog)[-1]


class Branches(nn.Module):
    """It uses its second branch only when it is told to."""

    def __init__(self):
        super().__init__()
        self.first, self.second = toys.model(), toys.model()
        self.uses_second = True

    def forward(self, inputs):
        return self.first(inputs) + (self.second(-inputs) if self.uses_second else 0)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_step_sums_every_micro_batch_and_no_earlier_gradient(stage, dtype):
    """With no momentum, the first moment is the gradient that the step has applied."""
    params = {"betas": (0.0, 0.9), "lr": 0.0}
    settings = config(stage, dtype=dtype, params=params, gradient_accumulation_steps=4)
    engine = start_ours({**settings, "gradient_clipping": 0}, module=Branches())
    torch_dtype = engine.get_data_types()[0]
    for uses_second in (True, False):
        twin = Branches().to(torch_dtype)
        twin.uses_second = engine.module.uses_second = uses_second
        applied = train(engine, range(4))[5::3]
        for step in range(4):
            (toys.loss_at(twin, step, torch_dtype) / 4).backward()
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in twin.parameters()]
        assert_near(applied, grads, TOLERANCE[dtype])


@small_buffers
@pytest.mark.parametrize("stage", STAGES)
def test_the_host_holds_a_master_and_one_pinned_bf16_gradient(monkeypatch, stage):
    # torch would round a pinned block up to a power of two, and keep it for good.
    monkeypatch.setattr(torch.Tensor, "pin_memory", None)
    settings = config(stage, zero=PINNED, gradient_accumulation_steps=3)
    engine = start_ours(settings, module=toys.model(outputs=400))
    train(engine, range(3))
    numel = sum(master.numel() for master in engine.basic_optimizer.state)
    assert engines.host_bytes(engine.optimizer) == pytest.approx(6 * numel, abs=16)
    assert all(master.grad.is_pinned() for master in engine.basic_optimizer.state)
    assert footprint.of(engine) == (numel, 14 * numel)


@pytest.mark.parametrize("stage", [2, 3])
def test_fp32_accumulation_keeps_fp32_gradients(monkeypatch, stage):
    settings = config(stage, gradient_accumulation_steps=2, data_types={"grad_accum_dtype": "fp32"})
    engine = start_ours(settings)
    results = train(engine, range(4))
    assert {master.grad.dtype for master in engine.basic_optimizer.state} == {torch.float32}
    forget_releases(monkeypatch)
    assert_same(results, train(start(settings), range(4)))


@pytest.mark.skipif(RELEASE < (0, 20, 2), reason="has no keep_in_fp32_modules")
def test_modules_that_are_kept_in_fp32(monkeypatch):
    def run():
        module = toys.model()
        module[2].register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        module[2].register_forward_hook(lambda _, __, output: output.bfloat16())
        engine = start_ours(config(3, data_types={"keep_in_fp32_modules": ["2"]}), module=module)
        return engine, train(engine, range(3))

    engine, results = run()
    dtypes = {master.grad.dtype for master in engine.basic_optimizer.state}
    assert dtypes == {torch.bfloat16, torch.float32}
    forget_releases(monkeypatch)
    assert_same(results, run()[1])


@pytest.mark.parametrize("stage", [2, 3])
def test_the_accessors_read_and_write_as_on_stock(stage):
    def run(engine):
        train(engine, range(1))
        weight = engine.module[4].weight
        value = torch.arange(80 * 7, device=toys.DEVICE).view(80, 7) % 200 / 1024
        utils.safe_set_full_fp32_param(weight, value + 2**-20)
        utils.safe_set_full_optimizer_state(weight, value, "exp_avg_sq")
        engine.backward(toys.loss_at(engine, 1, torch.bfloat16))
        found = [utils.safe_get_full_grad(weight), utils.safe_get_full_fp32_param(weight)]
        assert torch.equal(found[1], value + 2**-20)
        utils.safe_set_full_grad(weight, value)
        found.append(utils.safe_get_full_grad(weight))
        assert {tensor.dtype for tensor in found} == {torch.float32}
        engine.step()
        return found + train(engine, ())

    # ZeRO-3's setters need a weight that the ranks share evenly.
    expected, actual = (
        run(begin(config(stage), module=toys.model(outputs=80)))
        for begin in (start_stock, start_ours)
    )
    assert_near(actual, expected, TOLERANCE["bf16"])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_run_passes_from_stock_to_ours_and_to_zero_to_fp32(folder, stage):
    stock = start_stock(config(stage))
    train(stock, range(2))
    stock.save_checkpoint(folder, "stock")
    engine = start_ours(config(stage), overlap=True)
    engine.load_checkpoint(folder, "stock")
    engine.backward(toys.loss_at(engine, 2, torch.bfloat16))
    engine.step()
    engine.save_checkpoint(folder, "ours")
    results = train(engine, ())
    assert_near(results, train(stock, [2])[1:], TOLERANCE["bf16"])
    saved = get_fp32_state_dict_from_zero_checkpoint(folder, "ours")
    assert_same([saved[name] for name, _ in engine.module.named_parameters()], results[::3])
    stock.load_checkpoint(folder, "ours")
    assert_same(toys.moments(stock.basic_optimizer), toys.moments(engine.basic_optimizer))
    stock.backward(toys.loss_at(stock, 3, torch.bfloat16))
    stock.step()
    train(engine, [3])
    masters = [list(each.basic_optimizer.state) for each in (stock, engine)]
    assert_near(*masters, TOLERANCE["bf16"])


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("offload", [True, False])
def test_the_state_stays_on_the_host_between_phases(stage, offload):
    first_release = (0, 19) if offload else (0, 17, 6) if stage == 2 else ()
    if first_release > RELEASE:
        pytest.skip("this release has no offload_states for this config")

    def run(moves):
        engine = start(config(stage, None, offload), hostadam.FusedAdam)
        for step in range(2):
            engine.backward(toys.loss_at(engine, step, torch.bfloat16))
            engine.step()
            if moves:
                engine.offload_states()
                assert all(getattr(p, "ds_tensor", p).is_cpu for p in engine.module.parameters())
                engine.reload_states()
            states = engine.basic_optimizer.state
            assert {master.is_cpu for master in states} == {offload}
            assert all(state[key].is_cpu for state in states.values() for key in toys.MOMENTS)
        return [toys.loss_at(engine, 2, torch.bfloat16), *toys.moments(engine.basic_optimizer)]

    # DeepSpeed collects garbage at each call.
    gc.freeze()
    try:
        assert_same(run(moves=True), run(moves=False))
    finally:
        gc.unfreeze()


def start_layers(begin, stage, zero=(), **options):
    model = gpu_memory.Model()
    model.layers.append(nn.LayerNorm(gpu_memory.WIDTH, dtype=torch.bfloat16))
    settings = config(stage, zero={**PINNED, **gpu_memory.SMALL_BUCKETS, **dict(zero)})
    return begin(settings, module=model, **options)


@pytest.mark.parametrize("stage", [2, 3])
def test_no_more_gpu_memory_than_stock(stage):
    def peak(begin, **options):
        peaks = gpu_memory.Peaks()
        engine = start_layers(begin, stage, **options)
        peaks.end("start")
        for step in range(7):
            engine.backward(engine(gpu_memory.batch())["loss"])
            engine.step()
            peaks.end(step)
        gc.unfreeze()
        # In some steps, a thread of gloo is late to let go of a tensor.
        return max(peaks["start"], min(peaks[step] for step in range(1, 7)))

    assert 2 * gpu_memory.PARAMETERS < peak(start_ours, overlap=True) <= peak(start_stock)


@pytest.fixture
def on_its_own(monkeypatch):
    """Arguments that make each rank a job of one, for DeepSpeed."""
    groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    answers = {"group": groups[dist.get_rank()], "world_size": 1, "rank": 0}
    methods = {
        f"get_{kind}_parallel_{question}": lambda answer=answer: answer
        for kind in ("data", "model")
        for question, answer in answers.items()
    }
    monkeypatch.setattr(utils.groups, "mpu", None)
    return {"mpu": SimpleNamespace(**methods)}


@pytest.mark.parametrize(
    ("stage", "clipping", "state_dtype", "zero"),
    [
        (1, 0.5, "bfloat16", {}),
        (2, 1e9, "float32", {}),
        (3, 0.5, "bfloat16", {"stage3_param_persistence_threshold": 10}),
        (3, 0, "float32", {"stage3_param_persistence_threshold": 0, "overlap_comm": False}),
        (3, 0.5, "float32", {"offload_param": {"device": "cpu"}}),
    ],
)
def test_overlap_gives_the_same_bits(
    request, caplog, late_copies, stage, clipping, state_dtype, zero
):
    more = request.getfixturevalue("on_its_own") if stage < 3 else {}
    settings = config(stage, zero={**PINNED, **zero}, gradient_clipping=clipping)
    expected = train(start_ours(settings, False, state_dtype, **more), range(4))
    engine = start_ours(settings, True, state_dtype, **more)
    assert ", overlapped;" in logged(caplog)[-1]
    late_copies(0, 3000)
    assert_same(train(engine, range(4)), expected)
    assert engine.basic_optimizer.stats()["overlap"]["background_seconds"] > 0


def test_overlap_is_left_off_where_all_ranks_gather_at_once(caplog):
    engine = start(config(2, "HostAdamW", params={"overlap": "true"}))
    is_alone = dist.get_world_size() == 1
    assert ("not overlapped, as the ranks gather" in logged(caplog)[0]) != is_alone
    assert (engine.basic_optimizer.stats()["overlap"] is not None) == is_alone


@pytest.mark.parametrize("stage", [2, 3])
def test_a_layer_waits_only_for_its_own_part(request, simulator, stage):
    more = request.getfixturevalue("on_its_own") if stage < 3 else {}
    no_prefetch = {"stage3_prefetch_bucket_size": 0}
    engine = start_layers(start_ours, stage, no_prefetch, overlap=True, **more)
    # The forward takes the layers in the reverse of the order in which they lie in memory.
    first, *_, last = layers = list(reversed(engine.module.layers))
    inputs = gpu_memory.batch()
    outputs = functools.reduce(lambda x, layer: layer(x), layers, inputs)
    engine.backward(outputs.float().square().mean())
    parts = [getattr(p, "ds_tensor", p) for p in (first.weight, last.up.weight)]
    before = list(map(simulator.peek, parts))

    def updated():
        return [not torch.equal(simulator.peek(p), b) for p, b in zip(parts, before, strict=True)]

    simulator.configure(link_gb_per_s=0.001)
    engine.step()
    first(inputs)
    assert updated() == [True, False]
    # No function mode is active on another thread.
    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=[inputs.device]) as thread:
        thread.submit(last, inputs).result()
    assert updated() == [True, True]


def test_step_waits_if_the_program_has_an_alias_of_a_weight(on_its_own, simulator):
    engine = start_layers(start_ours, 2, overlap=True, **on_its_own)
    engine.backward(engine(gpu_memory.batch())["loss"])
    alias = engine.module.layers[-1].weight.detach()
    before = simulator.peek(alias)
    simulator.configure(copy_us=20_000)
    engine.step()
    assert not torch.equal(simulator.peek(alias), before)


def test_under_overlap_gathers_stay_one_bucket_ahead():
    def most_in_flight(overlap):
        engine = start_layers(start_ours, 3, overlap=overlap)
        counts, params = [], list(engine.module.parameters())
        engine.module.layers[4].register_forward_hook(
            lambda *_: counts.append(
                sum(p.ds_numel for p in params if p.ds_status.name == "INFLIGHT")
            )
        )
        for _ in range(3):
            engine.backward(engine(gpu_memory.batch())["loss"])
            engine.step()
        return max(counts) / gpu_memory.SMALL_BUCKETS["stage3_prefetch_bucket_size"]

    assert 0 < most_in_flight(overlap=True) <= 1.5 < most_in_flight(overlap=False)
