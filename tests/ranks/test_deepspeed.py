"""DeepSpeed's engine, beside the same engine on its stock optimizers."""

import functools

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam as StockCPUAdam
from torch.utils._python_dispatch import TorchDispatchMode

import engines
import hostadam
import reward_model
import toys
from engines import config, start, train
from hostadam._cli import sizing
from hostadam._frameworks.deepspeed import one_pass
from toys import PARAMETERS, assert_near, assert_same

pytestmark = pytest.mark.usefixtures("deepspeed_engines")
STAGES = [1, 2, 3]
# One bf16 weight that rounds the other way moves the next gradients by about this much.
TOLERANCE = {"fp32": 1e-4, "bf16": 0.02, "fp16": 0.005}


def logged(caplog):
    """What rank 0 logged since the last call."""
    lines = [[record.getMessage() for record in caplog.records if record.name == "hostadam"]]
    dist.broadcast_object_list(lines)
    caplog.clear()
    return lines[0]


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
    settings = config(stage, dtype=dtype, gradient_accumulation_steps=2, **scaling)
    stock_engine = start(settings)
    stock = train(stock_engine, range(16))
    assert type(stock_engine.basic_optimizer) is StockCPUAdam
    assert (stock_engine.skipped_steps > 0) == (dtype == "fp16")
    assert logged(caplog) == []

    hostadam.deepspeed.enable()
    engine = start(settings)
    folded = train(engine, range(16))
    assert logged(caplog) == [
        "hostadam: took over the config's adamw as hostadam.DeepSpeedCPUAdam, with decoupled "
        f"decay; ZeRO stage {stage}, in one pass"
    ]
    assert_near(folded, stock, TOLERANCE[dtype])
    toys.assert_kernel_ran_on_shards(engine.basic_optimizer, PARAMETERS, 8 - engine.skipped_steps)

    monkeypatch.setattr(one_pass, "KNOWN", set())
    plain = start(settings)
    assert_same(train(plain, range(16)), folded)
    (line,) = logged(caplog)
    assert f"separate passes, as the internals of {deepspeed.__version__} are not known" in line

    assert (other_passes(engine), other_passes(plain) > 0) == (0, True)


@pytest.mark.parametrize(
    "zero",
    [
        {"offload_optimizer": {"device": "cpu", "pin_memory": False}},
        {"offload_param": {"device": "cpu"}},
    ],
    ids=["pageable", "weights on the host"],
)
def test_every_way_of_writing_the_weights_gives_the_same_bits(zero):
    hostadam.deepspeed.enable()
    expected = train(start(config(3)), range(3))
    assert_same(train(start(config(3, zero=zero)), range(3)), expected)


CALLERS = {
    "stock class": (StockCPUAdam, True),
    "stock class, L2": (lambda groups, **k: StockCPUAdam(groups, adamw_mode=False, **k), False),
    "torch AdamW": (torch.optim.AdamW, True),
    "torch Adam": (torch.optim.Adam, False),
}
OURS = {
    "AdamW": (hostadam.AdamW, True),
    "Adam": (hostadam.Adam, False),
    "FusedAdam": (lambda groups, **k: hostadam.FusedAdam(groups, adam_w_mode=False, **k), False),
    "DeepSpeedCPUAdam": (hostadam.DeepSpeedCPUAdam, True),
}


@functools.cache
def stock_run(stage, decoupled):
    hostadam.deepspeed.disable()
    settings = config(stage, "Adam", dtype="fp32", params={"adam_w_mode": decoupled})
    return train(start(settings), range(4))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("source", [*CALLERS, *OURS])
def test_the_callers_optimizer_keeps_its_decay_mode(stage, source):
    make, decoupled = {**CALLERS, **OURS}[source]
    if source in CALLERS:
        hostadam.deepspeed.enable()
    engine = start(config(stage, kind=None, dtype="fp32"), make)
    assert_near(train(engine, range(4)), stock_run(stage, decoupled), 1e-4)
    toys.assert_kernel_ran_on_shards(engine.basic_optimizer, PARAMETERS, 4)


@pytest.mark.parametrize(
    ("kind", "params", "offload", "decoupled"),
    [
        ("Adam", {}, True, True),
        ("Adam", {"adam_w_mode": False}, True, False),
        ("AdamW", {"torch_adam": True}, True, True),
        ("HostAdamW", {"num_threads": 1}, True, True),
        ("hostadamw", {"lr": "1e-2"}, False, True),
        ("HostAdam", {}, False, False),
    ],
)
@pytest.mark.parametrize("stage", [2, 3])
def test_names_in_the_json(stage, kind, params, offload, decoupled):
    hostadam.deepspeed.enable()
    engine = start(config(stage, kind, offload, "fp32", params=params))
    assert_near(train(engine, range(4)), stock_run(stage, decoupled), 1e-4)
    toys.assert_kernel_ran_on_shards(engine.basic_optimizer, PARAMETERS, 4)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_without_zero(dtype):
    ours = start(config(0, "HostAdamW", False, dtype))
    stock = start(config(0, "AdamW", False, dtype))
    assert_near(train(ours, range(4)), train(stock, range(4)), TOLERANCE[dtype])
    assert ours.basic_optimizer.updated_elements >= 4 * PARAMETERS


def test_part_of_the_step_on_the_device():
    zero = {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}
    engine = start(config(3, "HostAdamW", dtype="fp32", zero=zero))
    assert_near(train(engine, range(4))[:4], stock_run(3, True)[:4], 1e-4)
    assert engine.basic_optimizer.updated_elements > 0


def test_an_adopted_optimizer_keeps_its_scheduler():
    def run():
        module = toys.model()
        optimizer = torch.optim.AdamW(engines.groups(module), **toys.SETTINGS)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        settings = config(2, None, dtype="fp32", zero_force_ds_cpu_optimizer=False)
        engine, *_ = deepspeed.initialize(
            model=module, optimizer=optimizer, lr_scheduler=scheduler, config=settings
        )
        return train(engine, range(4)), optimizer

    expected, _ = run()
    hostadam.deepspeed.enable()
    results, optimizer = run()
    assert_near(results, expected, 1e-4)
    toys.assert_kernel_ran_on_shards(optimizer, PARAMETERS, 4)


def test_what_is_not_supported_is_left_on_stock_or_refused(caplog):
    masters = {"bf16": {"bf16_master_weights_and_grads": True}}
    hostadam.deepspeed.enable()
    for settings, reason in (
        (config(2, **masters), "it does not support bf16_master_weights_and_grads"),
        (config(2, offload=False), "the config has no offload_optimizer"),
    ):
        assert type(start(settings).basic_optimizer).__module__.startswith("deepspeed.")
        assert logged(caplog) == [f"hostadam: left the optimizer to DeepSpeed, because {reason}"]

    with pytest.raises(ValueError, match="does not support DeepSpeed's bf16_master_weights"):
        start(config(2, "HostAdamW", **masters))
    zero = {"offload_optimizer": {"device": "cpu", "super_offload": True}}
    with pytest.raises(ValueError, match="does not support DeepSpeed's super_offload"):
        start(config(3, None, zero=zero), hostadam.AdamW)
    with pytest.raises(ValueError, match="set gradient_clipping"):
        start(config(2, "HostAdamW", params={"max_grad_norm": 1.0}))
    with pytest.raises(ValueError, match="set gradient_clipping"):
        start(config(2, None), lambda groups, **k: hostadam.AdamW(groups, max_grad_norm=1.0))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ours", "ours"),
        ("named", "named"),
        ("stock", "ours"),
        ("ours", "stock"),
        ("named", "stock"),
    ],
)
def test_resume(folder, stage, first, second):
    def begin(which):
        (hostadam.deepspeed.disable if which == "stock" else hostadam.deepspeed.enable)()
        return start(config(stage, "HostAdamW" if which == "named" else "AdamW"))

    engine = begin(first)
    train(engine, range(3))
    engine.save_checkpoint(folder)
    expected = train(engine, range(3, 6))
    engine = begin(second)
    engine.load_checkpoint(folder)
    assert_near(train(engine, range(3, 6)), expected, 0 if first == second else TOLERANCE["bf16"])
    assert isinstance(engine.basic_optimizer, hostadam.Adam) == (second != "stock")
    assert all(state["step"] == 6 for state in engine.basic_optimizer.state.values())


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("kind", ["AdamW", "HostAdamW"])
def test_bfloat16_state_resumes_and_int8_is_refused(folder, stage, kind):
    hostadam.deepspeed.enable()
    settings = config(stage, kind, params={"state_dtype": "bfloat16"})
    engine = start(settings)
    assert_near(train(engine, range(3)), train(start(config(stage)), range(3)), 0.05)
    assert {moment.dtype for moment in toys.moments(engine.basic_optimizer)} == {torch.bfloat16}
    engine.save_checkpoint(folder)
    resumed = start(settings)
    resumed.load_checkpoint(folder)
    assert_same(train(resumed, range(3, 6)), train(engine, range(3, 6)))
    with pytest.raises(ValueError, match="cannot reshard int8 state"):
        start(config(stage, kind, params={"state_dtype": "int8"}))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_the_plan_counts_deepspeeds_host_buffers(stage, micro_batches):
    engine = start(config(stage, "HostAdamW", gradient_accumulation_steps=micro_batches))
    train(engine, range(2 * micro_batches))
    zero, masters = engine.optimizer, list(engine.basic_optimizer.state)
    if stage == 3:
        buffers = [zero.grad_partitions_flat_buffer]
    else:
        buffers = [*zero.param_buffer_of_bit16_for_cpu_offload_groups]
        buffers += [buffer for buffer in zero.accumulated_grads_in_cpu if buffer is not None]
    held = sum(t.nbytes for t in (*masters, *(master.grad for master in masters), *buffers))
    total = torch.tensor(held + engine.basic_optimizer.stats()["host_bytes"]["total"]).cuda()
    dist.all_reduce(total)
    job = sizing.Job(
        PARAMETERS, "bfloat16", dist.get_world_size(), f"zero{stage}", micro_batches > 1
    )
    assert sizing.options(job)[2].host_bytes == pytest.approx(total.item(), rel=0.05)


def test_the_reward_model_example(monkeypatch):
    engine, losses = reward_model.main(["--steps", "4"])
    hostadam.deepspeed.disable()
    monkeypatch.setattr(hostadam.deepspeed, "enable", lambda: None)
    stock, stock_losses = reward_model.main(["--steps", "4"])
    assert type(stock.basic_optimizer) is StockCPUAdam
    assert_near(losses, stock_losses, 0.002)
    assert_near(toys.moments(engine.basic_optimizer), toys.moments(stock.basic_optimizer), 0.02)
    count = sum(p.numel() for p in engine.module.parameters())
    toys.assert_kernel_ran_on_shards(engine.basic_optimizer, count, 4)
